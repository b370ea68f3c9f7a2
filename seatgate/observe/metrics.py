"""The Prometheus text format. Label values come from the operator's names and from closed sets, never from callers."""

import sys
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from seatgate import __version__
from seatgate.errors import REASONS
from seatgate.observe.aggregates import Aggregates
from seatgate.observe.request_stats import BUCKETS, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
NONE = "(none)"  # no valid key, or no known route; no key or route can have this name

_Samples = Iterable[tuple[dict[str, str], float]]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def exposition(ledger: Aggregates, live: dict[str, Any]) -> str:
    lines = []
    for name, about, samples in _counters_and_gauges(ledger, live):
        lines += _header(name, about, "counter" if name.endswith("_total") else "gauge")
        for labels, value in [({}, samples)] if isinstance(samples, (int, float)) else samples:
            lines.append(_sample(name, labels, value))
    lines += _header(
        "request_duration_seconds", "Time from head to reply, for finished requests.", "histogram"
    )
    lines += _histogram("request_duration_seconds", {}, ledger.duration)
    lines += _header(
        "phase_duration_seconds", "Time spent counting, queued and in the model.", "histogram"
    )
    for phase, histogram in ledger.phases.items():
        lines += _histogram("phase_duration_seconds", {"phase": phase}, histogram)
    return "\n".join(lines) + "\n"


def _counters_and_gauges(
    ledger: Aggregates, live: dict[str, Any]
) -> list[tuple[str, str, float | _Samples]]:
    def by_replica(gauge: str) -> _Samples:
        return [
            ({"replica": name}, each[gauge])
            for name, each in live["replicas"].items()
            if each[gauge] is not None
        ]

    def by_key(values: dict[str, int]) -> _Samples:
        return [({"key": name}, values.get(name, 0)) for name in {*live["keys"], *values}]

    model = live["model"]
    build = {"version": __version__, "python": sys.version.split()[0], "model": model["source"]}
    requests = [
        ({"key": key or NONE, "route": route or NONE, "outcome": outcome}, count)
        for key, figures in ledger.keys.items()
        for (route, outcome), count in figures.requests.items()
    ]
    # Every reason is there from the start: `increase()` misses a series that is born at 1.
    reasons = [
        ({"outcome": outcome, "reason": why}, ledger.reasons[why])
        for why, (_, outcome) in REASONS.items()
    ]
    tokens = {key: figures.tally.tokens for key, figures in ledger.keys.items() if key}
    health = [({"replica": name}, not each["trouble"]) for name, each in live["replicas"].items()]
    return [
        (
            "build_info",
            "Always 1; the labels say what runs.",
            [(build | {"revision": model["revision"]}, 1)],
        ),
        ("start_time_seconds", "When the gateway started, as Unix time.", live["start_time"]),
        ("requests_total", "Requests that ended.", requests),
        ("unanswered_requests_total", "Requests that ended without an answer, by reason.", reasons),
        (
            "withheld_answers_total",
            "Answers withheld after verification.",
            ledger.reasons["answer_withheld"],
        ),
        ("tokens_total", "Input tokens of answered requests.", by_key(tokens)),
        (
            "joined_calls_total",
            "Calls that shared an identical call in flight.",
            ledger.joined_calls,
        ),
        (
            "requests_in_flight",
            "Requests that the gateway holds, in any phase.",
            by_key(live["requests_by_key"]),
        ),
        ("queued_requests", "Calls to the model that wait for a replica.", live["queued"]),
        ("queued_tokens", "Tokens of the calls that wait for a replica.", live["queued_tokens"]),
        (
            "tokenizer_waiting_requests",
            "Requests that wait to be counted.",
            live["waiting_to_count"],
        ),
        (
            "buffered_bytes",
            "Bytes of the request bodies that the gateway holds.",
            live["buffered_bytes"],
        ),
        ("cap_tokens", "The cap in force.", live["cap_tokens"]),
        ("replica_healthy", "1 while the replica is in service.", health),
        ("replica_calls_in_flight", "Calls that the replica is working on.", by_replica("calls")),
        ("replica_max_calls", "The most calls that one replica is given.", live["max_calls"]),
        (
            "replica_tokens_in_flight",
            "Tokens of the calls that the replica is working on.",
            by_replica("tokens"),
        ),
        (
            "replica_busy_seconds_total",
            "Time with at least one call in flight.",
            by_replica("busy_seconds"),
        ),
        (
            "relay_reused_total",
            "Requests of the shim that the relay spared tokenizing.",
            by_replica("relay_reused"),
        ),
        (
            "audit_checks_total",
            "Texts tokenized whole to check reused ids.",
            live["audit"]["checked"],
        ),
        ("audit_trusted", "0 once a check of reused ids has failed.", live["audit"]["trusted"]),
        ("key_file_ok", "0 while the key file or the token file is broken.", live["key_file_ok"]),
        (
            "dropped_log_lines_total",
            "Log lines lost to a stalled or closed reader.",
            live["dropped_log_lines"],
        ),
    ]


def _header(name: str, about: str, kind: str) -> list[str]:
    return [f"# HELP seatgate_{name} {about}", f"# TYPE seatgate_{name} {kind}"]


def _sample(name: str, labels: dict[str, str], value: float) -> str:
    pairs = ",".join([f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels.items()])
    return f"seatgate_{name}{f'{{{pairs}}}' if pairs else ''} {value + 0}"


def _histogram(name: str, labels: dict[str, str], histogram: Histogram) -> Iterator[str]:
    for bound, count in zip(
        (*(str(float(bound)) for bound in BUCKETS), "+Inf"),
        accumulate(histogram.counts),
        strict=True,
    ):
        yield _sample(f"{name}_bucket", labels | {"le": bound}, count)
    yield _sample(f"{name}_sum", labels, histogram.sum)
    yield _sample(f"{name}_count", labels, sum(histogram.counts))
