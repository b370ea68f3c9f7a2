"""vLLM's Prometheus metrics, under its names and labels."""

import json
import threading
from bisect import bisect_left
from collections import Counter
from itertools import accumulate

_SECONDS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    20.0,
    40.0,
    80.0,
    160.0,
)
_GAUGES = {
    "num_requests_running": "Requests that hold a slot.",
    "num_requests_waiting": "Requests that wait for a slot.",
    "kv_cache_usage_perc": "Share of the cache in use, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens_total": "Prompt tokens read.",
    "generation_tokens_total": "Tokens generated.",
    "request_success_total": "Requests that ran to their end.",
}
_HISTOGRAMS = {
    "request_queue_time_seconds": "Time from arrival to a slot.",
    "time_to_first_token_seconds": "Time from arrival to the first token.",
    "inter_token_latency_seconds": "Time from one token to the next.",
    "e2e_request_latency_seconds": "Time from arrival to the last token.",
}
_OLD_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}


class Metrics:
    def __init__(self, model: str, *, old_names: bool) -> None:
        self._labels = f'engine="0",model_name={json.dumps(model, ensure_ascii=False)}'
        self._renamed = _OLD_NAMES if old_names else {}
        self._lock = threading.Lock()
        self._sums: dict[str, float] = dict.fromkeys([*_COUNTERS, *_HISTOGRAMS], 0.0)
        self._buckets: Counter[tuple[str, int]] = Counter()

    def add(self, counter: str, amount: int = 1) -> None:
        with self._lock:
            self._sums[counter] += amount

    def observe(self, histogram: str, seconds: float) -> None:
        with self._lock:
            self._sums[histogram] += seconds
            self._buckets[histogram, bisect_left(_SECONDS, seconds)] += 1

    def exposition(self, **gauges: float) -> str:
        with self._lock:
            values, buckets = self._sums | gauges, self._buckets.copy()
        lines = []
        for kind, family in (
            ("gauge", _GAUGES),
            ("counter", _COUNTERS),
            ("histogram", _HISTOGRAMS),
        ):
            for metric, meaning in family.items():
                name = "vllm:" + self._renamed.get(metric, metric)
                lines += [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
                if kind == "histogram":
                    counts = list(
                        accumulate(buckets[metric, at] for at in range(len(_SECONDS) + 1))
                    )
                    for bound, count in zip((*_SECONDS, "+Inf"), counts, strict=True):
                        lines.append(f'{name}_bucket{{{self._labels},le="{bound}"}} {float(count)}')
                    lines.append(f"{name}_count{{{self._labels}}} {float(counts[-1])}")
                    name += "_sum"
                reason = ',finished_reason="length"' if metric == "request_success_total" else ""
                lines.append(f"{name}{{{self._labels}{reason}}} {float(values[metric])}")
        return "\n".join(lines) + "\n"
