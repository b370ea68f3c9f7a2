"""Keeping the queue for a shim's threads in the gateway, where it is served by priority.

The shim asks a call's questions from one pool of threads, first come, first served, and a question
holds its thread until vLLM answers. A flood that queued there would hold up every later call,
whatever its priority. So a call goes to the shim only while a thread is free.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from seatgate.relay.waiting import wait_for
from seatgate.web.client import Cancel

SHIM_THREADS = 64  # the vendor's default for SHIM_QUESTION_THREADS


@dataclass
class _Waiter:
    questions: int
    priority: int
    admitted: threading.Event = field(default_factory=threading.Event)


class ShimPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, _Waiter] = {}  # in order of arrival
        self._unanswered: dict[Hashable, int] = {}
        self._taken = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def turn(self, call: Hashable, questions: int, priority: int, cancel: Cancel) -> Iterator[None]:
        """Wait until the call may go to the shim. Raises Cancelled."""
        waiter = None
        with self._lock:
            if questions == 1:
                pass  # the shim asks a lone question without its pool
            elif self._taken < SHIM_THREADS:
                self._take_locked(call, questions)
            else:
                waiter = self._waiting[call] = _Waiter(questions, priority)
        try:
            if waiter:
                wait_for(waiter.admitted, cancel)
            yield
        finally:
            with self._lock:
                self._waiting.pop(call, None)
                self._free_locked(self._unanswered.pop(call, 0))

    def answered(self, call: Hashable) -> None:
        """One of the call's questions needs its thread no more."""
        with self._lock:
            if self._unanswered.get(call):
                self._unanswered[call] -= 1
                self._free_locked(1)

    def _take_locked(self, call: Hashable, questions: int) -> None:
        self._unanswered[call] = questions
        self._taken += questions

    def _free_locked(self, threads: int) -> None:
        self._taken -= threads
        while self._waiting and self._taken < SHIM_THREADS:
            call = min(self._waiting, key=lambda each: self._waiting[each].priority)
            waiter = self._waiting.pop(call)
            self._take_locked(call, waiter.questions)
            waiter.admitted.set()
