"""The gateway's state at one moment, for /health, /stats and /metrics."""

import json
from dataclasses import dataclass
from typing import Any

from seatgate.access.in_flight import InFlightLimiter
from seatgate.access.keyring import Keyring
from seatgate.backend.registry import Registry
from seatgate.backend.replica import without_addresses
from seatgate.config import ReplicaConfig, Settings
from seatgate.relay.audit import Audit
from seatgate.relay.proxy import Relay
from seatgate.scheduling.count_limiter import CountLimiter
from seatgate.scheduling.dispatcher import Dispatcher
from seatgate.wire.decide import QUESTIONS_PER_CALL


@dataclass(frozen=True)
class Reports:
    settings: Settings
    keyring: Keyring
    in_flight: InFlightLimiter
    count_limiter: CountLimiter
    registry: Registry
    dispatcher: Dispatcher
    audit: Audit
    relays: dict[ReplicaConfig, Relay]

    def health(self) -> dict[str, Any]:
        """Open to anyone, so it names no address, path or key."""
        state = self.registry.state
        troubles = {replica.name: replica.health.trouble for replica in self.registry.replicas}
        health: dict[str, Any] = {
            "status": "ok" if state.serving else "unavailable",
            "model": self.registry.renderer.model,
            "cap_tokens": state.cap,
            "admission": "refuse, never trim",
            "endpoints": ["/decide", "/decide/shared", "/v1/systemone"],
            "max_decisions": self.settings.max_decisions,
            "max_questions_per_call": QUESTIONS_PER_CALL,
            "orderings": ["none"],
            "counting": self._counting(),
            "replicas": [
                {"name": name, "healthy": not why, "trouble": why} for name, why in troubles.items()
            ],
            "warnings": [],
        }
        if self.keyring.problem:
            health["warnings"].append(
                "the key or token file is broken and its last good keys are in force; see the log"
            )
        if not self.audit.trusted:
            health["warnings"].append("the token audit failed, so ids are not reused; see the log")
        if state.serving and state.report:
            return health | {
                "backend": json.loads(without_addresses(json.dumps(state.report.shim_health)))
            }
        return health | {"error": "; ".join(f"{name}: {why}" for name, why in troubles.items())}

    def snapshot(self, reset_peaks: bool = False) -> dict[str, Any]:
        """Every live gauge, read from the part that owns it."""
        snapshot = self.dispatcher.snapshot(reset_peaks=reset_peaks)
        requests, buffered = self.in_flight.occupancy()
        counting, waiting = self.count_limiter.load()
        reused = {pair.name: relay.reused for pair, relay in self.relays.items()}
        for name, replica in snapshot["replicas"].items():
            replica["relay_reused"] = reused.get(name)
        return snapshot | {
            "requests_by_key": requests,
            "buffered_bytes": buffered,
            "counting": counting,
            "waiting_to_count": waiting,
            "keys": self.keyring.keys,
            "key_file_ok": not self.keyring.problem,
            "audit": {"checked": self.audit.checked, "trusted": self.audit.trusted},
            "cap_tokens": self.registry.state.cap,
            "max_calls": self.settings.max_calls,
            "max_tokens_in_flight": self.settings.max_tokens_in_flight,
            "model": self.registry.renderer.model,
        }

    def _counting(self) -> str | None:
        if self.registry.state.report is None:
            return None
        by_seam = self.audit.trusted and self.registry.joiner_id() is not None
        return "seam" if by_seam else "whole"
