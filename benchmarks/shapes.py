"""Requests of a given size in tokens, under a running vLLM's tokenizer."""

import argparse
import re
import uuid
from dataclasses import dataclass
from typing import Any

from benchmarks.workload import Sizer, encode, shared_body

_NONCE = "@nonce@"
_NONCE_TOKENS = 7


@dataclass(frozen=True)
class Shape:
    questions: int
    state_tokens: int
    in_flight: int = 1
    question_tokens: int = 0  # 0 for one short sentence
    rubric_tokens: int = 0  # of a text with which every question starts
    both_orders: bool = False  # each question is followed by its copy with the options reversed

    @staticmethod
    def parse(text: str) -> "Shape":
        found = re.fullmatch(r"([1-9]\d*)x([1-9]\d+)(?:\+(\d+))?@([1-9]\d*)", text)
        if not found:
            raise argparse.ArgumentTypeError(f"expected a shape such as 3x700@64, not {text}")
        questions, state_tokens, question_tokens, in_flight = map(int, found.groups("0"))
        return Shape(questions, state_tokens, in_flight, question_tokens)

    def __str__(self) -> str:
        words = [f"{self.questions} x {self.state_tokens:,}"]
        if self.rubric_tokens:
            words.append(f"a rubric of {self.rubric_tokens:,}")
        if self.question_tokens:
            words.append(f"questions of {self.question_tokens:,}")
        if self.both_orders:
            words.append("both orders")
        if self.in_flight > 1:
            words.append(f"{self.in_flight} in flight")
        return ", ".join(words)


class Requests:
    """Bodies for /decide/shared. Each state starts with a new word, so no cache has seen it."""

    def __init__(self, shape: Shape, sizer: Sizer) -> None:
        self.shape = shape
        state = f"{_NONCE} {sizer.state(shape.state_tokens - _NONCE_TOKENS)}"
        self._body = shared_body(shape.questions, state)
        rubric = sizer.state(shape.rubric_tokens) + " " if shape.rubric_tokens else ""
        decisions = self._body["decisions"]
        for decision in decisions:
            if shape.question_tokens:
                decision["question"] = sizer.state(shape.question_tokens)
            decision["question"] = rubric + decision["question"]
        if shape.both_orders:
            for first, copy in zip(decisions[::2], decisions[1::2], strict=True):
                copy["question"] = first["question"]
                copy["options"] = first["options"][::-1]
        self._template = encode(self._body)

    def new(self) -> bytes:
        return _with_nonce(self._template)

    def for_count(self) -> bytes:
        """The same request in the form that /v1/count takes."""
        questions = {each["id"]: _as_question(each) for each in self._body["decisions"]}
        return _with_nonce(encode({"state": self._body["state"], "questions": questions}))


def _with_nonce(template: bytes) -> bytes:
    return template.replace(_NONCE.encode(), uuid.uuid4().hex[:8].encode(), 1)


def _as_question(decision: dict[str, Any]) -> dict[str, Any]:
    criteria = {option["id"]: option["description"] for option in decision["options"]}
    return {"type": "choice", "instructions": decision["question"], "criteria": criteria}
