"""The rules of health, pace and agreement, with a fake clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from seatgate.backend.health import Health, ProbeResult
from seatgate.backend.identity import Identity, choose_reference, difference
from seatgate.backend.pace import Pace

REPORT = ProbeResult({}, {}, 8192, 8191, "settings", (1, 2), 0)


@pytest.fixture
def health():
    serving = Health()
    serving.probe_passed(REPORT)
    return serving


def test_one_failed_probe_is_no_outage_and_two_in_a_row_are(health):
    problems = []
    for passed in False, True, False, False, True:
        if passed:
            health.probe_passed(REPORT)
        else:
            health.probe_failed("silent")
        problems.append(health.problem)
    assert problems == [None, None, None, "silent", None]
    assert health.returns == 2


def test_slow_probes_are_no_outage_while_calls_are_answered(health):
    for now in range(5):
        health.call_answered(now + 0.5)
        health.probe_timed_out("slow", last_probe=now, busy=False)
    assert health.problem is None
    for now in 5, 6:
        health.probe_timed_out("slow", last_probe=now, busy=False)
    assert health.problem == "slow"


def test_slow_probes_are_no_outage_while_a_call_may_still_be_answered(health):
    for now in range(5):
        health.probe_timed_out("slow", now, busy=True)
    assert health.problem is None
    health.doubt(5)
    for now in 5, 6:
        health.probe_timed_out("slow", now, busy=True)
    assert health.problem == "slow"


def test_a_suspect_stays_in_service_until_its_test_call_decides(health):
    health.doubt(10)
    assert (health.suspect, health.problem) == (True, None)
    health.test_passed(10, 11)
    assert (health.suspect, health.problem, health.returns) == (False, None, 1)
    health.doubt(20)
    health.test_failed("wrong bill", 21)
    assert (health.problem, health.test_at) == ("wrong bill", 23)
    health.probe_passed(REPORT)
    health.test_failed("wrong bill", 24)
    assert (health.problem, health.test_at) == ("wrong bill", 26)
    health.test_passed(26, 27)
    assert (health.suspect, health.problem, health.returns) == (False, None, 2)


def test_a_test_call_that_began_before_an_ejection_does_not_end_it(health):
    health.doubt(10)
    health.eject("stuck", 11)
    health.test_passed(10, 12)
    assert health.problem == "stuck"


def test_the_cool_down_doubles_up_to_a_limit_and_is_forgiven(health):
    now = 0
    cool_downs = []
    for pause in 1, 1, 1, 1, 1, 1, 61:
        now += pause
        health.eject("slow", now)
        cool_downs.append(health.test_at - now)
        now = health.test_at
        health.test_passed(now, now)
    assert cool_downs == [2, 4, 8, 16, 30, 30, 2]


@pytest.mark.parametrize(("answers_between", "ejected"), [(3, True), (4, False)])
def test_five_faults_in_twenty_calls_eject(health, answers_between, ejected):
    for _ in range(10):
        health.blame(0)
        for _ in range(answers_between):
            health.call_answered(0)
    assert bool(health.problem) == ejected


def test_a_crash_and_its_failed_calls_do_not_delay_the_restarted_replica(health):
    for _ in range(5):
        health.blame(0)
    health.gone("dead")
    health.doubt(1)
    health.eject("stuck", 1)
    health.probe_passed(REPORT)
    assert (health.problem, health.suspect) == (None, False)


@pytest.mark.parametrize("ending", ["an ejection", "a crash"])
def test_a_replica_returns_with_a_clean_record(health, ending):
    for _ in range(4):
        health.blame(0)
    if ending == "a crash":
        health.gone("dead")
    else:
        health.eject("slow", 0)
    for _ in range(4):
        health.blame(1)  # calls that it had then, answered elsewhere since
    health.probe_passed(REPORT)
    health.test_passed(5, 5)
    health.blame(6)
    assert health.problem is None


def test_an_answer_between_two_slow_probes_breaks_the_row(health):
    health.probe_timed_out("slow", last_probe=0, busy=False)
    health.call_answered(1.5)
    health.probe_timed_out("slow", last_probe=1, busy=False)
    health.probe_timed_out("slow", last_probe=2, busy=False)
    assert health.problem is None


@pytest.mark.parametrize(("slow", "until"), [(True, 70), (False, 10)])
def test_only_a_slow_replica_must_prove_its_speed_and_only_for_a_while(health, slow, until):
    health.eject("why", 10, slow=slow)
    assert health.must_be_quick_until == until


def test_an_outage_cuts_a_cool_down_short(health):
    health.needed(10)
    assert not health.suspect
    health.eject("slow", 10)
    health.needed(10)
    assert health.test_at == 10.5


def pace_of(*samples):
    pace = Pace()
    for tokens, seconds in samples:
        pace.learn(tokens, seconds)
    return pace


@pytest.mark.parametrize(
    ("own", "peer", "tokens", "seconds"),
    [
        ([(100, 0.05)], [], 100, 5),
        ([(30_000, 4)], [(30_000, 1)], 30_000, 12),
        ([], [(30_000, 3)], 30_000, 9),
        ([(15_000, 2)], [], 30_000, 12),
        ([(30_000, 4)], [], 100, 12),
        ([(100, 0.05)], [], 30_000, 8),
        ([], [], 500_000, 12),
    ],
)
def test_patience_follows_the_history_for_that_load(own, peer, tokens, seconds):
    assert pace_of(*own).patience(tokens, [pace_of(*peer)]) == seconds


def test_a_replica_is_late_once_it_is_silent_for_longer_than_a_call_takes():
    assert [pace_of((100, 1)).is_late(100, [], seconds) for seconds in (1.05, 1.2)] == [False, True]
    assert Pace().is_late(100, [pace_of((100, 1))], 1.2)
    assert not Pace().is_late(100, [], 99)


def test_cached_calls_lower_the_estimate_only_slowly():
    assert pace_of((100, 1), *[(100, 0.1)] * 3).usual_seconds(100) > 0.8
    assert pace_of((100, 0.1), *[(100, 1)] * 3).usual_seconds(100) > 0.6


@pytest.mark.parametrize(
    ("calls", "slow"),
    [
        ([(0, 1), (0, 1), (1, 2)], True),
        ([(0, 1), (1, 2)], False),  # too few
        ([(0, 1)] * 10, False),  # one pause
        ([(0, 1), (0, 2), (2, 2.1), (0, 3), (0, 4)], True),  # mostly
        ([(0, 1), (1, 1.1), (1, 2), (2, 2.1), (2, 3)], False),  # only every other one
        ([(0, 0.45), (1, 1.45), (2, 2.45)], False),  # not by enough
    ],
)
def test_a_replica_is_slow_once_several_calls_fall_far_behind_a_peers(calls, slow):
    pace = Pace()
    peers = [pace_of((100, 0.1))]
    assert any(pace.falls_behind(peers, 100, *call) for call in calls) == slow


def test_nothing_is_slow_without_a_peer_that_has_seen_such_a_load():
    pace = Pace()
    peers = [pace_of((100, 0.1))]
    assert not any(pace.falls_behind(peers, 30_000, now, now + 9) for now in range(0, 90, 9))


def identity(shim="old", weights="w", answers=(0.5, 0.5), **report):
    return Identity(SimpleNamespace(fingerprint=shim), weights, replace(REPORT, **report), answers)


CHANGES = [{"shim": "new"}, {"weights": "x"}, {"prompt_settings": "hot"}, {"sample_ids": (9,)}]


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_answers_changes_the_fingerprint(change):
    assert identity(**change).fingerprint != identity().fingerprint
    assert difference(identity(**change), identity())


def test_answers_may_differ_by_rounding_only():
    assert difference(identity(answers=(0.53, 0.47)), identity()) is None
    assert "differently" in difference(identity(answers=(0.6, 0.4)), identity())


def test_the_majority_is_the_reference_and_the_first_breaks_a_tie():
    members = [identity(sample_ids=(9,)), identity(), identity()]
    assert choose_reference(members, members, None) is members[1]
    assert choose_reference(members[:2], members, None) is members[0]


@pytest.mark.parametrize("change", CHANGES)
def test_an_upgraded_replica_takes_over_once_the_last_old_one_has_stopped(change):
    new, old = identity(**change), identity()
    assert choose_reference([new, new, old], [new, old], old) is old
    assert choose_reference([new, old], [new], old) is new


def test_other_answers_under_the_same_fingerprint_wait_until_the_original_is_gone():
    odd, old = identity(answers=(0.9, 0.1)), identity()
    assert choose_reference([odd, old], [odd], old) is old
    assert choose_reference([odd], [odd], old) is odd
