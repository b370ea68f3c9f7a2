"""Permits to parse and count. Each step has one thread, so keys must take turns.

Parsing holds the interpreter, and counting holds vLLM's tokenizer. Turns go by the size of the
body. costly_keys.py covers what size does not show.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from seatgate.scheduling.caller import Caller
from seatgate.scheduling.costly_keys import CostlyKeys
from seatgate.scheduling.fair_queue import FairQueue

MAX_PERMITS = 16
LARGE_BYTES = 512 << 10
MAX_BYTES = 768 << 10  # one large body at a time, and ordinary ones beside it
BASE_BYTES = 4 << 10  # what even an empty request costs


@dataclass(eq=False)
class _Permit:
    caller: Caller
    size: int
    granted: bool = False

    @property
    def load(self) -> int:
        return min(self.size, LARGE_BYTES)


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
            now = time.monotonic()
            self._costly.seen(caller.key, now)
            if not self._queue and self._fits_locked(permit) and self._may_go_locked(permit, now):
                self._start_locked(permit)
            else:
                self._queue.push(caller.key, permit)
                self._grant_locked()
            must_wait = not permit.granted
        processor_before = time.thread_time()
        try:
            if must_wait:
                caller.wait(lambda: self._granted(permit), lambda: True)
                caller.check_present()
                processor_before = time.thread_time()
            caller.check_deadline()
            yield
        finally:
            self._release(permit, time.thread_time() - processor_before)

    def refusal_delay(self, key: str) -> float:
        """Count a refusal of this key, and return how long to hold its reply back."""
        with self._lock:
            return self._costly.refused(key, time.monotonic())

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
        while self._queue:
            now = time.monotonic()
            heads = (line[0] for line in self._queue.lines())
            permit = next((head for head in heads if self._may_go_locked(head, now)), None)
            # Nobody overtakes one that does not fit, or small requests would starve it.
            if permit is None or not self._fits_locked(permit):
                return
            caller = permit.caller
            self._queue.serve(caller.key, permit, (BASE_BYTES + permit.size) / caller.weight)
            self._start_locked(permit)
            caller.wake()

    def _may_go_locked(self, permit: _Permit, now: float) -> bool:
        key = permit.caller.key
        return not self._costly.must_wait(key, self._permits_by_key.get(key, 0), now)

    def _fits_locked(self, permit: _Permit) -> bool:
        return self._permits < MAX_PERMITS and self._bytes + permit.load <= MAX_BYTES

    def _start_locked(self, permit: _Permit) -> None:
        self._permits += 1
        self._permits_by_key[permit.caller.key] += 1
        self._bytes += permit.load
        permit.granted = True
