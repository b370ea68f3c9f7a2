"""Health and failover."""

import json
from dataclasses import replace

import pytest
from rig import ASK, bodies, decision, eventually, questions, reason

from seatgate.backend import health, registry
from seatgate.backend.health import Health, ProbeResult, agree
from shim_stub import default_config
from shim_stub.shim import Shim
from shim_stub.vllm import Vllm

REPORT = ProbeResult({}, {}, 8192, 8191, "settings", (1, 2), 0)


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(registry, "PROBE_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(health, "COOL_DOWN_SECONDS", 0.3)


@pytest.fixture
def no_more_probes(monkeypatch):
    monkeypatch.setattr(registry, "PROBE_INTERVAL_SECONDS", 3600)


def healthy(rig):
    return [replica["healthy"] for replica in rig.get("/health").json()["replicas"]]


def test_one_missed_probe_is_no_outage_and_two_are():
    state, troubles = Health(), []
    for good in True, False, True, False, False, True:
        state.probed(REPORT) if good else state.missed("silent")
        troubles.append(state.trouble)
    assert troubles == [None, None, None, None, "silent", None]


def test_missed_probes_amid_answered_calls_are_no_outage():
    state = Health()
    state.probed(REPORT)
    for _ in range(5):
        state.call_answered()
        state.missed("slow")
    assert state.trouble is None


def test_only_timeouts_in_a_row_rest_a_replica_and_only_a_trial_ends_the_rest():
    state = Health()
    for step in "ttattt":
        state.probed(REPORT)
        assert state.trouble is None
        state.call_failed(100) if step == "t" else state.call_answered()
    state.probed(REPORT)
    assert state.trouble and state.trial_at == 110
    state.trial_ended(False, 111)
    assert state.trouble and state.trial_at == 121
    state.trial_ended(True, 122)
    assert state.trouble is None


def test_a_crash_and_its_failed_calls_do_not_delay_the_restarted_replica():
    state = Health()
    state.probed(REPORT)
    for step in "fffdfff":
        state.call_failed(100) if step == "f" else state.unreachable("dead")
    state.probed(REPORT)
    assert state.trouble is None


def test_the_majority_sets_the_reference_and_a_death_does_not_move_it():
    odd = replace(REPORT, sample_ids=(9,))
    states = [Health(odd), Health(REPORT), Health(REPORT)]
    reference = agree(states, None)
    assert [state.unlike for state in states] == [
        "its tokenizer differs from the other replicas'",
        None,
        None,
    ]
    states[1].report = odd
    assert agree(states, reference) is reference
    states[2].report = odd
    assert agree(states, reference) == odd and not any(state.unlike for state in states)


@pytest.mark.parametrize("half", ["vllm", "shim"])
def test_health_follows_the_death_and_return_of_either_half(quick_probes, rig, half):
    getattr(rig, half).stop()
    eventually(lambda: rig.get("/health").status_code == 503)
    down, refused = rig.get("/health"), rig.post(ASK, questions())
    assert down.json()["status"] == "unavailable" and half in down.json()["error"].lower()
    assert "127.0.0.1" not in down.text + refused.text
    assert (refused.status_code, reason(refused), refused.headers["Retry-After"]) == (
        503,
        "no_replica",
        "2",
    )
    assert rig.get("/health/live", key=None).ok
    with Vllm(port=rig.vllm.port) if half == "vllm" else Shim(rig.vllm.url, port=rig.shim.port):
        eventually(lambda: rig.get("/health").ok)
        assert rig.post(ASK, questions()).ok
    assert rig.logged(1, "replica_down")[0]["replica"] == "r0"


def test_a_hung_vllm_is_an_outage_that_does_not_hang_health(quick_probes, rig):
    rig.hold(rig.vllm, "/health")
    eventually(lambda: rig.get("/health").status_code == 503)


def test_queued_requests_are_refused_when_the_last_replica_dies(quick_probes, rigs):
    rig = rigs(max_calls=1)
    rig.hold()
    rig.post_later(ASK, questions(1, "running"))
    eventually(rig.asked)
    waiting = rig.post_later(ASK, questions())
    rig.wait_queued(1)
    rig.vllm.stop()
    assert reason(waiting.result()) == "no_replica"


@pytest.mark.parametrize("half", ["vllm", "shim"])
def test_a_refused_connection_fails_over(no_more_probes, rigs, half):
    rig = rigs(replicas=2)
    getattr(rig, half).stop()
    assert [rig.post(ASK, questions(1, str(index))).status_code for index in range(4)] == [200] * 4
    assert healthy(rig) == [False, True]


def test_a_call_that_timed_out_is_not_resent_and_its_replica_rests_until_a_trial(
    quick_probes, rigs
):
    rig = rigs(replicas=2, upstream_seconds=1)
    release = rig.hold()
    assert [reason(rig.post(ASK, questions())) for _ in range(3)] == ["upstream_timeout"] * 3
    assert bodies(rig.shims[1], ASK) == [] and healthy(rig) == [False, True]
    assert rig.post(ASK, questions()).ok
    eventually(lambda: len(bodies(rig.shim, ASK)) > 3)
    assert healthy(rig) == [False, True]
    release.set()
    eventually(lambda: healthy(rig) == [True, True])


def test_callers_deadlines_never_count_against_a_replica(rig):
    rig.hold()
    for index in range(4):
        assert (
            rig.post(
                ASK, questions(1, str(index)), headers={"X-Request-Timeout": "0.1"}
            ).status_code
            == 504
        )
    assert healthy(rig) == [True]


@pytest.mark.parametrize("change", [{"noul_floor": 0.6}, {"model": "another/model"}])
def test_a_replica_with_other_settings_is_not_used(rigs, change):
    rig = rigs(replicas=3, configs=[default_config() | change, None, None])
    assert healthy(rig) == [False, True, True]
    assert (
        all(rig.post(ASK, questions(1, str(index))).ok for index in range(3))
        and bodies(rig.shim, ASK) == []
    )


def test_a_replica_that_returns_with_another_tokenizer_is_not_used(quick_probes, rigs):
    rig = rigs(replicas=2)
    rig.vllm.stop()
    eventually(lambda: healthy(rig) == [False, True])
    changed = Vllm(port=rig.vllm.port)
    changed.script(
        "/tokenize",
        times=None,
        edit=lambda reply: reply | {"tokens": [t + 1 for t in reply["tokens"]]},
    )
    with changed:
        eventually(
            lambda: "tokenizer differs" in rig.get("/health").json()["replicas"][0]["trouble"]
        )
        assert rig.post(ASK, questions()).ok and bodies(rig.shim, ASK) == []


def test_counts_that_hang_on_a_frozen_vllm_go_to_another_replica(quick_probes, rigs):
    rig = rigs(replicas=2)
    rig.hold(rig.vllm, "/tokenize")
    futures = [rig.post_later(ASK, questions(1, str(index))) for index in range(40)]
    eventually(lambda: len(bodies(rig.vllm, "/tokenize")) == 16)
    rig.vllm.script("/health", times=None, status=500, body={})
    assert {future.result().status_code for future in futures} == {200}


def test_a_failing_tokenizer_takes_its_replica_out_until_it_counts_again(quick_probes, rig):
    rig.vllm.script("/tokenize", times=None, status=500, body={})
    assert rig.post(ASK, questions()).status_code in (502, 503)
    eventually(lambda: healthy(rig) == [False])
    rig.vllm.clear_faults()
    eventually(lambda: healthy(rig) == [True])


def test_a_replica_that_keeps_failing_rests_unless_it_is_the_last(rigs):
    rig = rigs(replicas=2)
    for shim in rig.shims:
        shim.script(ASK, times=None, status=502, body={})
    assert {rig.post(ASK, questions()).status_code for _ in range(8)} == {502} and healthy(rig) == [
        False,
        True,
    ]
    rig.shims[1].clear_faults()
    assert rig.post(ASK, questions()).ok


def test_the_revision_follows_a_shim_that_restarts_on_changed_files(quick_probes, rigs, tmp_path):
    (path := tmp_path / "serve_config.json").write_text(json.dumps(default_config()))
    rig, changed = rigs(serve_config=path), default_config() | {"temperature": 2.0}
    before = rig.get("/health").json()["model"]["revision"]
    path.write_text(json.dumps(changed))
    rig.shim.stop()
    with Shim(rig.vllm.url, port=rig.shim.port, config=changed):
        after = rig.logged(1, "model_changed")[0]["revision"]
        eventually(lambda: rig.get("/health").ok)
        assert (
            rig.post("/decide", {"state": "x", **decision()}).json()["model"]["revision"]
            == after
            != before
        )
