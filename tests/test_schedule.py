"""The rules of the queue, of retries and of lingering calls, with a fake clock."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from seatgate.admission.call import Call, Size
from seatgate.backend.fleet import OUTAGE_SECONDS, FleetState, ModelGone
from seatgate.backend.replica import Replica
from seatgate.config import ReplicaConfig, Settings
from seatgate.errors import Refusal
from seatgate.scheduling import shared_calls
from seatgate.scheduling.costly_keys import CostlyKeys
from seatgate.scheduling.jobs import Job, Siblings
from seatgate.scheduling.outliers import time_answer, time_silence
from seatgate.scheduling.retries import RetryBudget, candidates, reason_to_give_up
from seatgate.scheduling.schedule import Schedule
from seatgate.scheduling.shared_calls import GRACE_SECONDS, KEEP_SECONDS, SharedCalls

STATES = itertools.count()


def job(key="a", tokens=100, weight=1.0, state=None, siblings=None, model="old"):
    state_json = state or b'"%d"' % next(STATES)
    call = Call(state_json, b"{}", {"q": ()}, Size(tokens, tokens, 0, tokens), None)
    return Job(call, model, key, weight, None, siblings or Siblings(), submissions={"a caller"})


def fleet_of(names):
    replicas = tuple(Replica(ReplicaConfig(name), "model") for name in names)
    for replica in replicas:
        replica.health.down = None
    return FleetState(
        replicas, dict.fromkeys(replicas, "old"), frozenset(), dict.fromkeys(replicas)
    )


class Box:
    """A schedule with its replicas. Each step returns the jobs that started, and where."""

    def __init__(self, names="A", max_calls=1, max_tokens=10**6):
        self.fleet = fleet_of(names)
        self.schedule = Schedule(Settings(max_calls=max_calls, max_tokens_in_flight=max_tokens))
        self.running = []
        self.now = 0.0

    def add(self, *jobs):
        for each in jobs:
            self.schedule.add(each)
        return self.grant()

    def finish(self, index=0):
        self.schedule.release(self.running.pop(index), self.now, answered=True)
        return self.grant()

    def grant(self):
        granted = list(self.schedule.grants(self.fleet, self.now))
        self.running += granted
        return [(attempt.job, attempt.replica.name) for attempt in granted]


def places(grants):
    return "".join(name for _, name in grants)


def test_a_quiet_key_waits_for_at_most_one_call_under_a_flood():
    rng = random.Random(1)
    box = Box(max_calls=4)

    def flood():
        return job(rng.choice(["flood", "deluge"]), rng.randint(500, 5000))

    box.add(*[flood() for _ in range(60)])
    for _ in range(100):
        quiet = job("quiet")
        assert box.add(quiet) == []
        assert box.finish() == [(quiet, "A")]
        for _ in range(4):
            box.add(flood())
            assert len(box.finish()) == 1  # and no slot stays idle


def test_keys_share_by_tokens_and_weight():
    box = Box()
    served = Counter()
    for _ in range(900):
        box.add(job("small"), job("large", 1000), job("heavy", weight=3))
    for _ in range(820):
        ((started, _),) = box.finish()
        served[started.key] += started.tokens
    assert abs(served["small"] - served["large"]) <= 1000
    assert abs(served["heavy"] - 3 * served["small"]) <= 600


def test_idling_earns_nothing():
    box = Box()
    box.add(job("idler"), *[job("steady") for _ in range(100)])
    for _ in range(50):
        box.finish()
    box.add(*[job("idler") for _ in range(20)])
    assert [box.finish()[0][0].key for _ in range(11)].count("idler") == 6


def test_nobody_overtakes_a_call_that_does_not_fit_yet():
    box = Box(max_calls=8, max_tokens=1000)
    large = job("large", 5000)
    box.add(job("small"), job("small"), job("small", 900), job("small", 900))
    assert box.add(large) == []
    assert box.finish() == []
    assert box.finish() == [(large, "A")]  # above the whole budget, it runs alone


def test_the_calls_of_one_request_fill_one_replica_before_they_take_another():
    siblings = Siblings()
    grants = Box("AB", max_calls=3).add(*[job(siblings=siblings) for _ in range(4)])
    assert places(grants) == "AAAB"


def test_a_call_that_waits_for_one_replica_blocks_none_of_its_keys_other_calls():
    box = Box("AB")
    box.add(job())
    retry = job()
    retry.failed_on[box.fleet.replicas[1]] = 0
    other = job()
    assert box.add(retry, other) == [(other, "B")]
    assert box.finish() == [(retry, "A")]


def test_the_replica_that_read_a_state_gets_it_again_unless_much_busier():
    box = Box("AB", max_calls=8)
    box.add(job(), job(state=b"7"))
    box.finish()
    assert places(box.add(*[job(state=b"7") for _ in range(3)])) == "BBA"


def test_a_suspect_gets_calls_only_when_it_is_the_last_even_if_it_read_the_state():
    box = Box("AB", max_calls=2)
    box.add(job(state=b"7"))
    first, _ = box.fleet.replicas
    box.fleet = replace(box.fleet, suspects=frozenset([first]))
    assert places(box.add(*[job(state=b"7") for _ in range(3)])) == "BB"
    box.fleet = replace(box.fleet, models={first: "old"})
    assert places(box.grant()) == "A"


def test_a_late_replica_gets_no_more_calls_until_it_answers():
    box = Box("AB", max_calls=2)
    box.add(job())
    first, _ = box.fleet.replicas
    first.pace.learn(100, 0.5)
    assert not time_silence(first, box.schedule.load(first), box.fleet, 1.0)
    assert places(box.add(job(), job(), job())) == "BB"
    assert places(box.finish()) == "A"


def test_only_silence_with_calls_in_flight_makes_a_replica_stuck():
    box = Box(max_calls=2)
    (replica,) = box.fleet.replicas
    load = box.schedule.load(replica)

    def stuck(seconds):
        return time_silence(replica, load, box.fleet, seconds)

    assert not stuck(100)
    box.add(job(), job())
    assert not stuck(4)
    box.finish()
    assert [stuck(4), stuck(4), stuck(4)] == [False, True, False]
    replica.health.gone("dead")
    assert not stuck(100)
    replica.health.probe_passed(None)
    assert not stuck(4)


def test_a_key_owes_nothing_for_what_it_was_served_while_nobody_waited():
    box = Box()
    box.add(job("early", 50_000))
    box.finish()
    ((started, _),) = box.add(job("other"), job("other"), job("early"))
    assert started.key == "early"


def test_only_the_latest_states_are_remembered(monkeypatch):
    monkeypatch.setattr("seatgate.scheduling.schedule.REMEMBERED_STATES", 3)
    box = Box("AB", max_calls=100)

    def goes_to(state):
        where = places(box.add(job(state=state)))
        box.finish(-1)
        return where

    box.add(job())  # so that the next two go to B
    assert [goes_to(b"1"), goes_to(b"2")] == ["B", "B"]
    box.finish()
    assert [goes_to(state) for state in (b"1", b"3", b"4", b"1", b"2")] == [*"BAABA"]


def test_a_removed_replicas_load_is_kept_only_while_it_has_calls():
    box = Box("AB")
    box.add(job(), job())
    first, second = box.fleet.replicas
    box.finish()
    assert (first.busy, second.busy) == (False, True)
    box.schedule.keep_only(())
    assert list(box.schedule.loads) == [second]


def test_a_call_goes_only_to_replicas_of_its_model():
    box = Box("AB", max_calls=8)
    box.fleet.models[box.fleet.replicas[1]] = "new"
    assert places(box.add(job(), job(), job(model="new"), job())) == "AABA"


def test_a_quiet_key_gets_a_better_priority_than_a_flood_and_nobody_starves():
    box = Box(max_calls=100)
    box.add(*[job("flood", 25_000) for _ in range(4)])
    flood = [attempt.priority for attempt in box.running]
    assert flood == sorted(set(flood))
    overtaking = 0
    for _ in range(200):
        box.add(job("quiet", 1000))
        overtaking += box.running[-1].priority < flood[-1]
        box.finish(-1)
    assert overtaking == 99  # as much work as the flood has in flight, and no more


def test_a_heavier_key_gets_a_better_priority():
    box = Box(max_calls=3)
    box.add(job("plain"), job("heavy", weight=4), job("light", weight=0.001))
    assert {each.job.key: each.priority for each in box.running} == {
        "plain": 100,
        "heavy": 25,
        "light": 400,
    }


def test_busy_time_counts_overlapping_calls_once():
    box = Box(max_calls=2)
    for box.now, step in (1, "add"), (2, "add"), (3, "finish"), (5, "finish"), (9, "add"):
        if step == "add":
            box.add(job())
        else:
            box.finish()
    gauges = box.schedule.load(box.fleet.replicas[0]).gauges(10)
    assert (gauges["busy_seconds"], gauges["peak_calls"], gauges["tokens"]) == (5, 2, 100)
    assert (box.schedule.busy.seconds(10), box.schedule.queued_tokens) == (5, 0)


def failed(fleet, why="upstream_error"):
    each = job()
    each.failure = Refusal(why, "it broke")
    each.failed_on[fleet.replicas[0]] = 0
    return each


def test_a_failed_call_returns_to_its_replica_only_after_that_has_been_out():
    fleet = fleet_of("A")
    retry = failed(fleet)
    assert candidates(retry, fleet) == []
    fleet.replicas[0].health.returns += 1
    assert candidates(retry, fleet) == [*fleet.replicas]


def test_a_call_that_failed_on_the_last_replica_waits_for_the_test_calls_verdict():
    cleared = fleet_of("A")
    suspect = replace(cleared, suspects=frozenset(cleared.replicas))
    out = replace(cleared, models={}, outage_began=100)
    retry = failed(cleared)
    assert reason_to_give_up(retry, suspect, 100) is None
    assert reason_to_give_up(retry, cleared, 100) is retry.failure
    assert reason_to_give_up(retry, out, 100 + OUTAGE_SECONDS - 0.1) is None
    assert reason_to_give_up(retry, out, 100 + OUTAGE_SECONDS).reason == "no_replica"


def test_a_withheld_answer_waits_for_nothing():
    fleet = fleet_of("A")
    retry = failed(fleet, "answer_withheld")
    suspect = replace(fleet, suspects=frozenset(fleet.replicas))
    assert reason_to_give_up(retry, suspect, 0) is retry.failure


def test_a_call_whose_model_cannot_answer_starts_over_on_another():
    fleet = fleet_of("AB")
    fleet.models[fleet.replicas[1]] = "new"
    refusal = reason_to_give_up(failed(fleet), fleet, 0)
    assert (type(refusal), refusal.reason) == (ModelGone, "upstream_error")
    assert type(reason_to_give_up(job(model="gone"), fleet, 0)) is ModelGone


def test_a_key_whose_retries_fail_loses_them_until_its_calls_succeed():
    budget = RetryBudget()
    for _ in range(10):
        assert budget.allows("poison")
        budget.retry_failed("poison")
    assert (budget.allows("poison"), budget.allows("other")) == (False, True)
    for _ in range(10):
        assert not budget.allows("poison")
        budget.answered("poison")
    assert budget.allows("poison")
    budget.retry_failed("poison")
    assert not budget.allows("poison")


def lingering(shared, now=0, **options):
    each = job(**options)
    each.submissions.clear()
    shared.add(each)
    shared.linger(each, now)
    return each


def test_a_call_lingers_for_the_grace_and_its_result_for_longer():
    shared = SharedCalls()
    left, returned, finished = (lingering(shared) for _ in range(3))
    shared.joined(returned)
    finished.result = Refusal("answer_withheld", "wrong bill")
    shared.finished(finished, 1)
    shared.joined(finished)
    rejoined = lingering(shared)
    rejoined.result = {}
    shared.finished(rejoined, 1)
    shared.joined(rejoined)
    assert shared.take_expired(GRACE_SECONDS - 0.1) == []
    assert shared.take_expired(GRACE_SECONDS) == [left]
    assert shared.take_expired(1 + KEEP_SECONDS) == [finished]


@pytest.mark.parametrize(
    ("key", "model", "found"), [("a", "old", True), ("b", "old", False), ("a", "new", False)]
)
def test_a_call_is_shared_within_one_key_and_one_model(key, model, found):
    shared = SharedCalls()
    first = lingering(shared, state=b"7")
    assert (shared.find(key, model, job(state=b"7").call) is first) == found


def test_lingering_calls_are_bounded_in_memory():
    shared = SharedCalls()
    size = shared_calls.MAX_LINGERING_BYTES // 3
    jobs = [lingering(shared, state=bytes([index]) * size) for index in range(4)]
    assert shared.take_excess() == jobs[:2]


def test_a_key_with_costly_bodies_pauses_only_while_another_is_active():
    keys = CostlyKeys()
    keys.seen("nested", 0)
    assert keys.used("nested", 0.1, now=0.1) == 0
    assert not keys.must_wait("nested", permits=5, now=0.1)
    keys.seen("quiet", 0.2)
    assert keys.used("quiet", 0.0003, now=0.2) == 0
    assert keys.used("nested", 0.1, now=0.25) == pytest.approx(0.2)
    assert not keys.must_wait("quiet", permits=5, now=0.3)
    assert keys.must_wait("nested", permits=0, now=0.44)
    assert not keys.must_wait("nested", permits=0, now=0.46)
    assert keys.must_wait("nested", permits=1, now=0.46)
    keys.used("nested", 0.0003, now=0.5)
    assert not keys.must_wait("nested", permits=1, now=0.5)


def test_a_retried_call_goes_first_in_its_line_and_keeps_its_first_start():
    box = Box()
    first, second, third = job(), job(), job()
    box.add(first, second, third)
    assert (first.attempt, first.replica) == (box.running[0], box.fleet.replicas[0])
    box.now = 5
    box.schedule.release(box.running.pop(), box.now, answered=False)
    assert first.attempt is None
    box.schedule.add(first, first=True)
    assert box.grant() == [(first, "A")]
    assert first.started == 0
    box.schedule.remove(second)
    assert (list(box.schedule.queue), box.schedule.queued_tokens) == ([third], 100)


def test_a_call_without_callers_keeps_its_place_but_is_not_sent():
    box = Box()
    left, second, third = job(), job(), job()
    left.submissions.clear()
    assert box.add(left, second, third) == [(second, "A")]
    left.submissions.add("a retry")
    assert box.finish() == [(left, "A")]


def test_a_call_that_a_replica_could_still_answer_is_not_given_up():
    fleet = fleet_of("AB")
    assert reason_to_give_up(failed(fleet, "answer_withheld"), fleet, 0) is None


def test_a_removed_call_cannot_be_found_or_linger_and_spares_its_successor():
    shared = SharedCalls()
    old = lingering(shared, state=b"7")
    shared.remove(old)
    shared.linger(old, 0)
    assert (shared.find("a", "old", old.call), shared.lingers(old)) == (None, False)
    new = lingering(shared, state=b"7")
    shared.remove(old)
    assert shared.find("a", "old", old.call) is new


def test_a_flood_of_refusals_is_held_back_only_while_another_key_is_active():
    keys = CostlyKeys()
    keys.seen("flood", 0)
    assert {keys.refused("flood", 0) for _ in range(100)} == {0}
    keys.seen("quiet", 0)
    delays = [keys.refused("flood", 0) for _ in range(100)]
    assert delays[:25] == pytest.approx([0] * 25)
    assert (delays[49], delays[99]) == pytest.approx((0.5, 1))
    assert keys.refused("quiet", 0) == 0
    keys.seen("quiet", 2)
    assert keys.refused("flood", 2) == 0


def test_many_tiny_prompts_weigh_more_than_one_of_as_many_tokens():
    box = Box()
    for _ in range(50):
        many = job("many", 1500)
        many.call = replace(many.call, options=dict.fromkeys("abcdefghijklmnop", ()))
        box.add(many, job("one", 1500))
    assert 9 <= [box.finish()[0][0].key for _ in range(30)].count("many") <= 11


def test_a_long_state_that_was_cached_teaches_nothing_about_a_replicas_pace():
    box = Box()
    (replica,) = box.fleet.replicas
    for seconds in 2.0, 0.1, 0.1:
        box.add(job(tokens=20_000, state=b"7"))
        time_answer(box.running[0], box.schedule.load(replica), box.fleet, seconds)
        box.finish()
    assert replica.pace.usual_seconds(20_000) == 2.0


def test_a_long_queue_is_not_searched_for_a_replica_that_is_avoided(monkeypatch):
    box = Box("AB")
    box.fleet = replace(box.fleet, suspects=frozenset(box.fleet.replicas[:1]))
    box.add(*[job() for _ in range(1000)])
    looked_at = []

    def counted(each, fleet):
        looked_at.append(each)
        return candidates(each, fleet)

    monkeypatch.setattr("seatgate.scheduling.schedule.candidates", counted)
    assert places(box.finish()) == "B"
    assert len(looked_at) == 2


def test_long_calls_give_way_to_a_crowd_of_short_ones_until_it_has_had_as_much():
    box = Box(max_calls=100)
    box.add(*[job("crowd") for _ in range(16)])
    first, second, third = (job("long", 10_000) for _ in range(3))
    assert box.add(first, second, third) == [(first, "A")]
    box.running.pop()  # it stays in flight
    for _ in range(49):
        assert box.finish() == []
        assert len(box.add(job("crowd"))) == 1
    assert box.finish() == [(second, "A")]
    box.now = 1.0  # by then the crowd has not been back to its size for a while
    assert box.grant() == [(third, "A")]


def test_long_calls_do_not_wait_for_a_few_short_ones():
    box = Box(max_calls=100)
    box.add(*[job("few") for _ in range(15)])
    assert len(box.add(job("long", 10_000), job("long", 10_000))) == 2
