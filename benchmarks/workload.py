"""Requests that no cache has seen, cut from the prose of Python's own help pages."""

import json
import random
import uuid
from pydoc_data.topics import topics
from typing import Any

from benchmarks.bench import Service

WORDS = " ".join(topics.values()).replace("<|", "").split()


def prose(words: int) -> str:
    """It begins with a random word, so that it shares no prefix with another."""
    parts = [uuid.uuid4().hex[:8]]
    while len(parts) < words:
        start = random.randrange(len(WORDS))
        parts += WORDS[start : start + min(200, words - len(parts))]
    return " ".join(parts)


def shared_body(count: int, state: object) -> dict[str, Any]:
    decisions = [
        {
            "id": f"d{index}",
            "question": f"Does the record mention {prose(5)}?",
            "options": [
                {"id": "yes", "description": "It does."},
                {"id": "no", "description": "It does not."},
            ],
        }
        for index in range(count)
    ]
    return {"state": state, "decisions": decisions}


def questions_body(count: int, state: object, options: int = 2) -> dict[str, Any]:
    criteria = {f"o{index}": f"the case numbered {index}" for index in range(options)}
    question = {"type": "choice", "criteria": criteria}
    return {
        "state": state,
        "questions": {f"q{n}": question | {"instructions": prose(6)} for n in range(count)},
    }


def encode(body: object) -> bytes:
    return json.dumps(body).encode()


class Sizer:
    """Makes states of a given number of tokens under a running vLLM's tokenizer."""

    def __init__(self, vllm: str, model: str) -> None:
        self.vllm, self._model = Service(vllm), model

    def tokenize_body(self, text: str) -> bytes:
        return encode({"model": self._model, "prompt": text, "add_special_tokens": False})

    def ids(self, text: str) -> list[int]:
        return list(self.vllm.call("/tokenize", self.tokenize_body(text)).json()["tokens"])

    def state(self, tokens: int) -> str:
        ids = self.ids(prose(tokens))
        return str(
            self.vllm.call(
                "/detokenize", encode({"model": self._model, "tokens": ids[:tokens]})
            ).json()["prompt"]
        )
