"""What callers notice when one of two replicas falls sick under load. Fails on a missed goal."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.bench import Bench, Service, heading, show
from benchmarks.cluster import FAULTS, Cluster, refusal_reason
from benchmarks.workload import encode, prose, questions_body
from seatgate.web.client import TransportError

CALLERS = 24
TIME_SCALE = 2  # half an H100's speed, so that the replicas are the limit even on two cores
WARM_UP_SECONDS = 10
SHAPES = ((1, 40), (3, 450), (3, 450), (8, 1300))  # questions, and words in the state
POPULAR_SHARE = 0.2  # of requests that others send too; these join calls and have a usual replica

LONGEST_WAIT_SECONDS = 20
LEAST_THROUGHPUT = 0.9
LATEST_NAMING_SECONDS = 15


class Outcome(NamedTuple):
    started: float
    ended: float
    failure: str | None


def run(bench: Bench) -> None:
    seconds = bench.args.fault_seconds
    unknown = set(bench.args.only) - set(FAULTS)
    if unknown:
        raise SystemExit(f"no such fault: {', '.join(unknown)}; choose from {', '.join(FAULTS)}")
    alone = _rate_alone(bench, seconds)
    print(
        f"One replica alone answers {alone:.1f} requests a second. Each fault lasts {seconds} s.\n"
    )
    heading(
        "fault",
        "requests",
        "failed",
        "longest wait, s",
        "throughput, % of one alone",
        "named after, s",
        "back after, s",
        "goals missed",
    )
    results = [_measure(bench, fault, seconds, alone) for fault in bench.args.only or FAULTS]
    if not all(results):
        raise SystemExit("A goal was missed.")


def _rate_alone(bench: Bench, seconds: float) -> float:
    with Cluster(bench, "a", TIME_SCALE) as cluster, _load(cluster.gateway) as outcomes:
        time.sleep(WARM_UP_SECONDS)
        started = time.monotonic()
        time.sleep(seconds)
    return _rate(outcomes, started, seconds)


def _measure(bench: Bench, fault: str, seconds: float, alone: float) -> bool:
    """Prints the fault's row, and says whether it met every goal."""
    with Cluster(bench, "ab", TIME_SCALE) as cluster, _load(cluster.gateway) as outcomes:
        time.sleep(WARM_UP_SECONDS)
        struck = time.monotonic()
        cluster.strike("b", fault)
        named_after = None
        sound_one_stayed = True
        while time.monotonic() < struck + seconds:
            in_service = cluster.in_service()
            if named_after is None and "b" not in in_service:
                named_after = time.monotonic() - struck
            if "a" not in in_service:
                sound_one_stayed = False
            time.sleep(0.1)
        cluster.heal("b", fault)
        back_after = cluster.wait_for_service("ab")
        time.sleep(2)  # its first calls after the return count too

    failures = Counter(outcome.failure for outcome in outcomes if outcome.failure)
    longest = max(outcome.ended - outcome.started for outcome in outcomes)
    throughput = _rate(outcomes, struck, seconds) / alone
    goals = {
        f"failures: {dict(failures)}": not failures,
        "wait": longest <= LONGEST_WAIT_SECONDS,
        "throughput": throughput >= LEAST_THROUGHPUT,
        "naming": named_after is not None and named_after <= LATEST_NAMING_SECONDS,
        "the sound one left": sound_one_stayed,
    }
    missed = [goal for goal, met in goals.items() if not met]
    figures = failures.total(), longest, round(100 * throughput), named_after, back_after
    show(fault, len(outcomes), *figures, "; ".join(missed) or None)
    return not missed


def _rate(outcomes: list[Outcome], start: float, seconds: float) -> float:
    answered = [each for each in outcomes if not each.failure]
    return len([each for each in answered if start <= each.ended < start + seconds]) / seconds


@contextmanager
def _load(gateway: Service) -> Iterator[list[Outcome]]:
    """Each caller sends its next request as soon as it has a reply. None retries."""
    outcomes: list[Outcome] = []
    done = threading.Event()
    popular = [_body(*shape) for shape in SHAPES]

    def keep_asking(seed: int) -> None:
        chance = random.Random(seed)
        while not done.is_set():
            if chance.random() < POPULAR_SHARE:
                body = chance.choice(popular)
            else:
                body = _body(*chance.choice(SHAPES))
            started = time.monotonic()
            failure = _ask(gateway, body)
            outcomes.append(Outcome(started, time.monotonic(), failure))
            if failure:
                time.sleep(0.05)

    with ThreadPoolExecutor(CALLERS) as threads:
        callers = threads.map(keep_asking, range(CALLERS))
        try:
            yield outcomes
        finally:
            done.set()
        list(callers)  # raises what a caller raised


def _body(questions: int, words: int) -> bytes:
    return encode(questions_body(questions, prose(words)))


def _ask(gateway: Service, body: bytes) -> str | None:
    """Why it failed, if it did."""
    try:
        response = gateway.call("/v1/systemone", body)
    except TransportError as error:
        return str(error)
    return None if response.status == 200 else refusal_reason(response.json())
