"""The bodies of vLLM's OpenAI-style replies."""

import json
import os
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from shim_stub import tokenizer
from shim_stub.model import UNLIKELY

Json = dict[str, Any]

_CHAT_TOKENS = (" This", " stub", " has", " little", " to", " say", ".")


def completion(model: str, body: Json, prompt_tokens: int, logprobs: dict[int, float]) -> Json:
    """One token. Like vLLM it lists the sampled token beside those asked for."""
    best = max(logprobs, key=logprobs.__getitem__)

    def name(token_id: int) -> str:
        return (
            f"token_id:{token_id}"
            if body.get("return_tokens_as_token_ids")
            else tokenizer.decode([token_id])
        )

    top = {
        name(token): logprobs.get(token, UNLIKELY)
        for token in [best, *(body.get("logprob_token_ids") or ())]
    }
    detail = {
        "text_offset": [0],
        "token_logprobs": [logprobs[best]],
        "tokens": [name(best)],
        "top_logprobs": [top],
    }
    choice = _choice(
        "length",
        text=tokenizer.decode([best]),
        logprobs=None if body.get("logprobs") is None else detail,
    )
    return _envelope("cmpl", "text_completion", model) | {
        "choices": [choice],
        "usage": _usage(prompt_tokens, 1),
    }


def chat(model: str, prompt_tokens: int, positions: list[int]) -> Json:
    choice = _choice(
        "length", message={"role": "assistant", "content": "".join(map(_chat_token, positions))}
    )
    usage = _usage(prompt_tokens, len(positions))
    return _envelope("chatcmpl", "chat.completion", model) | {"choices": [choice], "usage": usage}


def chat_stream(
    model: str,
    prompt_tokens: int,
    new_tokens: int,
    positions: Generator[int, None, None],
    *,
    with_usage: bool,
) -> Generator[str, None, None]:
    envelope = _envelope("chatcmpl", "chat.completion.chunk", model)

    def event(*choices: Json, **more: Json) -> str:
        return (
            f"data: {json.dumps(envelope | {'choices': choices} | more, separators=(',', ':'))}\n\n"
        )

    with closing(positions):
        for position in positions:
            if position == 0:  # not sooner: clients take the first event for the first token
                yield event(_choice(None, delta={"role": "assistant", "content": ""}))
            finish_reason = "length" if position == new_tokens - 1 else None
            yield event(_choice(finish_reason, delta={"content": _chat_token(position)}))
    if with_usage:
        yield event(usage=_usage(prompt_tokens, new_tokens))
    yield "data: [DONE]\n\n"


def _chat_token(position: int) -> str:
    return _CHAT_TOKENS[position % len(_CHAT_TOKENS)]


def _envelope(id_prefix: str, kind: str, model: str) -> Json:
    return {
        "id": f"{id_prefix}-{os.urandom(8).hex()}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def _choice(finish_reason: str | None, **content: Any) -> Json:
    return {"index": 0, "logprobs": None, **content, "finish_reason": finish_reason}


def _usage(prompt_tokens: int, new_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + new_tokens,
        "completion_tokens": new_tokens,
    }
