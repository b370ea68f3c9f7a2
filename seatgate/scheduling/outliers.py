"""Judging replicas by their calls: which are failing, slow or stuck.

The rules are in backend/health.py and backend/pace.py. This applies them, outside the
dispatcher's lock. The last replica in service is never ejected here; only a test call can do that.
"""

import time
from collections.abc import Iterable

from seatgate.backend.fleet import FleetState
from seatgate.backend.registry import Registry
from seatgate.backend.replica import Replica
from seatgate.scheduling.load import Load

LOST_FACTOR = 3  # one call that takes this many times the patience, while others end, is lost


class Outliers:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def failed(self, replica: Replica) -> None:
        with self._registry.changing(replica) as health:
            health.doubt(time.monotonic())

    def answered_elsewhere(self, failed_on: Iterable[tuple[Replica, int]]) -> None:
        for replica, returns in failed_on:
            with self._registry.changing(replica) as health:
                if health.returns == returns and self._registry.state.peers(replica):
                    health.blame(time.monotonic())

    def slow(self, replica: Replica) -> None:
        self._eject_or_doubt(replica, "it is much slower than the other replicas")

    def stuck(self, replica: Replica) -> None:
        self._eject_or_doubt(replica, "it has stopped answering calls")

    def _eject_or_doubt(self, replica: Replica, why: str) -> None:
        with self._registry.changing(replica) as health:
            if self._registry.state.peers(replica):
                health.eject(why, time.monotonic())
            else:
                health.doubt(time.monotonic())


def patience(replica: Replica, load: Load, fleet: FleetState) -> float:
    return replica.pace.patience(load.tokens, [peer.pace for peer in fleet.peers(replica)])
