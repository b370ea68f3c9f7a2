"""All replicas: probing them in the background, knowing which are in service, and the cap that they leave."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from seatgate.admission.renderer import Renderer
from seatgate.backend.health import Health, ProbeResult, agree, cap_in_force
from seatgate.backend.probe import TEST_CALL, probe
from seatgate.backend.replica import Replica
from seatgate.config import Settings
from seatgate.errors import Refusal, SetupError, deadline_exceeded
from seatgate.record import Notify
from seatgate.web.client import TimedOut, TransportError, Unreachable

PROBE_INTERVAL_SECONDS = 1.0
TOKENIZE_SECONDS = 30.0
MIN_TOKENIZE_SECONDS = (
    2.0  # or a caller could use short deadlines to pile unwatched work on the tokenizer
)
TRIAL_SECONDS = 30.0


@dataclass(frozen=True)
class FleetState:
    """The fleet at one moment. It is replaced whole, so reading it needs no lock."""

    serving: tuple[Replica, ...]
    cap: int
    report: ProbeResult | None  # of a replica that is like all in service


def no_replica() -> Refusal:
    return Refusal(
        "no_replica",
        "no replica is in service; retry later, or see /health for the cause",
        retry_after=2,
    )


class Registry:
    def __init__(self, settings: Settings, notify: Notify) -> None:
        self.renderer = Renderer(settings)
        model = self.renderer.served_model
        self.replicas = tuple(Replica(config, model) for config in settings.replicas)
        self.state = FleetState((), settings.cap, None)
        self.changed = threading.Event()  # set whenever a replica enters or leaves service
        self._settings = settings
        self._notify = notify
        self._lock = threading.Lock()
        self._unprobed = set(self.replicas)
        self._troubles: dict[Replica, str | None] = {}
        self._probed_once = threading.Event()
        self._stopped = threading.Event()
        self._rotation = itertools.count()

    def start(self, patience: float) -> None:
        """Begin probing. Waits up to `patience` for the first results, so that a restart refuses nobody."""
        for replica in self.replicas:
            threading.Thread(
                target=self._watch, args=(replica,), name=f"probe-{replica.name}", daemon=True
            ).start()
        self._probed_once.wait(patience)

    def stop(self) -> None:
        """Takes every replica out of service, so that requests which are still being counted get their refusal."""
        with self._lock:
            self._stopped.set()
            self.state = replace(self.state, serving=())
        for replica in self.replicas:
            replica.cancel_counts()

    def ready(self) -> FleetState:
        state = self.state
        if not state.serving:
            raise no_replica()
        return state

    def tokenize(self, text: str, deadline: float = float("inf")) -> list[int]:
        """Through any replica in service: they all give the same ids."""
        seconds = min(TOKENIZE_SECONDS, self._settings.upstream_seconds)
        seconds = min(seconds, max(MIN_TOKENIZE_SECONDS, deadline - time.monotonic()))
        serving, first = self.ready().serving, next(self._rotation)
        for offset in range(len(serving)):
            replica = serving[(first + offset) % len(serving)]
            try:
                return replica.tokenize(text, seconds)
            except TransportError as error:
                if isinstance(error, TimedOut) and time.monotonic() >= deadline:
                    raise deadline_exceeded() from None
                problem = f"vLLM {error}"
                with self.changing(replica) as health:
                    health.tokenizer_in_doubt = True
                    if isinstance(error, Unreachable):
                        health.unreachable(problem)
                if isinstance(error, TimedOut):
                    raise Refusal(
                        "tokenizer_timeout", "vLLM did not count the tokens in time; retry later"
                    ) from None
        self.ready()
        raise Refusal(
            "tokenizer_error",
            f"admission: {problem}, and nothing passes uncounted; retry, or see /health",
        )

    @contextmanager
    def changing(self, replica: Replica) -> Iterator[Health]:
        """Edit a replica's health, then act on the result."""
        with self._lock:
            yield replica.health
            # Which replicas agree must not depend on which answered its first probe first.
            news = {} if self._unprobed or self._stopped.is_set() else self._settle_locked()
        for each, trouble in news.items():
            if trouble:  # counts that hang on it would hold every turn at the tokenizer; they go elsewhere instead
                each.cancel_counts()
            level, event = ("error", "replica_down") if trouble else ("info", "replica_up")
            self._notify(level, event, {"replica": each.name, "trouble": trouble})
        if news:
            self._probed_once.set()
            self.changed.set()

    def _settle_locked(self) -> dict[Replica, str | None]:
        """Returns the troubles that have changed."""
        healths = [replica.health for replica in self.replicas]
        reference, cap = (
            agree(healths, self.state.report),
            cap_in_force(self._settings.cap, healths),
        )
        before, self._troubles = (
            self._troubles,
            {replica: replica.health.trouble for replica in self.replicas},
        )
        serving = tuple(replica for replica, trouble in self._troubles.items() if not trouble)
        last = self.state.report
        if (
            serving
            and last
            and reference
            and (not self.state.serving or reference.identity != last.identity)
        ):
            self._reload_renderer()
        self.state = FleetState(serving, cap, serving[0].health.report if serving else reference)
        return {
            replica: trouble
            for replica, trouble in self._troubles.items()
            if trouble != before.get(replica, "")
        }

    def _watch(self, replica: Replica) -> None:
        while True:
            started = time.monotonic()
            self._probe(replica)
            if (
                (due := replica.health.trial_at) is not None
                and started >= due
                and not replica.health.down
            ):
                self._try_a_call(replica)
            if self._stopped.wait(max(0.1, started + PROBE_INTERVAL_SECONDS - time.monotonic())):
                return

    def _probe(self, replica: Replica) -> None:
        known = None if replica.health.tokenizer_in_doubt else replica.health.report
        found = probe(replica, known)
        with self.changing(replica) as health:
            self._unprobed.discard(replica)
            if found.result:
                health.probed(found.result)
            elif found.refused:
                health.unreachable(found.problem)
            else:
                health.missed(found.problem)

    def _reload_renderer(self) -> None:
        """A shim that restarted runs the files as they are now."""
        before = self.renderer
        try:
            self.renderer = Renderer(self._settings)
        except SetupError as error:
            self._notify("error", "renderer_not_reloaded", {"message": str(error)})
        if self.renderer.model != before.model:
            self._notify("info", "model_changed", self.renderer.model)

    def joiner_id(self) -> int | None:
        """None where prompts must be counted whole."""
        report = self.state.report
        return report.joiner_id if report and self.renderer.frame else None

    def _try_a_call(self, replica: Replica) -> None:
        """Our own tiny call, so that no caller's request is risked and an idle seat recovers too."""
        try:
            succeeded = bool(
                replica.ask(TEST_CALL.encode(), min(TRIAL_SECONDS, self._settings.upstream_seconds))
            )
        except (TransportError, Refusal):
            succeeded = False
        with self.changing(replica) as health:
            health.trial_ended(succeeded, time.monotonic())
