"""The calls that one shim is working on, and which of its requests to vLLM belong to which.

A shim's request does not name its call, so it is recognised by its prompt. Two calls can hold the
same prompt: the request then belongs to both, and is stopped only when both have been given up.

A shim never drops a call. After the gateway has given one up, the shim still sends the questions
that were waiting for a thread. Those are remembered, by a hash, and refused when they come.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from seatgate.admission.call import Call, comma_separated
from seatgate.web.client import Cancel

COMPLETIONS = "/v1/completions"
TOKENIZE = "/tokenize"
UNWANTED_SECONDS = 30.0
MAX_UNWANTED = 16_384


@dataclass(eq=False)
class Flight:
    call: Call
    priority: int
    asked: list[tuple[str, str]] = field(default_factory=list)  # the paths and tails seen so far
    sent: bool = False  # to the shim
    given_up: bool = False


@dataclass(eq=False)
class _Forwarded:
    owners: list[Flight]
    shim_left: Callable[[], bool]
    cancel: Cancel = field(default_factory=Cancel)

    @property
    def orphaned(self) -> bool:
        return bool(self.owners) and all(flight.given_up for flight in self.owners)


class Flights:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: list[Flight] = []
        self._forwarded: set[_Forwarded] = set()
        # By the hash of a path and a prompt: how many are still to come, and until when.
        self._unwanted: OrderedDict[int, tuple[int, float]] = OrderedDict()

    def calls(self) -> list[Call]:
        with self._lock:
            return [flight.call for flight in self._flights]

    @contextmanager
    def flying(self, call: Call, priority: int) -> Iterator[Flight]:
        """If the block ends in an exception, what vLLM still does for the call is stopped."""
        flight = Flight(call, priority)
        with self._lock:
            self._flights.append(flight)
        try:
            yield flight
        except BaseException:
            flight.given_up = True
            raise
        finally:
            with self._lock:
                self._flights.remove(flight)
                if flight.given_up:
                    self._stop_orphans_locked()
                    self._expect_unwanted_locked(flight)

    def match(self, path: str, prompt: str) -> tuple[list[Flight], bytes | None]:
        """The flights that hold this very prompt, and its ids with commas between them."""
        with self._lock:
            flights = self._flights.copy()
        owners = []
        ids = None
        for flight in flights:
            prompts = flight.call.prompts
            if prompts is None or not prompt.startswith(prompts.head):
                continue
            tail = prompt[len(prompts.head) :]
            if tail in flight.call.tails:
                flight.asked.append((path, tail))
                owners.append(flight)
                ids = ids or prompts.head_json + comma_separated(prompts.tails[tail])
        return owners, ids

    def with_images(self) -> list[Flight]:
        """These are asked as chats, whose prompts we do not hold. Any chat may be any one's."""
        with self._lock:
            return [flight for flight in self._flights if flight.call.images]

    def is_unwanted(self, path: str, prompt: str) -> bool:
        """Whether this is one of the requests that were still to come for a call given up."""
        with self._lock:
            if not self._unwanted:
                return False
            key = hash((path, prompt))
            count, until = self._unwanted.get(key, (0, 0.0))
            if count == 0 or time.monotonic() > until:
                return False
            self._unwanted[key] = count - 1, until
            return True

    @contextmanager
    def forwarding(self, owners: list[Flight], shim_left: Callable[[], bool]) -> Iterator[Cancel]:
        """Gives what to make the request to vLLM with, so that it can be stopped."""
        forwarded = _Forwarded(owners, shim_left)
        with self._lock:
            self._forwarded.add(forwarded)
            if forwarded.orphaned:
                forwarded.cancel.cancel()
        try:
            yield forwarded.cancel
        finally:
            with self._lock:
                self._forwarded.remove(forwarded)

    def sweep(self) -> None:
        """Stop the requests on which the shim has hung up. Nothing announces that, so we look."""
        with self._lock:
            for forwarded in self._forwarded:
                if forwarded.shim_left():
                    forwarded.cancel.cancel()
            self._expire_locked()

    def _stop_orphans_locked(self) -> None:
        for forwarded in self._forwarded:
            if forwarded.orphaned:
                forwarded.cancel.cancel()

    def _expect_unwanted_locked(self, flight: Flight) -> None:
        prompts = flight.call.prompts
        if prompts is None or not flight.sent:
            return
        tails = flight.call.tails
        # With several questions, a shim may also have each prompt tokenized for its count.
        paths = (COMPLETIONS, TOKENIZE) if len(tails) > 1 else (COMPLETIONS,)
        expected = Counter((path, tail) for path in paths for tail in tails)
        until = time.monotonic() + UNWANTED_SECONDS
        for (path, tail), count in (expected - Counter(flight.asked)).items():
            key = hash((path, prompts.head + tail))
            earlier, _ = self._unwanted.pop(key, (0, 0.0))
            self._unwanted[key] = earlier + count, until
        self._expire_locked()

    def _expire_locked(self) -> None:
        now = time.monotonic()
        while self._unwanted:
            _, until = next(iter(self._unwanted.values()))
            if len(self._unwanted) <= MAX_UNWANTED and now <= until:
                return
            self._unwanted.popitem(last=False)
