"""What vLLM says of itself in /metrics: how it caches, when it started, and how far it has come."""

import math
import re
from dataclasses import dataclass

from seatgate.web.client import Client

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class EngineInfo:
    """A field is None where vLLM does not show it."""

    # A hybrid model can resume a prompt only at a multiple of this. None for any other cache.
    block_tokens: int | None = None
    started: float | None = None  # of the server's process, in seconds since 1970
    # These two move when a prompt ends, so a long prompt shows nothing until then.
    steps: int | None = None
    computed_tokens: int | None = None
    running: int | None = None  # prompts
    waiting: int | None = None


def read_engine(vllm: Client, seconds: float) -> EngineInfo:
    """Raises TransportError. A server without /metrics gives an empty result."""
    response = vllm.request("GET", "/metrics", None, seconds)
    if response.status != 200:
        return EngineInfo()
    return parse_metrics(response.body.decode(errors="replace"))


def parse_metrics(text: str) -> EngineInfo:
    computed = _count(text, "vllm:prompt_tokens_total")
    if computed is not None:
        computed -= _count(text, "vllm:prompt_tokens_cached_total") or 0
    return EngineInfo(
        block_tokens=_block_tokens(text),
        started=_total(text, "process_start_time_seconds"),
        steps=_count(text, "vllm:iteration_tokens_total_count"),
        computed_tokens=computed,
        running=_count(text, "vllm:num_requests_running"),
        waiting=_count(text, "vllm:num_requests_waiting"),
    )


def _block_tokens(text: str) -> int | None:
    samples = _samples(text, "vllm:cache_config_info")
    if len(samples) != 1:
        return None  # behind several engines, a primer and its questions may reach different ones
    labels = dict(_LABEL.findall(samples[0][0]))
    if labels.get("enable_prefix_caching") != "True" or labels.get("mamba_cache_mode") != "align":
        return None
    if labels.get("prefix_match_unit", "None") != "None":
        return None  # states are then saved inside blocks, by other rules
    size = labels.get("block_size", "")
    return int(size) if re.fullmatch(r"[1-9][0-9]{0,8}", size) else None


def _samples(text: str, name: str) -> list[tuple[str, str]]:
    """The labels and the value of each of a metric's lines."""
    return re.findall(rf"\n{name}(\{{.*\}})? (\S+)", "\n" + text)


def _total(text: str, name: str) -> float | None:
    try:
        values = [float(value) for _, value in _samples(text, name)]
    except ValueError:
        return None
    total = sum(values)
    return total if values and math.isfinite(total) else None


def _count(text: str, name: str) -> int | None:
    total = _total(text, name)
    return None if total is None else int(total)
