"""Takes each request's record. Answers /stats and /metrics from the records and the live gauges."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from seatgate import __version__
from seatgate.observe.aggregates import Aggregates, KeyFigures
from seatgate.observe.log import Log
from seatgate.observe.metrics import exposition
from seatgate.record import Record

# Summing records together, with the processor's cache warm, is far cheaper than one by one.
BATCH = 64


class Observer:
    def __init__(self, log: Log, snapshot: Callable[[bool], dict[str, Any]]) -> None:
        """`snapshot` takes whether to reset the peaks."""
        self._log = log
        self._snapshot = snapshot
        self._lock = threading.Lock()
        self._totals = Aggregates()
        self._unsummed: deque[tuple[Record, float]] = deque()
        self._started = time.monotonic()
        self._start_time = time.time()

    def publish(self, record: Record) -> None:
        level = "error" if record.outcome == "failed" else "info"
        self._log.add(level, "request", vars(record))
        self._unsummed.append((record, time.monotonic() - self._started))
        if len(self._unsummed) >= BATCH:
            with self._up_to_date():
                pass

    def roll_window(self) -> None:
        snapshot = self._snapshot(True)
        with self._up_to_date():
            self._totals.windows.roll(snapshot, time.time())

    def metrics(self) -> str:
        live = self._snapshot(False) | {
            "start_time": self._start_time,
            "dropped_log_lines": self._log.dropped,
        }
        with self._up_to_date():
            return exposition(self._totals, live)

    def stats(self, windows: int) -> dict[str, Any]:
        live = self._snapshot(False)
        totals = self._totals
        with self._up_to_date():
            uptime = time.monotonic() - self._started
            gateway = totals.gateway.summary(uptime) | {
                "in_flight": sum(live["requests_by_key"].values()),
                "queue_depth": live["queued"],
                "queued_tokens": live["queued_tokens"],
                "buffered_bytes": live["buffered_bytes"],
                "busy_seconds": round(live["busy_seconds"], 3),
                "joined_calls": totals.joined_calls,
                "dropped_log_lines": self._log.dropped,
            }
            tokenizer = totals.tokenizer.summary(uptime) | {
                "in_flight": live["counting"],
                "queue_depth": live["waiting_to_count"],
                "audit": live["audit"],
            }
            return {
                "version": __version__,
                "time": round(time.time(), 3),
                "uptime_seconds": round(uptime, 3),
                "gateway": gateway,
                "tokenizer": tokenizer,
                "replicas": {
                    name: totals.replicas[name].summary(uptime) | _replica_gauges(replica, live)
                    for name, replica in live["replicas"].items()
                },
                "keys": _keys(totals, live, uptime),
                "refusals": [vars(record) for record in reversed(totals.refusals)],
                "slowest": [vars(record) for record in totals.slowest(uptime)],
                "windows": totals.windows.latest(windows),
            }

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Holds the totals, with every published record in them."""
        with self._lock:
            for _ in range(len(self._unsummed)):
                self._totals.add(*self._unsummed.popleft())
            yield


def _replica_gauges(replica: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    return {
        "healthy": not replica["trouble"],
        "trouble": replica["trouble"],
        "in_flight": replica["calls"],
        # One queue feeds every replica in service.
        "queue_depth": None if replica["trouble"] else live["queued"],
        "tokens_in_flight": replica["tokens"],
        "max_calls": live["max_calls"],
        "max_tokens_in_flight": live["max_tokens_in_flight"],
        "busy_seconds": round(replica["busy_seconds"], 3),
        "relay_reused": replica["relay_reused"],
    }


def _keys(totals: Aggregates, live: dict[str, Any], uptime: float) -> dict[str, Any]:
    """Keys in force, and revoked ones that have figures."""
    unused = KeyFigures().stats.summary(uptime)
    used = {name: figures.stats.summary(uptime) for name, figures in totals.keys.items() if name}
    keys = {}
    for name in sorted({*used, *live["keys"]}):
        key = live["keys"].get(name)
        keys[name] = used.get(name, unused) | {
            "in_flight": live["requests_by_key"].get(name, 0),
            "queue_depth": live["queued_by_key"].get(name, 0),
            "revoked": key is None,
            **{limit: getattr(key, limit, None) for limit in ("weight", "rpm", "tpm")},
        }
    return keys
