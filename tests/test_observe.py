"""The log, /stats and /metrics."""

import os
import re
import threading
from collections import Counter
from contextlib import suppress
from operator import itemgetter

import pytest
from rig import ASK, PATIENCE, TOKEN, decisions, eventually, questions

from seatgate.observe import aggregates, log
from seatgate.observe.aggregates import Aggregates
from seatgate.observe.log import Log
from seatgate.observe.request_stats import RequestStats
from seatgate.observe.windows import Windows
from seatgate.record import Record


def samples(rig):
    lines = [
        line.rpartition(" ")
        for line in rig.get("/metrics").text.splitlines()
        if not line.startswith("#")
    ]
    return {name.removeprefix("seatgate_"): float(value) for name, _, value in lines}


def test_a_request_is_one_line_that_matches_its_reply(rig):
    response = rig.post("/decide/shared", decisions(20))
    (line,), calls = rig.logged(), response.json()["_admission"]["calls"]
    assert (
        line["id"] == response.headers["X-Request-Id"] == response.headers["x-typesafe-request-id"]
    )
    assert (
        line.items()
        >= {
            "key": "default",
            "route": "/decide/shared",
            "outcome": "finished",
            "reason": None,
        }.items()
    )
    assert (line["replica"], line["questions"], line["calls"]) == ("r0", 20, 2)
    assert (
        line["total_tokens"]
        == line["reported_tokens"]
        == sum(call["shim_accounted_total"] for call in calls)
    )
    assert line["shared_head_tokens"] == sum(call["shared_head_tokens"] for call in calls)
    assert line["max_prompt_tokens"] == max(call["max_prompt_tokens"] for call in calls)
    phases = {phase: line[f"{phase}_ms"] for phase in ("count", "queue", "model")}
    assert response.headers["Server-Timing"] == ", ".join(
        f"{phase};dur={ms}" for phase, ms in phases.items()
    )
    assert sum(phases.values()) <= line["total_ms"]


def test_a_phase_that_never_happened_is_null(rigs):
    rig = rigs(cap=10)
    rig.post(ASK, {})
    rig.post(ASK, {"state": "x", "questions": {"q": {"type": "?"}}})
    rig.post(ASK, questions())
    happened = [
        [line[f"{phase}_ms"] is not None for phase in ("count", "queue", "model")]
        for line in rig.logged(3)
    ]
    assert happened == [[False, False, False], [False, False, False], [True, False, False]]


@pytest.mark.parametrize(
    ("sent", "kept"), [("trace-1.a:b_c", True), ('a"b', False), ("a" * 129, False), ("é", False)]
)
def test_only_a_well_formed_request_id_is_kept(rig, sent, kept):
    assert (
        rig.post(ASK, questions(), headers={"X-Request-Id": sent}).headers["X-Request-Id"] == sent
    ) == kept


def test_the_log_stats_and_metrics_agree_and_hold_no_callers_text(rigs):
    rig = rigs(keys={"a": {"rpm": 4}}, cap=300)
    for index in range(5):
        rig.post(ASK, questions(2, f"confidential {index}"), key="a")
    rig.post(ASK, questions(1, "confidential " * 300))
    rig.post(ASK, {"state": "x", "questions": {"confidential": {"type": "confidential"}}})
    rig.post("/confidential?confidential", {})
    rig.post(ASK, {}, key="confidential")
    rig.request("CONFIDENTIAL", ASK)
    rig.shim.script(ASK, edit=lambda reply: reply | {"usage": {"input_tokens": 1}})
    rig.post(ASK, questions())
    rig.shim.script(ASK, status=422, body={"detail": "confidential"})
    rig.post(ASK, questions())
    lines, stats, metrics = rig.logged(12), rig.stats(), samples(rig)
    finished = [line for line in lines if line["outcome"] == "finished"]
    assert (
        len(lines)
        == 12
        == sum(value for name, value in metrics.items() if name.startswith("requests_total"))
    )
    assert (
        len(finished) == 4 == stats["gateway"]["completed"] == stats["replicas"]["r0"]["completed"]
    )
    assert (
        metrics[f'requests_total{{key="a",route="{ASK}",outcome="finished"}}']
        == stats["keys"]["a"]["completed"]
        == 4
    )
    assert (
        sum(line["total_tokens"] for line in finished)
        == stats["keys"]["a"]["tokens"]
        == metrics['tokens_total{key="a"}']
    )
    refused = Counter(line["reason"] for line in lines if line["outcome"] == "refused")
    assert refused == stats["gateway"]["refused"] and refused["invalid_request"] == 2
    for why, count in refused.items():
        assert metrics[f'unanswered_requests_total{{outcome="refused",reason="{why}"}}'] == count
    assert stats["gateway"]["failed"] == metrics["withheld_answers_total"] == 1
    assert (
        stats["tokenizer"]["completed"]
        == metrics['phase_duration_seconds_count{phase="count"}']
        == 7
    )
    total_ms = sum(line["total_ms"] for line in finished)
    assert stats["gateway"]["latency_ms"]["mean"] == pytest.approx(total_ms / 4, abs=0.001)
    assert metrics["request_duration_seconds_sum"] == pytest.approx(total_ms / 1000)
    assert [each["id"] for each in stats["refusals"]] == [
        line["id"] for line in lines if line["reason"]
    ][::-1]
    assert stats["slowest"][0]["total_ms"] == max(line["total_ms"] for line in lines)
    eventually(
        lambda: sum(sum(window["outcomes"].values()) for window in rig.stats()["windows"]) == 12
    )
    everything = rig.log_text() + rig.get("/stats").text + rig.get("/metrics").text
    assert not re.search(f"confidential|token-of|{TOKEN}", everything, re.IGNORECASE)


def test_gauges_rise_and_return_to_rest(rigs):
    rig = rigs(max_calls=1)
    release = rig.hold()
    futures = [rig.post_later(ASK, questions(1, str(index))) for index in range(3)]
    rig.wait_queued(2)

    def gauges():
        stats, metrics = rig.stats(), samples(rig)
        roles = stats["gateway"], stats["keys"]["default"], stats["replicas"]["r0"]
        assert (metrics["queued_tokens"] > 0) == (metrics["queued_requests"] > 0)
        return [(role["in_flight"], role["queue_depth"]) for role in roles], metrics[
            "queued_requests"
        ]

    assert gauges() == ([(3, 2), (3, 2), (1, 2)], 2)
    release.set()
    assert all(future.result().ok for future in futures) and gauges() == ([(0, 0)] * 3, 0)
    eventually(
        lambda: any(
            window["replicas"]["r0"]["peak_queue"] == 2 for window in rig.stats()["windows"]
        )
    )
    eventually(
        lambda: (
            [window["busy_seconds"] for window in rig.get("/stats?windows=1").json()["windows"]]
            == [0]
        )
    )
    assert rig.get("/stats?windows=x").status_code == 400


def test_means_and_rates_divide_by_what_they_cover():
    stats = RequestStats(100)
    assert set(stats.summary(5)["latency_ms"].values()) == {None}
    for ms in range(1, 101):
        stats.add("finished", None, ms, 10, uptime=3.5)
    stats.add("refused", "token_quota", 9999, 0, uptime=4)
    stats.add("finished", None, None, 0, uptime=4)
    early = stats.summary(10)
    assert early["latency_ms"] == {
        "last": 100,
        "mean": 50.5,
        "max": 100,
        "p50": 50,
        "p95": 95,
        "p99": 99,
    }
    assert (early["requests_per_second"], early["tokens_per_second"]) == (10.2, 100)
    assert [stats.summary(uptime)["requests_per_second"] for uptime in (64.5, 65)] == [
        round(2 / 60.5, 3),
        0,
    ]


def snapshot_at(clock, busy=0.0, trouble=None, names=("r",)):
    replica = {"busy_seconds": busy, "peak_calls": 3, "trouble": trouble}
    replicas = dict.fromkeys(names, replica)
    return {"clock": clock, "busy_seconds": busy, "peak_queue": 7, "replicas": replicas}


def window_of(records):
    windows = Windows()
    windows.roll(snapshot_at(0), 0)
    for record in records:
        windows.add(record)
    windows.roll(snapshot_at(1), 1)
    return windows.latest(1)[0]


def test_windows_keep_their_true_length_and_leave_gaps_missing():
    windows = Windows()
    windows.roll(snapshot_at(0), 100)
    windows.add(Record("a", total_ms=40, total_tokens=5))
    windows.roll(snapshot_at(1, 0.25), 101)
    windows.roll(snapshot_at(4.5, 0.25, "down"), 104.5)
    first, late = windows.latest(900)
    figures = itemgetter("seconds", "busy_seconds", "idle_seconds", "p50_ms")
    assert figures(first) == (1, 0.25, 0.75, 40)
    assert figures(late) == (3.5, 0, 3.5, None)
    replica_figures = itemgetter("healthy", "peak_queue")
    assert replica_figures(first["replicas"]["r"]) == (True, 7)
    assert replica_figures(late["replicas"]["r"]) == (False, None)
    for second in range(5, 2000):
        windows.roll(snapshot_at(second, 0.25), second)
    assert len(windows.latest(10**6)) == 900
    assert windows.latest(0) == []


def test_windows_follow_replicas_that_come_and_go_or_are_replaced():
    windows = Windows()
    windows.roll(snapshot_at(0, 50, names=["old", "replaced"]), 0)
    windows.roll(snapshot_at(1, 0.5, names=["new", "replaced"]), 1)
    replicas = windows.latest(1)[0]["replicas"]
    busy = {name: replica["busy_seconds"] for name, replica in replicas.items()}
    assert busy == {"new": 0.5, "replaced": 0}


def test_a_window_counts_work_that_got_no_answer_or_had_no_key():
    timing = {"count_ms": 1, "queue_ms": 20, "total_ms": 30, "total_tokens": 100}
    window = window_of(
        [
            Record("1", key="a", model_ms=5, charged_tokens=100, **timing),
            Record("2", key="a", outcome="timed_out", reason="queue_timeout", **timing),
            Record("3", outcome="refused", reason="authentication_error", total_ms=999),
        ]
    )
    assert window["keys"] == {
        "a": {"requests": 2, "unanswered": 1, "charged_tokens": 100},
        "(none)": {"requests": 1, "unanswered": 1, "charged_tokens": 0},
    }
    assert window["reasons"] == {"queue_timeout": 1, "authentication_error": 1}
    assert window["tokens"] == window["charged_tokens"] == 100
    assert window["admitted"] == {
        "requests": 2,
        "count_ms": 2,
        "queue_ms": 40,
        "model_ms": 5,
        "total_ms": 60,
    }


def test_a_window_of_many_keys_keeps_the_heaviest_and_the_most_frequent():
    records = [Record("", key=f"k{index}", charged_tokens=index) for index in range(1000)]
    window = window_of(records + [Record("", key="k500")] * 5)
    assert len(window["keys"]) <= 64
    assert {"k999", "k500"} <= window["keys"].keys()
    assert window["charged_tokens"] == sum(range(1000))


def test_the_totals_forget_removed_replicas_and_the_least_recent_keys(monkeypatch):
    monkeypatch.setattr(aggregates, "MAX_KEYS", 2)
    totals = Aggregates()
    for name in "abac":
        totals.add(Record("", key=name, replica=name, model_ms=1), 0)
    totals.keep_only_replicas(["b"])
    assert list(totals.keys) == ["a", "c"]
    assert list(totals.replicas) == ["b"]


def full_pipe():
    """A pipe on which the next write blocks."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    return reader, writer


def test_a_stalled_reader_costs_log_lines_and_never_blocks(monkeypatch):
    monkeypatch.setattr(log, "MAX_PENDING", 100)
    reader, writer = full_pipe()
    stalled = Log(writer)
    stalled.start()

    def add_lines():
        for _ in range(1000):
            stalled.notify("info", "news", {})

    # On a thread, so that a log that does block fails this test instead of hanging it.
    adding = threading.Thread(target=add_lines, daemon=True)
    adding.start()
    adding.join(PATIENCE)
    assert not adding.is_alive()
    assert stalled.dropped >= 800  # 100 lines wait, and the writer is stuck with at most 100
    os.close(reader)
    stalled.close(PATIENCE)
    os.close(writer)
    assert stalled.dropped == 1000
