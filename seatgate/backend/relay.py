"""The token relay: stands between a shim and its vLLM, and saves vLLM from tokenizing text whose ids we hold.

The shim has every prompt tokenized twice, for its completion and for its bill. For a prompt that is, character for
character, one that admission rendered for a call in flight, the relay uses admission's ids. All else passes unchanged.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from seatgate.admitted import Prompts
from seatgate.backend.client import TimedOut, TransportError
from seatgate.backend.replica import Replica

MAX_BODY_BYTES = 64 << 20
_TOKENIZE_FIELDS = {"model", "prompt", "add_special_tokens"}
_TEXT_OPTIONS = ("echo", "suffix", "truncate_prompt_tokens", "prompt_embeds")  # these treat text and ids differently
_HOP_HEADERS = {
    *("host", "connection", "keep-alive", "expect", "te", "upgrade"),
    *("content-length", "transfer-encoding", "content-encoding", "accept-encoding"),
}


class Relay:
    def __init__(self, replica: Replica, held: Callable[[], Iterable[Prompts]], seconds: float) -> None:
        self._replica, self._held, self._seconds = replica, held, seconds
        self.reused = 0  # requests that were spared tokenizing

    def answer(self, method: str, target: str, headers: dict[str, str], body: bytes) -> tuple[int, str, bytes]:
        """The status, content type and body for the shim."""
        if method == "POST" and target in ("/tokenize", "/v1/completions") and (fields := self._plain_text(body)):
            report = self._replica.health.report
            if target == "/tokenize":
                if report and fields.keys() == _TOKENIZE_FIELDS and (held := self._ids(fields["prompt"])):
                    reply = b'{"count":%d,"max_model_len":%s,"tokens":[%s],"token_strs":null}'
                    return 200, "application/json", reply % (held[0], json.dumps(report.context).encode(), held[1])
            elif not any(map(fields.get, _TEXT_OPTIONS)) and (held := self._ids(fields.pop("prompt"))):
                body = b'{"prompt":[%s],%s' % (held[1], json.dumps(fields)[1:].encode())
        passed = {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
        try:
            response = self._replica.vllm.request(method, target, body or None, self._seconds, passed)
        except TransportError as error:
            status = 504 if isinstance(error, TimedOut) else 502
            problem = {"message": f"vLLM {error}", "type": "RelayError", "param": None, "code": status}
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
        as_admission = fields.get("add_special_tokens") is False and fields.get("model") == self._replica.model
        return fields if as_admission else None

    def _ids(self, text: str) -> tuple[int, bytes] | None:
        """How many ids the text has, and the ids with commas between them."""
        for prompts in self._held():
            if (tail := prompts.tail_ids(text)) is not None:
                self.reused += 1
                return len(prompts.head_ids) + len(tail), prompts.head_json + ",".join(map(str, tail)).encode()
        return None
