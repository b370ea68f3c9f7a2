"""The queue's rules, with a fake clock."""

import random
from collections import Counter
from dataclasses import dataclass, field

from seatgate.scheduling.schedule import Pin, Schedule


@dataclass(eq=False)
class Job:
    key: str
    tokens: int = 100
    weight: float = 1.0
    state_hash: int = field(default_factory=lambda: random.getrandbits(60))
    pin: Pin = field(default_factory=Pin)


class Seat:
    def __init__(self, replicas="A", max_calls=1, max_tokens=10**6):
        self.serving = list(replicas)
        self.schedule = Schedule(self.serving, max_calls, max_tokens)
        self.running, self.now = [], 0.0

    def add(self, *jobs):
        for job in jobs:
            self.schedule.add(job)
        return self.grant()

    def finish(self, index=0):
        self.schedule.release(*self.running.pop(index), self.now)
        return self.grant()

    def grant(self):
        granted = list(self.schedule.grants(self.serving, self.now))
        self.running += granted
        return granted


def test_a_quiet_key_waits_for_at_most_one_call_under_a_flood():
    rng, seat = random.Random(1), Seat(max_calls=4)
    seat.add(*[Job(rng.choice(["flood", "deluge"]), rng.randint(500, 5000)) for _ in range(60)])
    for _ in range(100):
        quiet = Job("quiet")
        assert seat.add(quiet) == []
        assert seat.finish() == [(quiet, "A")]
        for _ in range(4):
            seat.add(Job(rng.choice(["flood", "deluge"]), rng.randint(500, 5000)))
            assert len(seat.finish()) == 1  # and no slot stays idle


def test_keys_share_by_tokens_and_weight():
    seat, served = Seat(), Counter()
    seat.add(
        *[
            job
            for _ in range(900)
            for job in (Job("small"), Job("large", 1000), Job("heavy", weight=3))
        ]
    )
    for _ in range(820):
        ((job, _),) = seat.finish()
        served[job.key] += job.tokens
    assert abs(served["small"] - served["large"]) <= 1000
    assert abs(served["heavy"] - 3 * served["small"]) <= 600


def test_idling_earns_nothing():
    seat = Seat()
    seat.add(Job("idler"), *[Job("steady") for _ in range(100)])
    for _ in range(50):
        seat.finish()
    seat.add(*[Job("idler") for _ in range(20)])
    assert [seat.finish()[0][0].key for _ in range(11)].count("idler") == 6


def test_nobody_overtakes_a_call_that_does_not_fit_yet():
    seat, large = Seat(max_calls=8, max_tokens=1000), Job("large", 5000)
    seat.add(Job("small"), Job("small"), *[Job("small", 900)] * 2)
    assert seat.add(large) == [] and seat.finish() == []
    assert seat.finish() == [(large, "A")]  # above the whole budget, it runs alone


def test_the_calls_of_one_request_share_a_replica_and_block_no_other():
    seat, pin, other = Seat("AB", max_calls=2), Pin(), Job("other")
    assert [replica for _, replica in seat.add(*[Job("a", pin=pin) for _ in range(3)])] == [
        "A",
        "A",
    ]
    assert seat.add(other) == [(other, "B")]
    seat.serving.remove("A")
    assert [replica for _, replica in seat.grant()] == ["B"]


def test_the_replica_that_read_a_state_gets_it_again_unless_much_busier():
    seat = Seat("AB", max_calls=8)
    seat.add(Job("a"), Job("a", state_hash=7))
    seat.finish()
    assert [seat.add(Job("a", state_hash=7))[0][1] for _ in range(3)] == ["B", "B", "A"]


def test_busy_time_counts_overlapping_calls_once():
    seat = Seat(max_calls=2)
    for seat.now, step in (1, "add"), (2, "add"), (3, "finish"), (5, "finish"), (9, "add"):
        seat.add(Job("a")) if step == "add" else seat.finish()
    load = seat.schedule.loads["A"]
    assert (load.busy_seconds(10), load.peak_calls, seat.schedule.queued_tokens) == (5, 2, 0)
