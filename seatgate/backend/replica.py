"""Talking to one shim and its vLLM. Nothing here puts an address or a caller's text into a 5xx or a health report."""

import json
import re
from typing import Any

from seatgate.admission.call import Overlong, to_json
from seatgate.backend.health import Health, ProbeResult
from seatgate.config import ReplicaConfig
from seatgate.errors import Refusal
from seatgate.web.client import Client, Response, TransportError

PROBE_SECONDS = 1.5
SAMPLE_SECONDS = 5.0
SELECTOR_SLACK = (
    16  # shims that select parts of a record start doing so this far short of the context
)
# Two tokenizer patterns are in use for this model, and they split Devanagari and Arabic differently.
SAMPLE = "Seat 42's probe:\n  नमस्ते दुनिया, क्षत्रिय हिन्दी। مَرْحَبًا بِالْعَالَمِ، 你好，世界 e\u0301 <think>!"
TRIAL = json.dumps(
    {"state": "The seat is up.", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
)
_PROMPT_SETTINGS = (
    *("layout", "chat_template", "state_compact", "prefill", "max_options"),
    *("temperature_by_type", "noul_floor", "attention_mode", "selector"),
)
_CONTEXT_LIMIT = re.compile(rb"maximum context length is (\d+)")


class Unfit(Exception):
    """A probe got a reply, but not a good one."""


class Replica:
    def __init__(self, pair: ReplicaConfig, model: str) -> None:
        self.name, self.model = pair.name, model
        self.shim, self.vllm = Client(pair.shim), Client(pair.vllm)
        self.tokenizer = Client(
            pair.vllm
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

    def probe_vllm(self) -> int | None:
        """vLLM's context length. It is asked itself, since the shim's health stays 200 after vLLM dies."""
        _get(self.vllm, "/health")
        models = _get(self.vllm, "/v1/models").get("data")
        for entry in models if isinstance(models, list) else []:
            if isinstance(entry, dict) and entry.get("id") == self.model:
                return _positive(entry.get("max_model_len"))
        raise Unfit("does not serve the serve config's model; set its --served-model-name")

    def probe_shim(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shim's health and its list of models."""
        health = _get(self.shim, "/health")
        if not health.get("ok"):
            raise Unfit("says that it is not ready")
        if health.get("model") != self.model:
            raise Unfit(
                "serves another model than the serve config names; give both the same config"
            )
        return health, _get(self.shim, "/v1/models")

    def probe_tokenizer(self, joiner: str) -> tuple[tuple[int, ...], int | None]:
        """The sample's ids, and the joiner's id if it is one token."""
        joiner_ids = self.tokenize(joiner, SAMPLE_SECONDS)
        return tuple(self.tokenize(SAMPLE, SAMPLE_SECONDS)), joiner_ids[0] if len(
            joiner_ids
        ) == 1 else None


def make_report(
    shim_probe: tuple[dict[str, Any], dict[str, Any]],
    context: int | None,
    ids: tuple[int, ...],
    joiner_id: int | None,
) -> ProbeResult:
    shim, models = shim_probe
    limits = [_positive(shim.get("max_state_tokens")), _positive(shim.get("state_cap"))]
    if context:
        limits.append(
            context - (SELECTOR_SLACK if "selector" in shim else 1)
        )  # the answer takes one token
    settings = {name: shim.get(name) for name in _PROMPT_SETTINGS}
    if isinstance(floor := settings["noul_floor"], dict):
        settings["noul_floor"] = floor.get("value")  # where it came from changes no answer
    room = min(filter(None, limits), default=None)
    return ProbeResult(
        shim, models, context, room, json.dumps(settings, sort_keys=True), ids, joiner_id
    )


def without_addresses(text: str) -> str:
    return re.sub(r" ?https?://[^\s\"\\]+", "", text)


def _get(client: Client, path: str) -> dict[str, Any]:
    response = client.request("GET", path, None, PROBE_SECONDS)
    if response.status != 200:
        raise Unfit(f"answers {path} with status {response.status}")
    return response.json()


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
