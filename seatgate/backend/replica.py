"""Talking to one shim and its vLLM. No error from here names an address."""

import re
from typing import Any

from seatgate.admission.call import Overlong, to_json
from seatgate.backend.engine_info import EngineInfo
from seatgate.backend.health import Health
from seatgate.backend.pace import Pace
from seatgate.config import ReplicaConfig
from seatgate.errors import Refusal
from seatgate.web.client import Body, Cancel, Client, Response, TransportError

_CONTEXT_LIMIT = re.compile(rb"maximum context length is (\d+)")
_SEE_HEALTH = "retry, or see /health"


class ChatRejected(Exception):
    """vLLM cannot read the messages, as when an image is broken. That is no fault of vLLM's."""


class Replica:
    def __init__(self, config: ReplicaConfig, model: str) -> None:
        """`model` is the name under which vLLM serves it."""
        self.config = config
        self.model = model
        self.shim = Client(config.shim)
        self.vllm = Client(config.vllm)
        self.health = Health()
        self.pace = Pace()
        self.engine = EngineInfo()
        self.busy = False  # whether it has a call in flight
        self._counts = Cancel()

    @property
    def name(self) -> str:
        return self.config.name

    def tokenize(self, prompt: str | dict[str, Any], seconds: float) -> list[int]:
        """The ids of a text, or of a chat that is given as the fields of vLLM's /tokenize."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        body = to_json({"model": self.model, **fields, "add_special_tokens": False})
        response = self.vllm.request("POST", "/tokenize", body, seconds, cancel=self._counts)
        # vLLM answers 500 to some damaged images.
        if response.status in (400, 422, 500):
            limit = _CONTEXT_LIMIT.search(response.body)
            if limit:
                raise Overlong(int(limit[1]) + 1)
            if not isinstance(prompt, str):
                raise ChatRejected
        ids = response.json().get("tokens") if response.status == 200 else None
        if not isinstance(ids, list) or not ids or type(ids[0]) is not int:
            raise TransportError(f"answered /tokenize with status {response.status} and no tokens")
        return ids

    def cancel_counts(self) -> None:
        """Make the counts that are under way fail now, so that they can go to another replica."""
        under_way = self._counts
        self._counts = Cancel()
        under_way.cancel()

    def ask(self, body: Body, seconds: float, cancel: Cancel | None = None) -> Response:
        """The shim's 200. Admission has accepted the body, so any other status is our failure."""
        response = self.shim.request("POST", "/v1/systemone", body, seconds, cancel=cancel)
        if response.status == 200:
            return response
        cause = f"the shim of replica {self.name} answered {response.status}"
        if response.status in (400, 422):
            detail = without_addresses(str(response.json().get("detail", "no reason given")))
            remedy = "the operator should run `doctor`"
            raise Refusal("upstream_error", f"{cause} ({detail[:500]})", remedy, summary=cause)
        if response.status in (429, 503):
            raise Refusal("upstream_unavailable", cause, _SEE_HEALTH)
        raise Refusal("upstream_error", cause, _SEE_HEALTH)


def without_addresses(text: str) -> str:
    return re.sub(r" ?https?://[^\s\"\\]+", "", text)
