"""The token relay: stands between a shim and its vLLM, and saves vLLM from tokenizing text whose ids we hold.

The shim has every prompt tokenized twice, for its completion and for its bill. For a prompt that is, character for
character, one that admission rendered for a call in flight, the relay uses admission's ids. All else passes unchanged.
"""

import json
from collections.abc import Callable
from typing import Any

from seatgate.backend.replica import Replica
from seatgate.web.client import TimedOut, TransportError

MAX_BODY_BYTES = 64 << 20
_TOKENIZE_FIELDS = {"model", "add_special_tokens"}
_TEXT_OPTIONS = (
    "echo",
    "suffix",
    "truncate_prompt_tokens",
    "prompt_embeds",
)  # these treat text and ids differently
_HOP_HEADERS = {
    *("host", "connection", "keep-alive", "expect", "te", "upgrade"),
    *("content-length", "transfer-encoding", "content-encoding", "accept-encoding"),
}


class Relay:
    def __init__(
        self,
        replica: Replica,
        seconds: float,
        ids_json: Callable[[str, bool], bytes | None] = lambda *_: None,
    ) -> None:
        """`ids_json` takes a text and whether a bare state may match too, and gives its ids if they are held."""
        self._replica, self._seconds, self._ids_json = replica, seconds, ids_json
        self.reused = 0  # requests that were spared tokenizing

    def answer(
        self, method: str, target: str, headers: dict[str, str], body: bytes
    ) -> tuple[int, str, bytes]:
        """The status, content type and body for the shim."""
        if (
            method == "POST"
            and target in ("/tokenize", "/v1/completions")
            and (fields := self._plain_text(body))
        ):
            text, report = fields.pop("prompt"), self._replica.health.report
            if target == "/tokenize":
                if (
                    report
                    and fields.keys() == _TOKENIZE_FIELDS
                    and (ids := self._ids_json(text, True))
                ):
                    self.reused += 1
                    return 200, "application/json", _tokenize_reply(ids, report.context)
            elif not any(map(fields.get, _TEXT_OPTIONS)) and (ids := self._ids_json(text, False)):
                self.reused += 1
                body = b'{"prompt":[%s],%s' % (ids, json.dumps(fields)[1:].encode())
        passed = {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
        try:
            response = self._replica.vllm.request(
                method, target, body or None, self._seconds, passed
            )
        except TransportError as error:
            status = 504 if isinstance(error, TimedOut) else 502
            problem = {
                "message": f"vLLM {error}",
                "type": "RelayError",
                "param": None,
                "code": status,
            }
            return status, "application/json", json.dumps({"error": problem}).encode()
        return response.status, response.headers.get("Content-Type", "text/plain"), response.body

    def _plain_text(self, body: bytes) -> dict[str, Any] | None:
        """The request's fields, if it has its prompt tokenized exactly as admission does."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or not isinstance(fields.get("prompt"), str):
            return None
        as_admission = (
            fields.get("add_special_tokens") is False and fields.get("model") == self._replica.model
        )
        return fields if as_admission else None


def _tokenize_reply(ids: bytes, context: int | None) -> bytes:
    count, max_model_len = ids.count(b",") + 1, json.dumps(context).encode()
    return b'{"count":%d,"max_model_len":%s,"tokens":[%s],"token_strs":null}' % (
        count,
        max_model_len,
        ids,
    )
