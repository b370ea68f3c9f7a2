"""Takes each request's record, and answers /stats and /metrics from the records and the seat's snapshot."""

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

BATCH = (
    64  # summing records together, with the processor's cache warm, is far cheaper than one by one
)


class Observer:
    def __init__(self, log: Log, snapshot: Callable[[bool], dict[str, Any]]) -> None:
        """`snapshot` takes whether to reset the peaks."""
        self._log, self._snapshot = log, snapshot
        self._lock = threading.Lock()
        self._ledger = Aggregates()
        self._unsummed: deque[tuple[Record, float]] = deque()
        self._started, self._start_time = time.monotonic(), time.time()

    def publish(self, record: Record) -> None:
        self._log.add("error" if record.outcome == "failed" else "info", "request", vars(record))
        self._unsummed.append((record, time.monotonic() - self._started))
        if len(self._unsummed) >= BATCH:
            with self._up_to_date():
                pass

    def notify(self, level: str, event: str, fields: dict[str, Any]) -> None:
        self._log.notify(level, event, fields)

    def roll_window(self) -> None:
        snapshot = self._snapshot(True)
        with self._up_to_date():
            self._ledger.windows.roll(snapshot, time.time())

    def metrics(self) -> str:
        live = self._snapshot(False) | {
            "start_time": self._start_time,
            "dropped_log_lines": self._log.dropped,
        }
        with self._up_to_date():
            return exposition(self._ledger, live)

    def stats(self, windows: int) -> dict[str, Any]:
        live, ledger = self._snapshot(False), self._ledger
        with self._up_to_date():
            uptime = time.monotonic() - self._started
            gateway = ledger.gateway.summary(uptime) | {
                "in_flight": sum(live["requests_by_key"].values()),
                "queue_depth": live["queued"],
                "queued_tokens": live["queued_tokens"],
                "buffered_bytes": live["buffered_bytes"],
                "busy_seconds": round(live["busy_seconds"], 3),
                "joined_calls": ledger.joined_calls,
                "dropped_log_lines": self._log.dropped,
            }
            tokenizer = ledger.tokenizer.summary(uptime) | {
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
                    name: ledger.replicas[name].summary(uptime) | _replica_gauges(replica, live)
                    for name, replica in live["replicas"].items()
                },
                "keys": _keys(ledger, live, uptime),
                "refusals": [vars(record) for record in reversed(ledger.refusals)],
                "slowest": [vars(record) for record in ledger.slowest(uptime)],
                "windows": ledger.windows.latest(windows),
            }

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Holds the ledger, with every published record in it."""
        with self._lock:
            for _ in range(len(self._unsummed)):
                self._ledger.add(*self._unsummed.popleft())
            yield


def _replica_gauges(replica: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    return {
        "healthy": not replica["trouble"],
        "trouble": replica["trouble"],
        "in_flight": replica["calls"],
        "queue_depth": None
        if replica["trouble"]
        else live["queued"],  # one queue feeds every replica in service
        "tokens_in_flight": replica["tokens"],
        "max_calls": live["max_calls"],
        "max_tokens_in_flight": live["max_tokens_in_flight"],
        "busy_seconds": round(replica["busy_seconds"], 3),
        "relay_reused": replica["relay_reused"],
    }


def _keys(ledger: Aggregates, live: dict[str, Any], uptime: float) -> dict[str, Any]:
    """Keys in force, and revoked ones that have figures."""
    unused = KeyFigures().tally.summary(uptime)
    used = {name: figures.tally.summary(uptime) for name, figures in ledger.keys.items() if name}
    return {
        name: used.get(name, unused)
        | {
            "in_flight": live["requests_by_key"].get(name, 0),
            "queue_depth": live["queued_by_key"].get(name, 0),
            "revoked": name not in live["keys"],
            **{
                limit: getattr(live["keys"].get(name), limit, None)
                for limit in ("weight", "rpm", "tpm")
            },
        }
        for name in sorted({*used, *live["keys"]})
    }
