"""`stats`: a running gateway's figures, as tables or whole as JSON."""

import argparse
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from seatgate.cli.table import table
from seatgate.client.remote import Remote, add_remote_options, complaint, harmless
from seatgate.errors import SetupError

RECENT_WINDOWS = 60
_LOAD = (
    "DONE",
    "REFUSED",
    "FAILED",
    "TIMED OUT",
    "ABANDONED",
    "IN FLIGHT",
    "QUEUED",
    "REQ/S",
    "TOKENS/S",
)
_LATENCIES = ("last", "mean", "p50", "p95", "p99", "max")
Figures = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print all of GET /stats, with its one-second windows"
    )
    add_remote_options(parser)
    parser.epilog = "The key needs the monitor scope."


def run(args: argparse.Namespace) -> int:
    remote = Remote(args)
    response = remote.request("/stats" if args.json else f"/stats?windows={RECENT_WINDOWS}")
    if response.status != 200:
        raise SetupError(
            f"{remote.url} gave no figures ({complaint(response)}); see the gateway's log"
        )
    try:
        print(json.dumps(response.json(), indent=2) if args.json else summary(response.json()))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise remote.not_a_gateway(response) from None
    return 0


def summary(stats: Figures) -> str:
    """Roles and keys share their tables, so that a key's figures stand under the gateway's."""
    rows = {"gateway": stats["gateway"], "tokenizer": stats["tokenizer"]}
    rows |= {f"replica {name}": figures for name, figures in stats["replicas"].items()}
    keys = sorted(stats["keys"].items(), key=lambda item: -(item[1]["requests_per_second"] or 0))
    rows |= {f"key {name}{' (revoked)' * figures['revoked']}": figures for name, figures in keys}
    load = [(name, *_load(figures)) for name, figures in rows.items()]
    latency = [
        (name, *(_rounded(each["latency_ms"][kind], 1) for kind in _LATENCIES))
        for name, each in rows.items()
    ]
    refusals = [
        (name, *counted)
        for name, figures in rows.items()
        for counted in sorted(figures["refused"].items())
    ]
    tables: list[tuple[Sequence[str], Sequence[Sequence[object]]]] = [
        (("LOAD", *_LOAD), load),
        (("LATENCY MS", *map(str.upper, _LATENCIES)), latency),
        (("REFUSALS", "REASON", "COUNT"), refusals),
    ]
    shown = [
        table([heading, *(list(map(_cell, row)) for row in body)])
        for heading, body in tables
        if body
    ]
    return "\n\n".join(["\n".join(map(harmless, _headlines(stats))), *shown])


def _headlines(stats: Figures) -> list[str]:
    health, uptime = stats["health"], timedelta(seconds=int(stats["uptime_seconds"]))
    lines = [
        f"seatgate {stats['version']}: {health['status']}, up {uptime}, "
        f"model {health['model']['name']}, cap {health['cap_tokens']} tokens"
    ]
    if seconds := sum(window["seconds"] for window in stats["windows"]):
        busy = sum(window["busy_seconds"] for window in stats["windows"]) / seconds
        peak = max(window["peak_queue"] for window in stats["windows"])
        lines.append(f"last {seconds:.0f} s: busy {busy:.0%}, peak queue {peak}")
    troubles = {
        name: each["trouble"] for name, each in stats["replicas"].items() if each["trouble"]
    }
    lines += [f"replica {name} is out of service: {trouble}" for name, trouble in troubles.items()]
    return lines + [f"warning: {warning}" for warning in health["warnings"]]


def _load(figures: Figures) -> list[object]:
    return [
        figures["completed"],
        sum(figures["refused"].values()),
        *(
            figures[name]
            for name in ("failed", "timed_out", "abandoned", "in_flight", "queue_depth")
        ),
        _rounded(figures["requests_per_second"], 1),
        _rounded(figures["tokens_per_second"], 0),
    ]


def _rounded(value: float | None, digits: int) -> str | None:
    return None if value is None else f"{value:.{digits}f}"


def _cell(value: object) -> str | None:
    return None if value is None else harmless(value)
