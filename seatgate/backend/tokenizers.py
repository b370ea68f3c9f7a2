"""Counting through the replicas of a model, which all give the same ids."""

import itertools
import threading
import time
from collections import Counter
from typing import Any

from seatgate.admission.model import Model
from seatgate.backend import monitor
from seatgate.backend.fleet import ModelGone, no_replica
from seatgate.backend.registry import Registry
from seatgate.backend.replica import Replica
from seatgate.config import Settings
from seatgate.errors import Refusal, deadline_exceeded
from seatgate.web.client import Cancelled, TimedOut, TransportError, Unreachable

TOKENIZE_SECONDS = 30.0
# A caller's shorter deadline is not obeyed, or it could pile unwatched work on the tokenizer.
MIN_TOKENIZE_SECONDS = 2.0
SECONDS_PER_CHARACTER = 4e-6  # several times what a sound tokenizer takes
CHAT_SECONDS = 15.0  # decoding large images is slow


class Tokenizers:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry = registry
        self._seconds = min(TOKENIZE_SECONDS, settings.upstream_seconds)
        self._lock = threading.Lock()
        self._counting: Counter[Replica] = Counter()
        self._rotation = itertools.count()

    def tokenize(
        self, model: Model, prompt: str | dict[str, Any], deadline: float = float("inf")
    ) -> list[int]:
        """A count that fails, or is late, goes to another replica. The last gets all the time."""
        tried: list[Replica] = []
        error: TransportError | None = None
        while True:
            fleet = self._registry.state
            serving = fleet.serving(model)
            others = [replica for replica in fleet.models if replica not in serving]
            untried = [replica for replica in serving if replica not in tried]
            if not untried:
                raise _refusal(error, bool(others)) if serving else no_replica()
            allowed = self._seconds
            # A suspect is not counted on, so when all are slow, the last one tried gets time.
            if len(untried) > 1 or not fleet.suspects.issuperset(others):
                allowed = min(allowed, _usual_limit(prompt))
            callers_time = max(MIN_TOKENIZE_SECONDS, deadline - time.monotonic())
            replica = self._take_idlest(fleet.preferred(untried))
            tried.append(replica)
            try:
                return replica.tokenize(prompt, min(allowed, callers_time))
            except TransportError as raised:
                if isinstance(raised, TimedOut) and callers_time < allowed:
                    raise deadline_exceeded() from None
                self._report(replica, raised)
                error = raised
            finally:
                self._give_back(replica)

    def _take_idlest(self, replicas: list[Replica]) -> Replica:
        first = next(self._rotation) % len(replicas)  # equally idle ones take turns
        with self._lock:
            replica = min(replicas[first:] + replicas[:first], key=self._counting.__getitem__)
            self._counting[replica] += 1
        return replica

    def _give_back(self, replica: Replica) -> None:
        with self._lock:
            self._counting[replica] -= 1
            if not self._counting[replica]:
                del self._counting[replica]

    def _report(self, replica: Replica, error: TransportError) -> None:
        with self._registry.changing(replica) as health:
            if isinstance(error, Unreachable):
                health.gone(f"vLLM {error}")
            elif not isinstance(error, Cancelled):
                health.doubt(time.monotonic())


def _usual_limit(prompt: str | dict[str, Any]) -> float:
    if isinstance(prompt, str):
        return monitor.QUICK_COUNT_SECONDS + len(prompt) * SECONDS_PER_CHARACTER
    return CHAT_SECONDS


def _refusal(error: TransportError | None, other_models: bool) -> Refusal:
    if isinstance(error, TimedOut):
        kind = ModelGone if other_models else Refusal
        return kind("tokenizer_timeout", "vLLM did not count the tokens in time", "retry later")
    cause = f"admission: vLLM {error}, and nothing passes uncounted"
    # The request starts over, which shows whether this was the start of an outage.
    return ModelGone("tokenizer_error", cause, "retry, or see /health")
