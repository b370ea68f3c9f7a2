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
Logprobs = dict[int, float]  # of the next token, by its id

_CHAT_TOKENS = (" This", " stub", " has", " little", " to", " say", ".")


def models(model: str, max_model_len: int) -> Json:
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vllm",
        "max_model_len": max_model_len,
    }
    return {"object": "list", "data": [card]}


def tokens(body: Json, ids: list[int], max_model_len: int) -> Json:
    texts = None
    if body.get("return_token_strs"):
        texts = [tokenizer.decode([token]) for token in ids]
    return {"count": len(ids), "max_model_len": max_model_len, "tokens": ids, "token_strs": texts}


def completion(model: str, body: Json, readings: list[tuple[list[int], Logprobs]]) -> Json:
    """One choice of one token for each prompt, and one `usage` for them all."""
    choices = [
        _completion_choice(body, ids, logprobs) | {"index": index}
        for index, (ids, logprobs) in enumerate(readings)
    ]
    usage = _usage(sum(len(ids) for ids, _ in readings), len(readings))
    return _envelope("cmpl", "text_completion", model) | {"choices": choices, "usage": usage}


def _completion_choice(body: Json, prompt_ids: list[int], logprobs: Logprobs) -> Json:
    best = max(logprobs, key=logprobs.__getitem__)
    choice = _choice("length", text=tokenizer.decode([best]), token_ids=None, prompt_token_ids=None)
    if body.get("logprobs") is not None:
        choice["logprobs"] = {
            "text_offset": [0],
            "token_logprobs": [logprobs[best]],
            "tokens": [_token_name(body, best)],
            "top_logprobs": [_top_logprobs(body, best, logprobs)],
        }
    if body.get("return_token_ids"):
        choice |= {"token_ids": [best], "prompt_token_ids": prompt_ids}
    return choice


def chat(model: str, prompt_tokens: int, new_tokens: int) -> Json:
    text = "".join(map(_chat_token, range(new_tokens)))
    return _chat_reply(model, text, None, _usage(prompt_tokens, new_tokens))


def chat_decision(model: str, body: Json, prompt_ids: list[int], logprobs: Logprobs) -> Json:
    """A chat reply of one token, with the log-probabilities that were asked for."""
    best = max(logprobs, key=logprobs.__getitem__)
    top = _top_logprobs(body, best, logprobs)
    entries = [{"token": name, "logprob": logprob} for name, logprob in top.items()]
    detail = {"content": [entries[0] | {"top_logprobs": entries}]}
    reply = _chat_reply(model, tokenizer.decode([best]), detail, _usage(len(prompt_ids), 1))
    if body.get("return_token_ids"):
        reply["prompt_token_ids"] = prompt_ids
    return reply


def _chat_reply(model: str, text: str, logprobs: Json | None, usage: Json) -> Json:
    choice = _choice("length", message={"role": "assistant", "content": text}, logprobs=logprobs)
    return _envelope("chatcmpl", "chat.completion", model) | {"choices": [choice], "usage": usage}


def _top_logprobs(body: Json, best: int, logprobs: Logprobs) -> dict[str, float]:
    """Like vLLM, lists the sampled token ahead of those asked for."""
    listed = [best, *(body.get("logprob_token_ids") or ())]
    return {_token_name(body, token): logprobs.get(token, UNLIKELY) for token in listed}


def _token_name(body: Json, token: int) -> str:
    if body.get("return_tokens_as_token_ids"):
        return f"token_id:{token}"
    return tokenizer.decode([token])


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
        chunk = envelope | {"choices": choices} | more
        return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"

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
