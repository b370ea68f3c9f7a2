import json
import re

from rig import ASK, TOKEN, front, questions

from seatgate.cli.stats import summary


def rows(text, heading):
    """One table's rows, as dicts by column."""
    table = next(block for block in text.split("\n\n") if block.startswith(heading))
    columns, *body = [re.split(r"  +", line) for line in table.splitlines()]
    return {cells[0]: dict(zip(columns, cells, strict=True)) for cells in body}


def test_the_tables_show_the_gateways_figures(rigs):
    rig = rigs(keys={"flood": {"rpm": 2}, "idle": {}})
    assert [rig.post(ASK, questions(), key="flood").status_code for _ in range(3)] == [
        200,
        200,
        429,
    ]
    done = front("stats", FRONT_TOKEN=TOKEN, FRONT_PORT=str(rig.port))
    load, latency = rows(done.stdout, "LOAD"), rows(done.stdout, "LATENCY")
    assert (done.returncode, list(load)[:4]) == (
        0,
        ["gateway", "tokenizer", "replica r0", "key flood"],
    )
    assert (load["key flood"]["DONE"], load["key flood"]["REFUSED"], load["key idle"]["DONE"]) == (
        "2",
        "1",
        "0",
    )
    assert latency["gateway"]["P95"] == f"{rig.stats()['gateway']['latency_ms']['p95']:.1f}"
    assert latency["key idle"]["P95"] == "-"
    assert rows(done.stdout, "REFUSALS")["key flood"]["REASON"] == "request_quota"


def test_json_is_the_whole_reply(rig):
    for _ in range(70):
        rig.services.observer.roll_window()
    printed = json.loads(front("stats", "--json", "--url", rig.url, FRONT_TOKEN=TOKEN).stdout)
    assert printed.keys() == rig.stats().keys()
    assert len(printed["windows"]) >= 70


def test_a_key_without_the_monitor_scope_is_told_so(rigs):
    done = front("stats", "--url", rigs(keys={"app": {}}).url, FRONT_TOKEN="token-of-app")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "lacks the monitor scope" in done.stderr


def test_the_headlines_show_use_and_trouble_harmlessly(rig):
    stats = rig.stats()
    stats["windows"] = [
        {"seconds": 1, "busy_seconds": 1, "peak_queue": 7},
        {"seconds": 3, "busy_seconds": 0, "peak_queue": 0},
    ]
    stats["replicas"]["r0"]["trouble"] = "shim\x1b[2J"
    stats["health"]["warnings"] = ["look\nhere"]
    assert summary(stats).splitlines()[1:4] == [
        "last 4 s: busy 25%, peak queue 7",
        "replica r0 is out of service: shim\\x1b[2J",
        "warning: look\\nhere",
    ]
