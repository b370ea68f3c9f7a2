"""Permits at parsing and counting. Both hold a single thread (the interpreter's, vLLM's), so keys share them fairly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from seatgate.scheduling.caller import Caller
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
        self._permits = self._bytes = 0

    @contextmanager
    def permit(self, caller: Caller, size: int) -> Iterator[None]:
        permit = _Permit(caller, size)
        with self._lock:
            self._queue.push(caller.key, permit)
            self._grant_locked()
            waits = not permit.granted
        try:
            if waits:
                caller.wait(lambda: permit.granted, lambda: True)
                caller.check_present()
            yield
        finally:
            with self._lock:
                if permit.granted:
                    self._permits -= 1
                    self._bytes -= permit.load
                else:
                    self._queue.remove(caller.key, permit)
                self._grant_locked()

    def load(self) -> tuple[int, int]:
        """Requests being counted, and requests waiting to be."""
        with self._lock:
            return self._permits, len(self._queue)

    def _grant_locked(self) -> None:
        while self._queue and self._permits < MAX_PERMITS:
            permit = self._queue.heads()[0]
            if self._bytes + permit.load > MAX_BYTES:
                return  # nobody overtakes it, or small requests would starve a large one
            self._queue.serve(permit.caller.key, (BASE_BYTES + permit.size) / permit.caller.weight)
            self._permits += 1
            self._bytes += permit.load
            permit.granted = True
            permit.caller.wake()
