"""The gateway's parts, built from the settings, and their state as one snapshot. Building starts nothing."""

import json
from typing import Any

from seatgate.access.in_flight import InFlightLimiter
from seatgate.access.keyring import Keyring
from seatgate.access.quota import Quotas
from seatgate.admission.count import JOINER
from seatgate.admission.renderer import Renderer
from seatgate.backend.registry import Registry
from seatgate.backend.replica import without_addresses
from seatgate.config import Settings
from seatgate.errors import SetupError
from seatgate.observe.log import Log
from seatgate.observe.observer import Observer
from seatgate.relay.audit import Audit
from seatgate.relay.proxy import Relay
from seatgate.relay.reuse import Reuse
from seatgate.scheduling.count_limiter import CountLimiter
from seatgate.scheduling.dispatcher import Dispatcher
from seatgate.wire.decide import QUESTIONS_PER_CALL


class Services:
    def __init__(self, settings: Settings, log: Log) -> None:
        self.settings = settings
        self.keyring = Keyring(settings)
        self.quotas = Quotas()
        self.room = InFlightLimiter(settings.max_requests, settings.max_buffered_mib << 20)
        self.renderer = Renderer(settings)
        self.observer = Observer(log, self.snapshot)
        self.gate = CountLimiter()
        self.fleet = Registry(settings, self.renderer.served_model, JOINER, self.observer.notify)
        self.fleet.on_return = self._reload_renderer
        self.pool = Dispatcher(self.fleet, settings, self.observer.notify)
        self.audit = Audit(self.fleet.tokenize, self.observer.notify)
        reuse = Reuse(self.pool.prompts_in_flight, self.fleet.tokenize, self.joiner_id)
        self.relays = {
            pair: Relay(replica, settings.upstream_seconds, reuse.ids_json)
            for pair, replica in zip(settings.replicas, self.fleet.replicas, strict=True)
            if pair.relay_port
        }

    def joiner_id(self) -> int | None:
        """None while the seam may not be used."""
        report = self.fleet.standing.report
        return report.joiner_id if report and self.audit.trusted and self.renderer.frame else None

    def reload_keys(self, *, force: bool = False) -> None:
        if not self.keyring.reload(force=force):
            return
        if self.keyring.problem:
            self.observer.notify("error", "keys_not_reloaded", {"message": self.keyring.problem})
        else:
            self.quotas.keep_only(set(self.keyring.keys))
            self.observer.notify("info", "keys_reloaded", {"keys": len(self.keyring.keys)})

    def _reload_renderer(self) -> None:
        """A shim that restarted runs the files as they are now. Under the old revision, judges would mix its answers
        with those in their caches."""
        try:
            before, self.renderer = self.renderer, Renderer(self.settings)
        except SetupError as error:
            self.observer.notify("error", "renderer_not_reloaded", {"message": str(error)})
        else:
            if self.renderer.model != before.model:
                self.observer.notify("info", "model_changed", self.renderer.model)

    def health(self) -> dict[str, Any]:
        """Open to anyone, so it names no address, path or key."""
        standing = self.fleet.standing
        troubles = {replica.name: replica.health.trouble for replica in self.fleet.replicas}
        health: dict[str, Any] = {
            "status": "ok" if standing.serving else "unavailable",
            "model": self.renderer.model,
            "cap_tokens": standing.cap,
            "admission": "refuse, never trim",
            "endpoints": ["/decide", "/decide/shared", "/v1/systemone"],
            "max_decisions": self.settings.max_decisions,
            "max_questions_per_call": QUESTIONS_PER_CALL,
            "orderings": ["none"],
            "counting": standing.report and ("whole" if self.joiner_id() is None else "seam"),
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
        if standing.serving and standing.report:
            return health | {
                "backend": json.loads(without_addresses(json.dumps(standing.report.shim_health)))
            }
        return health | {"error": "; ".join(f"{name}: {why}" for name, why in troubles.items())}

    def snapshot(self, reset_peaks: bool = False) -> dict[str, Any]:
        """Every live gauge, read from the part that owns it."""
        snapshot = self.pool.snapshot(reset_peaks=reset_peaks)
        requests, buffered = self.room.occupancy()
        counting, waiting = self.gate.load()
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
            "cap_tokens": self.fleet.standing.cap,
            "max_calls": self.settings.max_calls,
            "max_tokens_in_flight": self.settings.max_tokens_in_flight,
            "model": self.renderer.model,
        }
