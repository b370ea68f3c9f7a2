"""Talking to one shim and its vLLM. Nothing here puts an address or a caller's text into a 5xx or a health report."""

import re

from seatgate.admission.call import Overlong, to_json
from seatgate.backend.health import Health
from seatgate.config import ReplicaConfig
from seatgate.errors import Refusal
from seatgate.web.client import Client, Response, TransportError

_CONTEXT_LIMIT = re.compile(rb"maximum context length is (\d+)")


class Replica:
    def __init__(self, config: ReplicaConfig, model: str) -> None:
        self.config = config
        self.name = config.name
        self.model = model
        self.shim = Client(config.shim)
        self.vllm = Client(config.vllm)
        self.tokenizer = Client(
            config.vllm
        )  # apart, so that counts can be interrupted and completions not
        self.health = Health()

    def tokenize(self, text: str, seconds: float) -> list[int]:
        body = to_json({"model": self.model, "prompt": text, "add_special_tokens": False})
        response = self.tokenizer.request("POST", "/tokenize", body, seconds)
        if response.status == 400 and (limit := _CONTEXT_LIMIT.search(response.body)):
            raise Overlong(int(limit[1]) + 1)
        ids = response.json().get("tokens")
        if (
            response.status != 200
            or not isinstance(ids, list)
            or not ids
            or type(ids[0]) is not int
        ):
            raise TransportError(f"answered /tokenize with status {response.status} and no tokens")
        return ids

    def ask(self, body: bytes, seconds: float) -> Response:
        """The shim's 200. Its other statuses are about the request, about the seat, or not the caller's business."""
        response = self.shim.request("POST", "/v1/systemone", body, seconds)
        if response.status == 200:
            return response
        if response.status in (400, 422):
            detail = without_addresses(str(response.json().get("detail", "no reason given")))[:500]
            raise Refusal("invalid_request", f"the shim refused the request: {detail}", place=())
        reason = "upstream_unavailable" if response.status in (429, 503) else "upstream_error"
        raise Refusal(
            reason,
            f"the shim of replica {self.name} answered {response.status}; retry, or see /health",
        )


def without_addresses(text: str) -> str:
    return re.sub(r" ?https?://[^\s\"\\]+", "", text)
