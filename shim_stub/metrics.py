"""vLLM's Prometheus metrics, under its names and labels."""

import json
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)

_GAUGES = {
    "num_requests_running": "Prompts that hold a place in the engine.",
    "num_requests_waiting": "Prompts that wait for a place.",
    "kv_cache_usage_perc": "Share of the cache in use, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens_total": "Tokens of the prompts that were read to their end.",
    "prompt_tokens_cached_total": "Those of them that the cache held.",
    "prefix_cache_queries_total": "Tokens looked up in the cache.",
    "prefix_cache_hits_total": "Tokens found there.",
    "generation_tokens_total": "Tokens generated.",
    "request_success_total": "Requests that ran to their end.",
}
_HISTOGRAMS = {
    "iteration_tokens_total": "Tokens computed for the prompts that a step ended.",
    "request_queue_time_seconds": "Time from arrival to a place.",
    "time_to_first_token_seconds": "Time from arrival to the first token.",
    "inter_token_latency_seconds": "Time from one token to the next.",
    "e2e_request_latency_seconds": "Time from arrival to the last token.",
}
_OLD_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}


class Metrics:
    def __init__(self, model: str, cache_config: Mapping[str, object], *, old_names: bool) -> None:
        self._labels = {"engine": "0", "model_name": model}
        self._cache_labels = dict(sorted({"engine": "0", **cache_config}.items()))
        self._renamed = _OLD_NAMES if old_names else {}
        self._started = time.time()
        self._lock = threading.Lock()
        self._sums: dict[str, float] = dict.fromkeys([*_COUNTERS, *_HISTOGRAMS], 0.0)
        self._buckets: Counter[tuple[str, int]] = Counter()

    def add(self, counter: str, amount: int = 1) -> None:
        with self._lock:
            self._sums[counter] += amount

    def observe(self, histogram: str, value: float) -> None:
        with self._lock:
            self._sums[histogram] += value
            self._buckets[histogram, bisect_left(_bounds(histogram), value)] += 1

    def exposition(self, gauges: Mapping[str, float]) -> str:
        lines = [
            *_heading("process_start_time_seconds", "gauge", "When this server started."),
            f"process_start_time_seconds {self._started}",
            *_heading("vllm:cache_config_info", "gauge", "The cache's settings."),
            _sample("vllm:cache_config_info", self._cache_labels, 1),
        ]
        for metric, meaning in _GAUGES.items():
            lines += _heading(self._name(metric), "gauge", meaning)
            lines.append(_sample(self._name(metric), self._labels, gauges[metric]))
        with self._lock:
            for metric in _COUNTERS:
                lines += self._counter_locked(metric)
            for metric in _HISTOGRAMS:
                lines += self._histogram_locked(metric)
        return "\n".join(lines) + "\n"

    def _counter_locked(self, metric: str) -> list[str]:
        name = self._name(metric)
        labels = self._labels
        if metric == "request_success_total":
            labels = labels | {"finished_reason": "length"}
        heading = _heading(name, "counter", _COUNTERS[metric])
        return [*heading, _sample(name, labels, self._sums[metric])]

    def _histogram_locked(self, metric: str) -> list[str]:
        name = self._name(metric)
        bounds = [*(str(float(bound)) for bound in _bounds(metric)), "+Inf"]
        counts = list(accumulate(self._buckets[metric, index] for index in range(len(bounds))))
        lines = _heading(name, "histogram", _HISTOGRAMS[metric])
        for bound, count in zip(bounds, counts, strict=True):
            lines.append(_sample(f"{name}_bucket", self._labels | {"le": bound}, count))
        lines.append(_sample(f"{name}_count", self._labels, counts[-1]))
        lines.append(_sample(f"{name}_sum", self._labels, self._sums[metric]))
        return lines

    def _name(self, metric: str) -> str:
        return "vllm:" + self._renamed.get(metric, metric)


def _bounds(histogram: str) -> tuple[float, ...]:
    return _SECONDS if histogram.endswith("_seconds") else _TOKENS


def _heading(name: str, kind: str, meaning: str) -> list[str]:
    return [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]


def _sample(name: str, labels: Mapping[str, object], value: float) -> str:
    pairs = (f"{key}={json.dumps(str(text), ensure_ascii=False)}" for key, text in labels.items())
    return f"{name}{{{','.join(pairs)}}} {float(value)}"
