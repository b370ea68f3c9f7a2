"""A stand-in for vLLM 0.30's HTTP server: its routes, its checks and the shape of its errors."""

import time
from typing import Any

from shim_stub import default_config, replies, tokenizer
from shim_stub.engine import Engine
from shim_stub.metrics import Metrics
from shim_stub.model import next_token_logprobs
from shim_stub.renderer import render_turns
from shim_stub.replies import Json
from shim_stub.server import Reply, Request, Server

MAX_LOGPROB_TOKEN_IDS = 128


class _Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, kind: str = "BadRequestError", code: int = 400
    ) -> None:
        self.reply = Reply(
            code, {"error": {"message": message, "type": kind, "param": param, "code": code}}
        )


class Vllm(Server):
    """At most `capacity` requests run at once, and the rest wait in order.

    The first token takes `prefill_seconds` plus `seconds_per_token` for each token of the prompt,
    and each later one takes `tpot_seconds`. A completion is always one token long; a chat reply is
    `gen_tokens` long, or shorter on request. `max_tokenize_tokens` gives /tokenize the limit that
    it has in vLLM 0.36.
    """

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        model: str | None = None,
        max_model_len: int = 40960,
        max_tokenize_tokens: int | None = None,
        capacity: int = 64,
        seconds_per_token: float = 0.0,
        prefill_seconds: float = 0.0,
        tpot_seconds: float = 0.02,
        gen_tokens: int = 64,
        old_metric_names: bool = False,
        idle_seconds: float | None = 5.0,
        record: bool = False,
    ) -> None:
        super().__init__(host, port, record=record, idle_seconds=idle_seconds)
        self.model: str = model or default_config()["model"]
        self.max_model_len = max_model_len
        self.max_tokenize_tokens = max_tokenize_tokens
        self.gen_tokens = gen_tokens
        metrics = Metrics(self.model, old_names=old_metric_names)
        self._engine = Engine(metrics, capacity, prefill_seconds, seconds_per_token, tpot_seconds)

    def answer(self, request: Request) -> Reply:
        try:
            match request.method, request.path:
                case "POST", "/tokenize":
                    return Reply(200, self._tokenize(self._body(request)))
                case "POST", "/detokenize":
                    return Reply(
                        200, {"prompt": tokenizer.decode(_token_ids(self._body(request), "tokens"))}
                    )
                case "POST", "/v1/completions":
                    return self._complete(request)
                case "POST", "/v1/chat/completions":
                    return self._chat(request)
                case "GET", "/v1/models":
                    card = {
                        "id": self.model,
                        "object": "model",
                        "created": int(time.time()),
                        "owned_by": "vllm",
                    }
                    return Reply(
                        200,
                        {"object": "list", "data": [card | {"max_model_len": self.max_model_len}]},
                    )
                case "GET", "/health":
                    return Reply(200, "")
                case "GET", "/version":
                    return Reply(200, {"version": "0.30.0"})
                case "GET", "/metrics":
                    return Reply(
                        200, self._engine.exposition(), "text/plain; version=0.0.4; charset=utf-8"
                    )
        except _Refusal as refusal:
            return refusal.reply
        except ValueError as error:  # a lone surrogate, or an id outside the vocabulary
            return _Refusal(str(error)).reply
        return Reply(404, {"detail": "Not Found"})

    def _body(self, request: Request) -> Json:
        if request.content_type != "application/json" or not isinstance(request.body, dict):
            raise _invalid("body", "a JSON object, sent as application/json")
        if request.body.get("model") not in (None, self.model):
            raise _Refusal(
                f"The model `{request.body['model']}` does not exist.",
                "model",
                "NotFoundError",
                404,
            )
        return request.body

    def _tokenize(self, body: Json) -> Json:
        ids = _encode(body.get("prompt"), self.max_tokenize_tokens, new_tokens=0)
        texts = (
            [tokenizer.decode([token]) for token in ids] if body.get("return_token_strs") else None
        )
        return {
            "count": len(ids),
            "max_model_len": self.max_model_len,
            "tokens": ids,
            "token_strs": texts,
        }

    def _complete(self, request: Request) -> Reply:
        body = self._body(request)
        new_tokens = _positive(body, "max_tokens", default=16)
        if isinstance(body.get("prompt"), list):
            ids = _token_ids(body, "prompt")
            _check_length(len(ids), self.max_model_len, new_tokens)
        else:
            ids = _encode(body.get("prompt"), self.max_model_len, new_tokens)
        if not ids:
            raise _Refusal("The prompt cannot be empty.")
        if (
            body.get("logprob_token_ids")
            and len(_token_ids(body, "logprob_token_ids")) > MAX_LOGPROB_TOKEN_IDS
        ):
            raise _Refusal(
                f"logprob_token_ids takes at most {MAX_LOGPROB_TOKEN_IDS} ids.", "logprob_token_ids"
            )
        logprobs = next_token_logprobs(ids)
        list(self._engine.generate(len(ids), 1, request.raise_if_abandoned))
        return Reply(200, replies.completion(self.model, body, len(ids), logprobs))

    def _chat(self, request: Request) -> Reply:
        body = self._body(request)
        messages = body.get("messages")
        if not messages or not isinstance(messages, list):
            raise _invalid("body.messages", "a non-empty list")
        asked = _positive(
            body,
            "max_completion_tokens",
            default=_positive(body, "max_tokens", default=self.gen_tokens),
        )
        new_tokens = min(asked, self.gen_tokens)
        prompt_tokens = len(
            _encode(render_turns(list(map(_turn, messages))), self.max_model_len, new_tokens)
        )
        positions = self._engine.generate(prompt_tokens, new_tokens, request.raise_if_abandoned)
        if not body.get("stream"):
            return Reply(200, replies.chat(self.model, prompt_tokens, list(positions)))
        options = body.get("stream_options")
        with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        events = replies.chat_stream(
            self.model, prompt_tokens, new_tokens, positions, with_usage=with_usage
        )
        return Reply(200, events, "text/event-stream; charset=utf-8")


def _encode(text: Any, context: int | None, new_tokens: int) -> list[int]:
    if not isinstance(text, str):
        raise _invalid("body.prompt", "a string")
    text.encode()  # the real tokenizer cannot take a lone surrogate either
    if context and len(text) > (context - new_tokens) * tokenizer.LONGEST_TOKEN:
        raise _too_long(context, new_tokens, f"{len(text)} characters", "input_text", len(text))
    ids = tokenizer.encode(text)
    _check_length(len(ids), context, new_tokens)
    return ids


def _check_length(count: int, context: int | None, new_tokens: int) -> None:
    if context and count + new_tokens > context:
        lower_bound = context - new_tokens + 1  # vLLM stops counting at the first token too many
        raise _too_long(
            context, new_tokens, f"at least {lower_bound} input tokens", "input_tokens", lower_bound
        )


def _too_long(context: int, new_tokens: int, size: str, param: str, value: int) -> _Refusal:
    # Clients know this error by its wording alone.
    return _Refusal(
        f"This model's maximum context length is {context} tokens. "
        f"However, you requested {new_tokens} output tokens and your prompt contains {size}. "
        f"(parameter={param}, value={value})",
        param,
    )


def _turn(message: Any) -> tuple[str, str]:
    match message:
        case {"role": str(role), "content": str(text)}:
            return role, text
        case {"role": str(role), "content": list(parts)} if all(
            isinstance(part, dict) for part in parts
        ):
            return role, "".join(str(part.get("text", "")) for part in parts)
    raise _invalid("body.messages", "a list of objects with a role and a content")


def _token_ids(body: Json, field: str) -> list[int]:
    ids = body.get(field)
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise _invalid(f"body.{field}", "a list of integers")
    return ids


def _positive(body: Json, field: str, *, default: int) -> int:
    value = default if body.get(field) is None else body[field]
    if type(value) is not int or value < 1:
        raise _invalid(f"body.{field}", "a positive integer")
    return value


def _invalid(place: str, expected: str) -> _Refusal:
    return _Refusal(f"1 validation error: {place} should be {expected}", place, "Bad Request")
