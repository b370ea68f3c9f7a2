"""Judging replicas by their calls: which are failing, slow or stuck.

The functions read the load, under the dispatcher's lock. `Outliers` then changes a replica's
health, outside that lock. It never ejects the last replica in service; only a test call can.
"""

import time

from seatgate.backend.fleet import FleetState
from seatgate.backend.registry import Registry
from seatgate.backend.replica import Replica
from seatgate.scheduling.jobs import Attempt, Job
from seatgate.scheduling.load import Load

DOUBT_INTERVAL_SECONDS = 1.0
LOST_FACTOR = 3  # one call that takes this many times the patience, while others end, is lost


def time_answer(attempt: Attempt, load: Load, fleet: FleetState, now: float) -> bool:
    """Learn the replica's pace from an answered call, and say whether the replica is slow."""
    pace = attempt.replica.pace
    peers = [peer.pace for peer in fleet.peers(attempt.replica)]
    tokens = max(attempt.load, load.tokens)  # calls that came just after it delayed it too
    if not attempt.cached:  # or a new state would look slow beside it
        pace.learn(tokens, now - attempt.started)
    return pace.falls_behind(peers, tokens, attempt.started, now)


def time_silence(replica: Replica, load: Load, fleet: FleetState, seconds: float) -> bool:
    """Count `seconds` more without an answer, and say whether the replica is stuck."""
    if replica.health.problem:
        load.silent_seconds = 0.0
    if replica.health.problem or not load.attempts:
        load.late = False
        return False
    load.silent_seconds += seconds
    peers = [peer.pace for peer in fleet.peers(replica)]
    load.late = replica.pace.is_late(load.tokens, peers, load.silent_seconds)
    if load.silent_seconds <= _patience(replica, load, fleet):
        return False
    load.silent_seconds = 0.0
    return True


def lost_attempts(replica: Replica, load: Load, fleet: FleetState, now: float) -> list[Attempt]:
    """The calls that should move to another replica."""
    if not fleet.peers(replica):
        return []
    if replica.health.down or replica.health.ejected:
        return list(load.attempts)
    sent_before = now - LOST_FACTOR * _patience(replica, load, fleet)
    # A call that was slow on one replica may just be long, so it moves only once for that.
    return [each for each in load.attempts if each.started < sent_before and not each.job.failure]


def _patience(replica: Replica, load: Load, fleet: FleetState) -> float:
    return replica.pace.patience(load.tokens, [peer.pace for peer in fleet.peers(replica)])


class Outliers:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def failed(self, replica: Replica, *, key_trusted: bool) -> None:
        """A key whose calls fail everywhere must not keep every replica under suspicion."""
        now = time.monotonic()
        if key_trusted or now - replica.health.last_cleared > DOUBT_INTERVAL_SECONDS:
            with self._registry.changing(replica) as health:
                health.doubt(now)

    def answered_elsewhere(self, job: Job) -> None:
        for replica, returns in job.failed_on.items():
            with self._registry.changing(replica) as health:
                if health.returns == returns and self._registry.state.peers(replica):
                    health.blame(time.monotonic())

    def slow(self, replica: Replica) -> None:
        self._eject_or_doubt(replica, "it is much slower than the other replicas", slow=True)

    def stuck(self, replica: Replica) -> None:
        self._eject_or_doubt(replica, "it has stopped answering calls")

    def _eject_or_doubt(self, replica: Replica, why: str, *, slow: bool = False) -> None:
        with self._registry.changing(replica) as health:
            if self._registry.state.peers(replica):
                health.eject(why, time.monotonic(), slow=slow)
            else:
                health.doubt(time.monotonic())
