"""The one registry of replicas: which there are, and which are in service."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from seatgate.backend.fleet import Agreement, FleetState, model_label
from seatgate.backend.health import Health
from seatgate.backend.identity import Identity
from seatgate.backend.model_files import ModelFiles
from seatgate.backend.monitor import Monitor
from seatgate.backend.replica import Replica
from seatgate.config import ReplicaConfig, Settings
from seatgate.record import Notify

Event = tuple[str, str, dict[str, object]]  # for the log


class Registry:
    def __init__(self, settings: Settings, notify: Notify) -> None:
        """Raises SetupError if the model's files cannot be used."""
        self.files = ModelFiles(settings)
        self.state = FleetState()
        self.changed = threading.Event()  # set when `state` is replaced; the dispatcher clears it
        self.leaving: frozenset[Replica] = frozenset()  # removed, but not yet forgotten
        self._settings = settings
        self._notify = notify
        self._served_model = self.files.renderer().served_model
        self._agreement = Agreement(settings)
        self._lock = threading.Condition()
        self._monitors: dict[Replica, Monitor] = {}
        self._logged_problems: dict[Replica, str | None] = {}
        self._logged_fingerprints: dict[Replica, str] = {}
        self._open = False

    def build(self, config: ReplicaConfig) -> Replica:
        """A replica that is not registered yet."""
        return Replica(config, self._served_model)

    def add(self, replica: Replica) -> None:
        """Begin to probe it, or take back its removal. It serves once it has passed."""
        with self.changing(replica):
            self.leaving -= {replica}
            if replica in self._monitors:
                return
            monitor = Monitor(replica, self.files, self.changing, self._peers, self._notify)
            self._monitors[replica] = monitor
        monitor.start()

    def remove(self, replica: Replica) -> None:
        """Give it no more calls. It is watched until `forget`, in case those in flight fail."""
        with self.changing(replica):
            self.leaving |= {replica}

    def forget(self, replica: Replica) -> None:
        with self.changing(replica):
            self._monitors.pop(replica).stop()
            self.leaving -= {replica}
            self._logged_problems.pop(replica, None)
            self._logged_fingerprints.pop(replica, None)

    def open(self, patience: float) -> None:
        """Put replicas in service, once all have been probed or `patience` has passed.

        Without the wait, which replicas agree would depend on which answered first.
        """
        with self._lock:
            monitors = self._monitors.values()
            self._lock.wait_for(lambda: all(monitor.probed for monitor in monitors), patience)
            self._open = True
            events = self._settle_locked()
        self._announce(events)

    def close(self) -> None:
        """Take every replica out, so that requests still being counted get their refusal."""
        with self._lock:
            self._open = False
            self.state = replace(self.state, models={}, outage_began=None)
            for monitor in self._monitors.values():
                monitor.stop()
            self._lock.notify_all()
        for replica in self.state.replicas:
            replica.cancel_counts()

    def label(self) -> dict[str, str | None]:
        """The model's name, source and revision. A default revision is None until a probe."""
        model = self.state.model
        if model:
            return {**model.label}
        named = model_label(self._settings, self._served_model)
        return {**named, "revision": self._settings.model_revision}

    def wait_for_service(self, seconds: float) -> None:
        with self._lock:
            self._lock.wait_for(lambda: bool(self.state.models), seconds)

    @contextmanager
    def changing(self, replica: Replica) -> Iterator[Health]:
        """Edit a replica's health, and then act on the result."""
        with self._lock:
            before = self.state
            yield replica.health
            events = self._settle_locked()
            after = self.state
            monitor = self._monitors.get(replica)
        if monitor and replica.health.suspect:
            monitor.wake()
        for left in before.models.keys() - after.models.keys():
            if left.health.problem:  # counts that hang there would hold every permit
                left.cancel_counts()
        self._announce(events)

    def _peers(self, replica: Replica) -> list[Replica]:
        return self.state.peers(replica)

    def _announce(self, events: list[Event]) -> None:
        for event in events:
            self._notify(*event)
        self.changed.set()

    def _settle_locked(self) -> list[Event]:
        self._lock.notify_all()
        replicas = tuple(self._monitors)
        if not self._open:
            self.state = replace(self.state, replicas=replicas)
            return []
        identities = {
            replica: monitor.identity
            for replica, monitor in self._monitors.items()
            if monitor.identity and replica not in self.leaving
        }
        agreed = self._agreement.models(identities)
        models = {}
        connections = {}
        for replica in identities:
            connection = self._monitors[replica].shim_connection
            if connection and not replica.health.problem:
                models[replica] = agreed[replica]
                connections[replica] = connection
        outage_began = None
        if not models:
            now = time.monotonic()
            outage_began = self.state.outage_began or now
            for replica in replicas:
                replica.health.needed(now)
        self.state = FleetState(
            replicas,
            models,
            frozenset(replica for replica in models if replica.health.suspect),
            connections,
            next(iter(models.values()), self.state.model),
            outage_began,
        )
        return [*self._model_events_locked(identities), *self._health_events_locked()]

    def _model_events_locked(self, identities: dict[Replica, Identity]) -> Iterator[Event]:
        for replica, identity in identities.items():
            before = self._logged_fingerprints.get(replica, identity.fingerprint)
            self._logged_fingerprints[replica] = identity.fingerprint
            if identity.fingerprint != before:
                named = model_label(self._settings, self._served_model)
                fields = {"replica": replica.name, **named, **self._revision_fields(identity)}
                yield "info", "model_changed", {**fields}

    def _health_events_locked(self) -> Iterator[Event]:
        for replica, monitor in self._monitors.items():
            problem = replica.health.problem
            if not monitor.probed or problem == self._logged_problems.get(replica, ""):
                continue
            self._logged_problems[replica] = problem
            fields: dict[str, object] = {"replica": replica.name, "trouble": problem}
            if problem:
                yield "error", "replica_down", fields
            elif monitor.identity:
                yield "info", "replica_up", {**fields, **self._revision_fields(monitor.identity)}

    def _revision_fields(self, identity: Identity) -> dict[str, str]:
        revision = self._settings.model_revision or identity.fingerprint
        return {"revision": revision, "fingerprint": identity.fingerprint}
