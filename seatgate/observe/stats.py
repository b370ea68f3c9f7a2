"""/stats: the totals and the live gauges, as JSON."""

from typing import Any

from seatgate import __version__
from seatgate.observe.aggregates import Aggregates, KeyFigures

Figures = dict[str, Any]
_RELAY_COUNTS = ("relay_reused", "relay_stopped", "primers", "primers_failed")
_KEY_LIMITS = ("weight", "rpm", "tpm", "tokens_per_day", "tokens_per_month")


def report(totals: Aggregates, live: Figures, windows: int, now: float, uptime: float) -> Figures:
    return {
        "version": __version__,
        "time": round(now, 3),
        "uptime_seconds": round(uptime, 3),
        "gateway": _gateway(totals, live, uptime),
        "tokenizer": _tokenizer(totals, live, uptime),
        "replicas": _replicas(totals, live, uptime),
        "keys": _keys(totals, live, uptime),
        "refusals": [vars(record) for record in totals.recent.refusals()],
        "slowest": [vars(record) for record in totals.recent.slowest(now)],
        "windows": totals.windows.latest(windows),
    }


def _gateway(totals: Aggregates, live: Figures, uptime: float) -> Figures:
    return totals.gateway.summary(uptime) | {
        "in_flight": sum(live["requests_by_key"].values()),
        "queue_depth": live["queued"],
        "queued_tokens": live["queued_tokens"],
        "buffered_bytes": live["buffered_bytes"],
        "busy_seconds": round(live["busy_seconds"], 3),
        "charged_tokens": totals.charged_tokens,
        "joined_calls": totals.joined_calls,
        "retried_calls": totals.retried_calls,
        "dropped_log_lines": live["dropped_log_lines"],
        "usage_file_ok": live["usage_file_ok"],
    }


def _tokenizer(totals: Aggregates, live: Figures, uptime: float) -> Figures:
    return totals.tokenizer.summary(uptime) | {
        "in_flight": live["counting"],
        "queue_depth": live["waiting_to_count"],
        "audit": live["audit"],
    }


def _replicas(totals: Aggregates, live: Figures, uptime: float) -> Figures:
    replicas = {}
    for name, replica in live["replicas"].items():
        replicas[name] = totals.replicas[name].summary(uptime) | {
            "healthy": not replica["trouble"],
            "trouble": replica["trouble"],
            "revision": replica["revision"],
            "in_flight": replica["calls"],
            # One queue feeds every replica in service.
            "queue_depth": None if replica["trouble"] else live["queued"],
            "tokens_in_flight": replica["tokens"],
            "max_calls": replica["max_calls"],
            "max_tokens_in_flight": replica["max_tokens"],
            "fullness": round(replica["fullness"], 3),
            "busy_seconds": round(replica["busy_seconds"], 3),
            "failed_calls": replica["failed_calls"],
            **{name: replica[name] for name in _RELAY_COUNTS},
        }
    return replicas


def _keys(totals: Aggregates, live: Figures, uptime: float) -> Figures:
    """Keys in force, and revoked ones that have figures."""
    used = {name: _summary(figures, uptime) for name, figures in totals.keys.items() if name}
    unused = _summary(KeyFigures(), uptime)
    keys = {}
    for name in sorted({*used, *live["keys"]}):
        key = live["keys"].get(name)
        keys[name] = used.get(name, unused) | {
            "in_flight": live["requests_by_key"].get(name, 0),
            "queue_depth": live["queued_by_key"].get(name, 0),
            "revoked": key is None,
            **{limit: getattr(key, limit, None) for limit in _KEY_LIMITS},
        }
    return keys


def _summary(figures: KeyFigures, uptime: float) -> Figures:
    return figures.stats.summary(uptime) | {"charged_tokens": figures.charged_tokens}
