"""Where prompts part, and when priming there pays."""

import random
from collections import Counter

import pytest

from seatgate.relay.forks import BUSY_CALLS, MAX_ROUNDS, find_rounds, worth_priming
from shim_stub.scheduler import Prompt, Scheduler

BLOCK = 528


def text(number, length):
    """Ids that share nothing with those of another number."""
    return [number] * length


def positions(head, tails, block=BLOCK):
    return [[fork.tokens for fork in forks] for forks in find_rounds(head, tails, block)]


def short_questions(count):
    return [text(number, 40) for number in range(count)]


def primed(head, tails, other_calls):
    work = head + sum(map(len, tails))
    return len(worth_priming(find_rounds(head, tails, BLOCK), work, other_calls))


def test_prompts_part_after_the_state_a_rubric_and_a_question_asked_twice():
    assert positions(700, short_questions(3)) == [[528]]
    rubric = text(99, 1000)
    assert positions(700, [rubric + tail for tail in short_questions(3)]) == [[1584]]
    pairs = [rubric + text(number, 600) + options for number in (1, 2) for options in ([7], [8])]
    assert positions(700, [*pairs, text(3, 40)]) == [[528], [1584], [2112, 2112]]


def test_there_is_no_fork_without_a_whole_shared_block():
    assert positions(527, short_questions(3)) == []
    assert positions(0, [text(1, 5000)]) == []
    assert positions(100, [text(1, 900), text(2, 900)]) == []


def test_a_prompts_last_token_is_never_shared():
    assert positions(1000, [text(1, 56), text(1, 56)]) == [[528]]
    assert positions(1000, [text(1, 57), text(1, 57)]) == [[1056]]


def random_call(rng, block):
    tails = [[]]
    for _ in range(rng.randrange(1, 8)):
        start = rng.choice(tails)[: rng.randrange(4 * block)]
        tails.append(start + rng.choices(range(3), k=rng.randrange(1, 3 * block)))
    return rng.choices(range(3), k=rng.randrange(3 * block)), tails[1:]


def test_the_forks_are_those_of_every_pair_of_prompts():
    rng = random.Random(1)
    block = 4
    depths = Counter()
    for _ in range(1000):
        head, tails = random_call(rng, block)
        prompts = [tuple(head + tail) for tail in tails]
        expected = set()
        for index, first in enumerate(prompts):
            for second in prompts[:index]:
                ends = range(block, min(len(first), len(second)), block)
                shared = [first[:end] for end in ends if first[:end] == second[:end]]
                expected.update(shared[-1:])
        rounds = find_rounds(len(head), tails, block)
        found = [tuple(head + fork.tail)[: fork.tokens] for forks in rounds for fork in forks]
        assert len(found) == len(set(found))
        assert set(found) == expected or (len(rounds) == MAX_ROUNDS and set(found) < expected)
        depths[len(rounds)] += 1
    assert all(depths[depth] > 10 for depth in range(MAX_ROUNDS + 1))


def test_after_its_primers_a_calls_prompts_all_start_in_one_step():
    rng = random.Random(2)
    block = 4
    for _ in range(300):
        head, tails = random_call(rng, block)
        rounds = find_rounds(len(head), tails, block)
        if len(rounds) == MAX_ROUNDS:
            continue  # there may be more
        engine = Scheduler(block_size=block, hybrid=True, capacity=100)
        for forks in rounds:
            for fork in forks:
                engine.add(Prompt((head + fork.tail)[: fork.tokens + 1]))
            while engine.step().tokens:
                pass
        for tail in tails:
            engine.add(Prompt(head + tail))
        assert len(engine.step().started) == len(tails)


@pytest.mark.parametrize(
    ("head", "tails", "idle", "busy"),
    [
        pytest.param(700, short_questions(3), 0, 1, id="a stall"),
        pytest.param(25_000, short_questions(16), 0, 0, id="a stall between full steps"),
        pytest.param(700, [text(1, 600), text(2, 600)], 1, 1, id="a second reading"),
        pytest.param(
            700, [[*text(n // 2, 600), n] for n in range(16)], 2, 2, id="a stall for each pair"
        ),
    ],
)
def test_what_pays_on_an_idle_and_on_a_busy_engine(head, tails, idle, busy):
    assert primed(head, tails, other_calls=0) == idle
    assert primed(head, tails, other_calls=BUSY_CALLS) == busy
