"""Permits to parse and count. Each step has one thread, so keys must take turns.

Parsing holds the interpreter, and counting holds vLLM's tokenizer. Turns go by the size of the
body. But size does not show all: some small bodies are costly to parse, and while one is parsed
every other request in the process crawls. So while other keys are active, a key whose last body
was costly gets one permit at a time, with a pause after each.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from seatgate.scheduling.caller import Caller
from seatgate.scheduling.fair_queue import FairQueue

MAX_PERMITS = 16
LARGE_BYTES = 512 << 10
MAX_BYTES = 768 << 10  # one large body at a time, and ordinary ones beside it
BASE_BYTES = 4 << 10  # what even an empty request costs
COSTLY_SECONDS = 0.002  # of processor time; a small request takes a tenth of this
PAUSE_FACTOR = 2  # so such a key gets at most a third of the processor
ACTIVE_SECONDS = 1.0


@dataclass(eq=False)
class _Permit:
    caller: Caller
    size: int
    granted: bool = False

    @property
    def load(self) -> int:
        return min(self.size, LARGE_BYTES)


class CostlyKeys:
    """Which keys must wait because of what their bodies cost. The time is an argument."""

    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}
        self._paused_until: dict[str, float] = {}

    def seen(self, key: str, now: float) -> None:
        if key not in self._last_seen:  # a new key is the moment to forget those that are gone
            self._last_seen = {each: self._last_seen[each] for each in self._active(now)}
            for gone in self._paused_until.keys() - self._last_seen.keys():
                del self._paused_until[gone]
        self._last_seen[key] = now

    def used(self, key: str, processor_seconds: float, now: float) -> float:
        """Returns the seconds for which the key is paused."""
        if processor_seconds < COSTLY_SECONDS:
            if self._paused_until.get(key, now) < now:
                del self._paused_until[key]
            return 0.0
        pause = PAUSE_FACTOR * processor_seconds if self._has_rivals(key, now) else 0.0
        self._paused_until[key] = max(now, self._paused_until.get(key, now)) + pause
        return self._paused_until[key] - now

    def must_wait(self, key: str, permits: int, now: float) -> bool:
        """`permits` is how many the key holds."""
        if key not in self._paused_until or not self._has_rivals(key, now):
            return False
        return permits > 0 or now < self._paused_until[key]

    def _has_rivals(self, key: str, now: float) -> bool:
        return any(each != key for each in self._active(now))

    def _active(self, now: float) -> list[str]:
        return [key for key, seen in self._last_seen.items() if now - seen < ACTIVE_SECONDS]


class CountLimiter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: FairQueue[_Permit] = FairQueue()
        self._costly = CostlyKeys()
        self._permits_by_key: Counter[str] = Counter()
        self._permits = 0
        self._bytes = 0

    @contextmanager
    def permit(self, caller: Caller, size: int) -> Iterator[None]:
        permit = _Permit(caller, size)
        with self._lock:
            self._costly.seen(caller.key, time.monotonic())
            self._queue.push(caller.key, permit)
            self._grant_locked()
            must_wait = not permit.granted
        processor_before = time.thread_time()
        try:
            if must_wait:
                caller.wait(lambda: self._granted(permit), lambda: True)
                caller.check_present()
                processor_before = time.thread_time()
            yield
        finally:
            self._release(permit, time.thread_time() - processor_before)

    def load(self) -> tuple[int, int]:
        """Requests being counted, and requests waiting to be."""
        with self._lock:
            return self._permits, len(self._queue)

    def _granted(self, permit: _Permit) -> bool:
        if not permit.granted:
            self._grant()  # a pause may have ended
        return permit.granted

    def _release(self, permit: _Permit, processor_seconds: float) -> None:
        key = permit.caller.key
        pause = 0.0
        with self._lock:
            if permit.granted:
                self._permits -= 1
                self._bytes -= permit.load
                self._permits_by_key[key] -= 1
                if not self._permits_by_key[key]:
                    del self._permits_by_key[key]
                pause = self._costly.used(key, processor_seconds, time.monotonic())
            else:
                self._queue.remove(key, permit)
            self._grant_locked()
        if pause:
            timer = threading.Timer(pause, self._grant)
            timer.daemon = True
            with suppress(RuntimeError):  # out of threads; waiters also look now and then
                timer.start()

    def _grant(self) -> None:
        with self._lock:
            self._grant_locked()

    def _grant_locked(self) -> None:
        while self._queue and self._permits < MAX_PERMITS:
            permit = self._next_locked()
            # Nobody overtakes one that does not fit, or small requests would starve it.
            if permit is None or self._bytes + permit.load > MAX_BYTES:
                return
            caller = permit.caller
            self._queue.serve(caller.key, permit, (BASE_BYTES + permit.size) / caller.weight)
            self._permits += 1
            self._permits_by_key[caller.key] += 1
            self._bytes += permit.load
            permit.granted = True
            caller.wake()

    def _next_locked(self) -> _Permit | None:
        now = time.monotonic()
        for line in self._queue.lines():
            key = line[0].caller.key
            if not self._costly.must_wait(key, self._permits_by_key[key], now):
                return line[0]
        return None
