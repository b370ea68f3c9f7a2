"""The relay: stands between a shim and its vLLM, and spares vLLM tokenizing what we have counted.

The shim has every prompt tokenized twice, for its completion and for its token count. For a prompt
that is, character for character, one that admission rendered for a call in flight, the relay uses
admission's ids. All else passes unchanged.
"""

import json
from collections.abc import Callable
from typing import Any

from seatgate.backend.replica import Replica
from seatgate.web.client import TimedOut, TransportError

_TOKENIZE_FIELDS = {"model", "add_special_tokens"}
# With any of these, vLLM treats text and ids differently.
_TEXT_OPTIONS = ("echo", "suffix", "truncate_prompt_tokens", "prompt_embeds")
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
        """`ids_json` takes a text and whether a bare state may match, and gives any ids held."""
        self._replica = replica
        self._seconds = seconds
        self._ids_json = ids_json
        self.reused = 0  # requests that were spared tokenizing

    def answer(
        self, method: str, target: str, headers: dict[str, str], body: bytes
    ) -> tuple[int, str, bytes]:
        """The status, content type and body for the shim."""
        if (method, target) == ("POST", "/tokenize"):
            reply = self._tokenize_from_memory(body)
            if reply:
                return 200, "application/json", reply
        elif (method, target) == ("POST", "/v1/completions"):
            body = self._with_ids(body)
        passed = {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
        try:
            response = self._replica.vllm.request(
                method, target, body or None, self._seconds, passed
            )
        except TransportError as error:
            status = 504 if isinstance(error, TimedOut) else 502
            problem = {"message": f"vLLM {error}", "type": "RelayError", "param": None}
            reply = json.dumps({"error": problem | {"code": status}}).encode()
            return status, "application/json", reply
        return response.status, response.headers.get("Content-Type", "text/plain"), response.body

    def _tokenize_from_memory(self, body: bytes) -> bytes | None:
        fields = self._plain_text(body)
        report = self._replica.health.report
        if fields is None or report is None:
            return None
        text = fields.pop("prompt")
        if fields.keys() != _TOKENIZE_FIELDS:
            return None
        ids = self._ids_json(text, True)
        if ids is None:
            return None
        self.reused += 1
        count = ids.count(b",") + 1
        context = json.dumps(report.context).encode()
        template = b'{"count":%d,"max_model_len":%s,"tokens":[%s],"token_strs":null}'
        return template % (count, context, ids)

    def _with_ids(self, body: bytes) -> bytes:
        """The completion with ids in place of its text, or as it came."""
        fields = self._plain_text(body)
        if fields is None or any(map(fields.get, _TEXT_OPTIONS)):
            return body
        ids = self._ids_json(fields.pop("prompt"), False)
        if ids is None:
            return body
        self.reused += 1
        return b'{"prompt":[%s],%s' % (ids, json.dumps(fields)[1:].encode())

    def _plain_text(self, body: bytes) -> dict[str, Any] | None:
        """The request's fields, if it has its prompt tokenized exactly as admission does."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or not isinstance(fields.get("prompt"), str):
            return None
        if fields.get("add_special_tokens") is not False:
            return None
        return fields if fields.get("model") == self._replica.model else None
