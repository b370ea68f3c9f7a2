"""The one probe sequence: what a replica's vLLM and shim say about themselves."""

import json
from dataclasses import dataclass
from typing import Any

from seatgate.admission.call import Overlong
from seatgate.admission.count import JOINER
from seatgate.backend.health import ProbeResult
from seatgate.backend.replica import Replica
from seatgate.web.client import Client, TimedOut, TransportError

PROBE_SECONDS = 5.0
# Shims with a selector start to cut 16 tokens short of the context. They count the state and the
# rest of the prompt apart, which can give a few tokens more than the whole prompt has.
SELECTOR_MARGIN = 32
# Two tokenizer patterns are in use for this model. They split Devanagari and Arabic differently.
SAMPLE = "Seat 42's probe:\n  नमस्ते दुनिया, क्षत्रिय हिन्दी। مَرْحَبًا بِالْعَالَمِ، 你好，世界 e\u0301 <think>!"
_PROMPT_SETTINGS = (
    *("layout", "chat_template", "state_compact", "prefill", "max_options"),
    *("temperature_by_type", "noul_floor", "attention_mode", "selector"),
)


class BadReply(Exception):
    """A probe got a reply, but not a good one."""


@dataclass(frozen=True)
class VllmFacts:
    context: int | None  # its max_model_len
    sample_ids: tuple[int, ...]
    joiner_id: int | None  # None unless the joiner is one token


@dataclass(frozen=True)
class ShimFacts:
    health: dict[str, Any]
    models: dict[str, Any]  # its /v1/models


@dataclass(frozen=True)
class Probe:
    """For each server, what it said or what went wrong."""

    vllm: VllmFacts | Exception
    shim: ShimFacts | Exception

    @property
    def result(self) -> ProbeResult | None:
        if isinstance(self.vllm, Exception) or isinstance(self.shim, Exception):
            return None
        return _result(self.vllm, self.shim)

    @property
    def problem(self) -> str:
        if isinstance(self.vllm, Exception):
            return f"vLLM {self.vllm}"
        return f"the shim {self.shim}"

    @property
    def refused(self) -> bool:
        """Whether nothing listens at one of the two addresses."""
        return any(isinstance(error.__cause__, ConnectionRefusedError) for error in self._errors)

    @property
    def timed_out(self) -> bool:
        """Whether slowness is all that went wrong."""
        return all(isinstance(error, TimedOut) for error in self._errors)

    @property
    def _errors(self) -> list[Exception]:
        return [each for each in (self.vllm, self.shim) if isinstance(each, Exception)]


def probe(
    replica: Replica, known: ProbeResult | None = None, seconds: float = PROBE_SECONDS
) -> Probe:
    """With `known`, the tokenizer is taken to be unchanged. `seconds` is for each request."""
    vllm: VllmFacts | Exception
    shim: ShimFacts | Exception
    try:
        vllm = _probe_vllm(replica, known, seconds)
    except (TransportError, BadReply, Overlong) as error:
        vllm = error
    try:
        shim = _probe_shim(replica, seconds)
    except (TransportError, BadReply) as error:
        shim = error
    return Probe(vllm, shim)


def _probe_vllm(replica: Replica, known: ProbeResult | None, seconds: float) -> VllmFacts:
    """vLLM is asked itself, since the shim's health stays 200 after vLLM dies."""
    _get(replica.vllm, "/health", seconds)
    context = _context_length(_get(replica.vllm, "/v1/models", seconds), replica.model)
    if known:
        return VllmFacts(context, known.sample_ids, known.joiner_id)
    joiner_ids = replica.tokenize(JOINER, seconds)
    joiner_id = joiner_ids[0] if len(joiner_ids) == 1 else None
    return VllmFacts(context, tuple(replica.tokenize(SAMPLE, seconds)), joiner_id)


def _context_length(listing: dict[str, Any], model: str) -> int | None:
    entries = listing.get("data")
    if isinstance(entries, list):
        for entry in entries:
            if isinstance(entry, dict) and entry.get("id") == model:
                return _positive(entry.get("max_model_len"))
    raise BadReply("does not serve the serve config's model; set its --served-model-name")


def _probe_shim(replica: Replica, seconds: float) -> ShimFacts:
    health = _get(replica.shim, "/health", seconds)
    if not health.get("ok"):
        raise BadReply("says that it is not ready")
    if health.get("model") != replica.model:
        raise BadReply(
            "serves another model than the serve config names; give both the same config"
        )
    return ShimFacts(health, _get(replica.shim, "/v1/models", seconds))


def _result(vllm: VllmFacts, shim: ShimFacts) -> ProbeResult:
    settings = {name: shim.health.get(name) for name in _PROMPT_SETTINGS}
    floor = settings["noul_floor"]
    if isinstance(floor, dict):
        settings["noul_floor"] = floor.get("value")  # where it came from changes no answer
    images = shim.health.get("images")
    if isinstance(images, dict):  # `verified` only says whether an image has been seen yet
        settings["images"] = {name: value for name, value in images.items() if name != "verified"}
    return ProbeResult(
        shim.health,
        shim.models,
        vllm.context,
        _room(shim.health, vllm.context),
        json.dumps(settings, sort_keys=True),
        vllm.sample_ids,
        vllm.joiner_id,
    )


def _room(shim_health: dict[str, Any], context: int | None) -> int | None:
    """The most tokens that the replica reads untrimmed."""
    selector = shim_health.get("selector")
    limits = [_positive(shim_health.get("state_cap"))]
    if selector != "v2":  # under that selector the shim still shows this limit, but ignores it
        limits.append(_positive(shim_health.get("max_state_tokens")))
    if context and selector:
        limits.append(context - SELECTOR_MARGIN)
    elif context:
        limits.append(context - 1)  # the answer takes one token
    return min(filter(None, limits), default=None)


def _get(client: Client, path: str, seconds: float) -> dict[str, Any]:
    response = client.request("GET", path, None, seconds)
    if response.status != 200:
        raise BadReply(f"answers {path} with status {response.status}")
    return response.json()


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
