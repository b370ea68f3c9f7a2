"""Turns at parsing and counting. Both hold a single thread (the interpreter's, vLLM's), so keys share them fairly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from seatgate.scheduling.caller import Caller
from seatgate.scheduling.fair_queue import FairQueue

MAX_TURNS = 16
LARGE_BYTES = 512 << 10
MAX_BYTES = 768 << 10  # one large body at a time, and ordinary ones beside it
BASE_BYTES = 4 << 10  # what even an empty request costs


@dataclass(eq=False)
class _Turn:
    caller: Caller
    size: int
    granted: bool = False

    @property
    def load(self) -> int:
        return min(self.size, LARGE_BYTES)


class CountLimiter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: FairQueue[_Turn] = FairQueue()
        self._turns = self._bytes = 0

    @contextmanager
    def turn(self, caller: Caller, size: int) -> Iterator[None]:
        turn = _Turn(caller, size)
        with self._lock:
            self._queue.push(caller.key, turn)
            self._grant_locked()
            waits = not turn.granted
        try:
            if waits:
                caller.wait(lambda: turn.granted, lambda: True)
                caller.check_present()
            yield
        finally:
            with self._lock:
                if turn.granted:
                    self._turns -= 1
                    self._bytes -= turn.load
                else:
                    self._queue.remove(caller.key, turn)
                self._grant_locked()

    def load(self) -> tuple[int, int]:
        """Requests being counted, and requests waiting to be."""
        with self._lock:
            return self._turns, len(self._queue)

    def _grant_locked(self) -> None:
        while self._queue and self._turns < MAX_TURNS:
            turn = self._queue.heads()[0]
            if self._bytes + turn.load > MAX_BYTES:
                return  # nobody overtakes it, or small requests would starve a large one
            self._queue.serve(turn.caller.key, (BASE_BYTES + turn.size) / turn.caller.weight)
            self._turns += 1
            self._bytes += turn.load
            turn.granted = True
            turn.caller.wake()
