"""How much a replica is given at once, on a fake clock."""

import pytest

from seatgate.admission.call import Call, Frame, Prompts, Size
from seatgate.config import Settings
from seatgate.scheduling import capacity as limits
from seatgate.scheduling.capacity import Capacity


def call(work, prompts=None):
    return Call(b"", b"", {"q": ()}, Size(work, work, 0, work), prompts)


def fill(capacity, work, key="flood", now=0.0, prompts=None):
    """Add calls until no more fits."""
    added = []
    while capacity.fits(each := call(work, prompts), key):
        capacity.add(each, key, now)
        added.append(each)
    return added


def run_engine(capacity, tokens_a_second, start, seconds):
    """A flood on an engine that serves its calls in turn. Gives the seconds of work in flight."""
    work = 2000
    call_seconds = (work + limits.PROMPT_TOKENS) / tokens_a_second
    now = start
    in_flight = []
    while now < start + seconds:
        in_flight += fill(capacity, work, now=now)
        now += call_seconds
        capacity.release(in_flight.pop(0), "flood", now, answered=True)
    for each in in_flight:
        capacity.release(each, "flood", now, answered=False)
    return (len(in_flight) + 1) * call_seconds


@pytest.mark.parametrize("tokens_a_second", [40_000, 60_000, 200_000])
def test_a_replica_holds_about_a_second_of_work_whatever_its_speed(tokens_a_second):
    assert 0.9 < run_engine(Capacity(Settings()), tokens_a_second, 0, 5) < 1.2


def test_a_replica_that_slows_down_is_given_less():
    capacity = Capacity(Settings())
    run_engine(capacity, 200_000, 0, 5)
    assert 0.9 < run_engine(capacity, 40_000, 6, 60) < 1.2


def test_calls_that_fail_fast_show_no_speed():
    capacity = Capacity(Settings())
    for each in fill(capacity, 2000):
        capacity.release(each, "flood", 0.001, answered=False)
    assert capacity.max_tokens == limits.MIN_TOKENS
    assert capacity.fullness == 0


def test_a_new_replica_takes_many_small_calls_and_three_of_any_length():
    assert len(fill(Capacity(Settings()), 100)) > 64
    assert len(fill(Capacity(Settings()), 1_000_000)) == 3


def test_a_state_counts_once_for_the_calls_of_one_request():
    prompts = Prompts(Frame("", ""), b"", range(8000), {})
    assert len(fill(Capacity(Settings()), 9000)) == 4
    assert len(fill(Capacity(Settings()), 9000, prompts=prompts)) == 23


def test_four_calls_of_one_long_request_go_together():
    prompts = Prompts(Frame("", ""), b"", range(30_000), {})
    assert len(fill(Capacity(Settings()), 36_000, prompts=prompts)) == 4


def test_a_quiet_key_passes_a_full_replica_with_a_little_and_only_so_many_keys_do():
    capacity = Capacity(Settings())
    fill(capacity, 30_000)
    assert capacity.fullness > 1
    assert not capacity.fits(call(30_000), "quiet")
    assert len(fill(capacity, 1000, "quiet")) == limits.QUIET_TOKENS // 1000
    passed = [bool(fill(capacity, 5000, f"key{index}")) for index in range(100)]
    assert sum(passed) == limits.QUIET_KEYS - 2


@pytest.mark.parametrize(
    ("settings", "work", "fitting"),
    [
        ({"max_calls": 3}, 10, 3),
        ({"max_calls": 1}, 10, 1),
        ({"max_tokens_in_flight": 1000}, 300, 3),
        ({"max_tokens_in_flight": 1000}, 5000, 1),
        ({"max_tokens_in_flight": 500_000}, 10_000, 50),
    ],
)
def test_limits_that_are_set_bind_for_every_key(settings, work, fitting):
    capacity = Capacity(Settings(**settings))
    assert len(fill(capacity, work)) == fitting
    assert not capacity.fits(call(work), "quiet")
