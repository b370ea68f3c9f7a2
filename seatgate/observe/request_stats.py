"""Running figures for one role or one key. Sums and counts are kept, and divided only when read."""

import math
from bisect import bisect_left
from collections import Counter, deque
from typing import Any

RATE_SECONDS = 60
BUCKETS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
)  # seconds


def percentile(ordered: list[float], percent: int) -> float | None:
    """By nearest rank, so it is always a time that some request took."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else None


class RequestStats:
    def __init__(self, samples: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.refused: Counter[str | None] = Counter()
        self.tokens = 0
        self._latest: deque[float] = deque(maxlen=samples)
        self._timed = 0
        self._sum = self._max = 0.0
        self._seconds: deque[list[int]] = deque(
            maxlen=RATE_SECONDS + 1
        )  # [second of uptime, requests, tokens]

    def add(
        self, outcome: str, reason: str | None, ms: float | None, tokens: int, uptime: float
    ) -> None:
        self.outcomes[outcome] += 1
        self.tokens += tokens
        if outcome == "finished" and ms is not None:  # quick refusals would flatter the latency
            self._timed += 1
            self._latest.append(ms)
            self._sum += ms
            self._max = max(self._max, ms)
        elif outcome == "refused":
            self.refused[reason] += 1
        if not self._seconds or self._seconds[-1][0] != int(uptime):
            self._seconds.append([int(uptime), 0, 0])
        self._seconds[-1][1] += 1
        self._seconds[-1][2] += tokens

    def summary(self, uptime: float) -> dict[str, Any]:
        timed, ordered = self._timed, sorted(self._latest)
        since = max(0, int(uptime) - RATE_SECONDS)
        recent, covered = [second for second in self._seconds if second[0] >= since], uptime - since
        return {
            "completed": self.outcomes["finished"],
            "failed": self.outcomes["failed"],
            "timed_out": self.outcomes["timed_out"],
            "abandoned": self.outcomes["abandoned"],
            "refused": dict(self.refused),
            "tokens": self.tokens,
            "latency_ms": {
                "last": self._latest[-1] if timed else None,
                "mean": round(self._sum / timed, 3) if timed else None,
                "max": self._max if timed else None,
                **{f"p{percent}": percentile(ordered, percent) for percent in (50, 95, 99)},
            },
            "requests_per_second": round(sum(second[1] for second in recent) / covered, 3)
            if covered
            else None,
            "tokens_per_second": round(sum(second[2] for second in recent) / covered, 3)
            if covered
            else None,
        }


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.sum += seconds
