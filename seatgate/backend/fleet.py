"""All replicas at one moment, and which model each of them serves."""

from dataclasses import dataclass, field

from seatgate.admission.model import Model
from seatgate.backend.identity import Identity, choose_reference, difference
from seatgate.backend.replica import Replica
from seatgate.config import Settings
from seatgate.errors import Refusal
from seatgate.web.client import HeldConnection

OUTAGE_SECONDS = 8.0  # covers a shim's restart, and ends before the official SDK's 10 s timeout


class ModelGone(Refusal):
    """No replica of a request's model can answer it. Another model may, after a new count."""


def no_replica() -> ModelGone:
    remedy = "retry later, or see /health for the cause"
    return ModelGone("no_replica", "no replica is in service", remedy, retry_after=2)


@dataclass(frozen=True)
class FleetState:
    """It is replaced whole, so reading it needs no lock."""

    replicas: tuple[Replica, ...] = ()  # with those that were removed and are finishing calls
    models: dict[Replica, Model] = field(default_factory=dict)  # of each replica in service
    suspects: frozenset[Replica] = frozenset()
    shim_connections: dict[Replica, HeldConnection] = field(default_factory=dict)
    model: Model | None = None  # of the first replica in service, or of the last that was
    outage_began: float | None = None

    def outage_is_short(self, now: float) -> bool:
        """Whether no replica is in service, but one is still worth waiting for."""
        return self.outage_began is not None and now - self.outage_began < OUTAGE_SECONDS

    def serving(self, model: Model) -> list[Replica]:
        return [replica for replica, served in self.models.items() if served == model]

    def preferred(self, replicas: list[Replica]) -> list[Replica]:
        """Suspects are used only where there is no other."""
        if not self.suspects:
            return replicas
        return [replica for replica in replicas if replica not in self.suspects] or replicas

    def peers(self, replica: Replica) -> list[Replica]:
        return [each for each in self.models if each is not replica]


class Agreement:
    """Sorts replicas into models, and marks those that must not serve beside the others."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._references: dict[object, Identity] = {}  # by group

    def models(self, identities: dict[Replica, Identity]) -> dict[Replica, Model]:
        """The model of each replica that agrees with its group, in service or not."""
        groups: dict[object, dict[Replica, Identity]] = {}
        for replica, identity in identities.items():
            # Replicas of the same files ought to be alike. So ought all under a pinned revision.
            group: object = self._settings.model_revision or identity.files
            groups.setdefault(group, {})[replica] = identity
        self._references = {
            group: self._reference(members, self._references.get(group))
            for group, members in groups.items()
        }
        models = {}
        for group, members in groups.items():
            for replica, identity in members.items():
                replica.health.unlike = difference(identity, self._references[group])
            alike = [replica for replica in members if not replica.health.unlike]
            model = self._model([members[replica] for replica in alike])
            models.update(dict.fromkeys(alike, model))
        return models

    @staticmethod
    def _reference(members: dict[Replica, Identity], current: Identity | None) -> Identity:
        working = [
            identity
            for replica, identity in members.items()
            if not replica.health.down and not replica.health.ejected
        ]
        return choose_reference(list(members.values()), working, current)

    def _model(self, alike: list[Identity]) -> Model:
        first = alike[0]
        # Replicas that are down count too, so that the cap does not move as they come and go.
        rooms = [identity.report.room for identity in alike if identity.report.room]
        label = model_label(self._settings, first.renderer.served_model)
        return Model(
            name=label["name"],
            source=label["source"],
            revision=self._settings.model_revision or first.fingerprint,
            fingerprint=first.fingerprint,
            cap=min([self._settings.cap, *rooms]),
            joiner_id=first.report.joiner_id if first.renderer.frame else None,
            renderer=first.renderer,
            shim_health=first.report.shim_health,
            shim_models=first.report.models,
        )


def model_label(settings: Settings, served_model: str) -> dict[str, str]:
    """The model's name and source, which need no replica to tell."""
    source = settings.model_source or served_model
    return {"name": settings.model_name or source.rpartition("/")[2], "source": source}
