"""Running figures for the gateway, the tokenizer, a replica or a key.

Sums and counts are kept, and divided only when they are read.
"""

import math
from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

RATE_SECONDS = 60
# The upper bounds of a histogram's buckets, in seconds.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


def percentile(ordered: list[float], percent: int) -> float | None:
    """By nearest rank, so it is always a time that some request took."""
    if not ordered:
        return None
    rank = math.ceil(len(ordered) * percent / 100)
    return ordered[rank - 1]


@dataclass(slots=True)
class _Second:
    uptime: int
    requests: int = 0
    tokens: int = 0


class RequestStats:
    def __init__(self, samples: int) -> None:
        """Percentiles cover the latest `samples` latencies."""
        self.outcomes: Counter[str] = Counter()
        self.refused: Counter[str | None] = Counter()
        self.tokens = 0
        self._latest_ms: deque[float] = deque(maxlen=samples)
        self._timed_requests = 0
        self._sum_ms = 0.0
        self._max_ms = 0.0
        self._seconds: deque[_Second] = deque(maxlen=RATE_SECONDS + 1)

    def add(
        self, outcome: str, reason: str | None, ms: float | None, tokens: int, uptime: float
    ) -> None:
        self.outcomes[outcome] += 1
        self.tokens += tokens
        if outcome == "refused":
            self.refused[reason] += 1
        if outcome == "finished" and ms is not None:  # quick refusals would flatter the latency
            self._timed_requests += 1
            self._latest_ms.append(ms)
            self._sum_ms += ms
            self._max_ms = max(self._max_ms, ms)
        if not self._seconds or self._seconds[-1].uptime != int(uptime):
            self._seconds.append(_Second(int(uptime)))
        second = self._seconds[-1]
        second.requests += 1
        second.tokens += tokens

    def summary(self, uptime: float) -> dict[str, Any]:
        return {
            "completed": self.outcomes["finished"],
            "failed": self.outcomes["failed"],
            "timed_out": self.outcomes["timed_out"],
            "abandoned": self.outcomes["abandoned"],
            "refused": dict(self.refused),
            "tokens": self.tokens,
            "latency_ms": self._latency(),
            **self._rates(uptime),
        }

    def _latency(self) -> dict[str, float | None]:
        if not self._timed_requests:
            return dict.fromkeys(("last", "mean", "max", "p50", "p95", "p99"))
        ordered = sorted(self._latest_ms)
        return {
            "last": self._latest_ms[-1],
            "mean": round(self._sum_ms / self._timed_requests, 3),
            "max": self._max_ms,
            "p50": percentile(ordered, 50),
            "p95": percentile(ordered, 95),
            "p99": percentile(ordered, 99),
        }

    def _rates(self, uptime: float) -> dict[str, float | None]:
        """Over the last minute, or over the uptime if that is shorter."""
        since = max(0, int(uptime) - RATE_SECONDS)
        covered = uptime - since
        if not covered:
            return dict.fromkeys(("requests_per_second", "tokens_per_second"))
        recent = [second for second in self._seconds if second.uptime >= since]
        requests = sum(second.requests for second in recent)
        tokens = sum(second.tokens for second in recent)
        return {
            "requests_per_second": round(requests / covered, 3),
            "tokens_per_second": round(tokens / covered, 3),
        }


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.sum += seconds
