"""The gateway's state at one moment, for /health, /stats and /metrics."""

import json
from dataclasses import dataclass
from typing import Any

from seatgate.access.in_flight import InFlightLimiter
from seatgate.access.keyring import Keyring
from seatgate.access.usage import Usage
from seatgate.app.reloads import Reloader
from seatgate.backend import pin
from seatgate.backend.fleet import FleetState
from seatgate.backend.registry import Registry
from seatgate.backend.replica import Replica, without_addresses
from seatgate.relay.relays import Relays
from seatgate.scheduling.count_limiter import CountLimiter
from seatgate.scheduling.dispatcher import Dispatcher
from seatgate.wire.request import QUESTIONS_PER_CALL


@dataclass(frozen=True)
class Reports:
    reloader: Reloader
    keyring: Keyring
    usage: Usage
    in_flight: InFlightLimiter
    count_limiter: CountLimiter
    registry: Registry
    pin_watch: pin.PinWatch
    dispatcher: Dispatcher
    relays: Relays

    def health(self) -> dict[str, Any]:
        """Open to anyone, so it names no address, path or key."""
        fleet = self.registry.state
        settings = self.reloader.in_force
        replicas = [self._standing(replica, fleet) for replica in self._listed(fleet)]
        health = {
            "status": "ok" if fleet.models else "unavailable",
            "model": self.registry.label(),
            "cap_tokens": self._cap(fleet),
            "admission": "refuse, never trim",
            "endpoints": ["/decide", "/decide/shared", "/v1/systemone"],
            "max_decisions": settings.max_decisions,
            "max_questions_per_call": QUESTIONS_PER_CALL,
            "orderings": ["none"],
            "counting": self._counting(fleet),
            "replicas": replicas,
            "settings_digest": settings.digest(),
            "warnings": self._warnings(fleet),
        }
        if fleet.models and fleet.model:
            backend = json.loads(without_addresses(json.dumps(fleet.model.shim_health)))
            return health | {"backend": backend}
        problems = [f"{replica['name']}: {replica['trouble']}" for replica in replicas]
        return health | {"error": "; ".join(problems)}

    def snapshot(self, reset_peaks: bool = False) -> dict[str, Any]:
        """Every live gauge, read from the part that owns it."""
        fleet = self.registry.state
        listed = self._listed(fleet)
        queue, loads = self.dispatcher.snapshot(listed, reset_peaks=reset_peaks)
        requests, buffered = self.in_flight.occupancy()
        counting, waiting = self.count_limiter.load()
        audit = self.relays.audit
        replicas = {
            replica.name: {
                **self._standing(replica, fleet),
                **loads[replica],
                **self.relays.figures(replica),
                "failed_calls": replica.health.failed_calls,
            }
            for replica in listed
        }
        return queue | {
            "replicas": replicas,
            "requests_by_key": requests,
            "buffered_bytes": buffered,
            "counting": counting,
            "waiting_to_count": waiting,
            "keys": self.keyring.keys,
            "key_file_ok": not self.keyring.problem,
            "usage_file_ok": not self.usage.problem,
            "audit": {"checked": audit.checked, "trusted": audit.trusted},
            "cap_tokens": self._cap(fleet),
            "model": self.registry.label(),
        }

    def _listed(self, fleet: FleetState) -> list[Replica]:
        """A removed replica is listed while it finishes its calls, unless its name was reused."""
        leaving = self.registry.leaving
        staying = [replica for replica in fleet.replicas if replica not in leaving]
        names = {replica.name for replica in staying}
        return staying + [replica for replica in leaving if replica.name not in names]

    def _standing(self, replica: Replica, fleet: FleetState) -> dict[str, Any]:
        model = fleet.models.get(replica)
        if model:
            trouble = None
        elif replica in self.registry.leaving:
            trouble = "it was removed, and is finishing its calls"
        else:
            trouble = replica.health.problem or "it is starting"
        return {
            "name": replica.name,
            "healthy": model is not None,
            "trouble": trouble,
            "revision": model.revision if model else None,
        }

    def _cap(self, fleet: FleetState) -> int:
        last_known = fleet.model.cap if fleet.model else self.reloader.in_force.cap
        return min((model.cap for model in fleet.models.values()), default=last_known)

    def _counting(self, fleet: FleetState) -> str | None:
        if fleet.model is None:
            return None
        by_seam = self.relays.audit.trusted and fleet.model.joiner_id is not None
        return "seam" if by_seam else "whole"

    def _warnings(self, fleet: FleetState) -> list[str]:
        warnings = []
        if self.keyring.problem:
            warnings.append("the key or token file has a problem; see the log")
        if self.usage.problem:
            warnings.append("usage is not being saved; see the log")
        if self.reloader.warning:
            warnings.append(self.reloader.warning)
        if not self.relays.audit.trusted:
            warnings.append("the token audit failed, so ids are not reused; see the log")
        if self.pin_watch.changed:
            warnings.append(pin.WARNING)
        if len({model.revision for model in fleet.models.values()}) > 1:
            warnings.append("replicas run different revisions; each answer names its own")
        return warnings
