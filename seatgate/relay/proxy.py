"""The relay: stands between a shim and its vLLM, and knows the calls behind the shim's requests.

The shim has every prompt tokenized twice, for its completion and for its token count. For a prompt
of a call in flight, the relay uses the ids that admission holds, adds the call's priority, and
stops the work if the call is given up. All else passes unchanged.
"""

import json
from typing import Any

from seatgate.admission.call import Overlong, comma_separated
from seatgate.backend.replica import Replica
from seatgate.relay import priority
from seatgate.relay.audit import Audit
from seatgate.relay.flights import COMPLETIONS, TOKENIZE, Flight, Flights
from seatgate.relay.shim_pool import ShimPool
from seatgate.relay.state_ids import state_ids
from seatgate.web.client import Cancelled, TimedOut, TransportError
from seatgate.web.messages import Reply, Request, json_reply

CHAT_COMPLETIONS = "/v1/chat/completions"
_TOKENIZE_FIELDS = {"model", "add_special_tokens"}
# With any of these, vLLM treats text and ids differently.
_TEXT_OPTIONS = ("echo", "suffix", "truncate_prompt_tokens", "prompt_embeds")
_HOP_HEADERS = {
    *("host", "connection", "keep-alive", "expect", "te", "upgrade"),
    *("content-length", "transfer-encoding", "content-encoding", "accept-encoding"),
}


class Relay:
    def __init__(
        self, replica: Replica, flights: Flights, pool: ShimPool, audit: Audit, seconds: float
    ) -> None:
        """`seconds` is how long vLLM may take to answer."""
        self._replica = replica
        self._flights = flights
        self._pool = pool
        self._audit = audit
        self._seconds = seconds
        self.reused = 0  # requests that were spared tokenizing
        self.stopped = 0  # requests that were aborted in vLLM, or never sent to it

    def answer(self, request: Request, body: bytes) -> Reply:
        path = request.path if request.method == "POST" and not request.query else None
        if path == CHAT_COMPLETIONS:
            return self._forward(request, body, self._flights.with_images())
        fields = self._plain_text(body) if path in (COMPLETIONS, TOKENIZE) else None
        if fields is None:
            return self._forward(request, body, [])
        text = fields.pop("prompt")
        owners, ids = self._flights.match(request.path, text)
        if path == COMPLETIONS:
            self._pool.asked(owners)
        if not self._audit.trusted:
            return self._forward(request, body, owners)
        if not owners and self._flights.is_unwanted(request.path, text):
            return self._refuse_unwanted()
        if path == TOKENIZE:
            reply = self._tokenize(fields, ids or self._bare_state_ids(text))
            return reply or self._forward(request, body, owners)
        if ids and not any(map(fields.get, _TEXT_OPTIONS)):
            self.reused += 1
            body = b'{"prompt":[%s],%s' % (ids, json.dumps(fields)[1:].encode())
        return self._forward(request, body, owners)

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

    def _tokenize(self, fields: dict[str, Any], ids: bytes | None) -> Reply | None:
        """The reply that vLLM would give, if we know it."""
        report = self._replica.health.report
        if ids is None or report is None or fields.keys() != _TOKENIZE_FIELDS:
            return None
        self.reused += 1
        count = ids.count(b",") + 1
        context = json.dumps(report.context).encode()
        template = b'{"count":%d,"max_model_len":%s,"tokens":[%s],"token_strs":null}'
        return Reply(200, template % (count, context, ids))

    def _bare_state_ids(self, text: str) -> bytes | None:
        report = self._replica.health.report
        if report is None or report.joiner_id is None:
            return None
        for call in self._flights.calls():
            if call.prompts and call.prompts.is_state(text):
                try:
                    ids = state_ids(call.prompts, self._tokenize_edges, report.joiner_id)
                except (TransportError, Overlong):
                    return None  # vLLM will tell the shim itself what is wrong
                return comma_separated(ids) if ids else None
        return None

    def _tokenize_edges(self, text: str) -> list[int]:
        return self._replica.tokenize(text, self._seconds)

    def _forward(self, request: Request, body: bytes, owners: list[Flight]) -> Reply:
        target = f"{request.path}?{request.query}" if request.query else request.path
        headers = {
            name: value for name, value in request.headers.items() if name not in _HOP_HEADERS
        }
        if owners:
            headers[priority.HEADER] = str(min(flight.priority for flight in owners))
        try:
            with self._flights.forwarding(owners, request.gone) as cancel:
                response = self._replica.vllm.request(
                    request.method, target, body or None, self._seconds, headers, cancel
                )
        except Cancelled:
            return self._refuse_unwanted()
        except TimedOut as error:
            return _error(504, f"vLLM {error}")
        except TransportError as error:
            return _error(502, f"vLLM {error}")
        content_type = response.headers.get("Content-Type", "text/plain")
        return Reply(response.status, response.body, content_type)

    def _refuse_unwanted(self) -> Reply:
        # A reply, because a shim whose connection is closed sends its request again.
        self.stopped += 1
        return _error(503, "the gateway has given up the call that this request belongs to")


def _error(status: int, message: str) -> Reply:
    """In the shape of vLLM's own errors."""
    error = {"message": message, "type": "RelayError", "param": None, "code": status}
    return json_reply({"error": error}, status)
