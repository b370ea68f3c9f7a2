"""The last 15 minutes, a second at a time. A timer rolls the windows, also when nothing happens."""

from collections import Counter, deque
from itertools import islice
from typing import Any

from seatgate.observe.request_stats import percentile

KEPT_WINDOWS = 900


class Windows:
    def __init__(self) -> None:
        self._closed: deque[dict[str, Any]] = deque(maxlen=KEPT_WINDOWS)
        self._opening: dict[str, Any] | None = None  # the snapshot that the open window began with
        self._reset()

    def _reset(self) -> None:
        self._outcomes: Counter[str] = Counter()
        self._latencies: list[float] = []
        self._tokens = 0

    def add(self, outcome: str, ms: float | None, tokens: int) -> None:
        self._outcomes[outcome] += 1
        self._tokens += tokens
        if ms is not None:
            self._latencies.append(ms)

    def roll(self, snapshot: dict[str, Any], now: float) -> None:
        """Close the open window at `snapshot`. A late roll makes one longer window."""
        opening = self._opening
        self._opening = snapshot
        if opening is None:
            return
        seconds = snapshot["clock"] - opening["clock"]
        replicas = {}
        for name, replica in snapshot["replicas"].items():
            replicas[name] = {
                **_busy_and_idle(opening["replicas"][name], replica, seconds),
                "peak_in_flight": replica["peak_calls"],
                "peak_queue": None if replica["trouble"] else snapshot["peak_queue"],
            }
        latencies = sorted(self._latencies)
        window = {
            "end": round(now, 3),
            "seconds": round(seconds, 4),
            **_busy_and_idle(opening, snapshot, seconds),
            "outcomes": dict(self._outcomes),
            "tokens": self._tokens,
            "p50_ms": percentile(latencies, 50),
            "p95_ms": percentile(latencies, 95),
            "peak_queue": snapshot["peak_queue"],
            "replicas": replicas,
        }
        self._closed.append(window)
        self._reset()

    def latest(self, count: int) -> list[dict[str, Any]]:
        skipped = max(0, len(self._closed) - count)
        return list(islice(self._closed, skipped, None))


def _busy_and_idle(
    before: dict[str, Any], after: dict[str, Any], seconds: float
) -> dict[str, float]:
    busy = after["busy_seconds"] - before["busy_seconds"]
    idle = max(0.0, seconds - busy)
    return {"busy_seconds": round(busy, 4), "idle_seconds": round(idle, 4)}
