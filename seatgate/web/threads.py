"""Threads that wait a while for another task, since starting one slows a small request."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

LINGER_SECONDS = 5.0
Task = Callable[[], object]


class Threads:
    """Every task starts at once, so the owner must bound their number.

    Unlike an executor's threads, these never delay the program's exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: deque[SimpleQueue[Task]] = deque()  # its append, pop and remove need no lock

    def run(self, task: Task) -> None:
        """Raises RuntimeError if the system is out of threads."""
        try:
            inbox = self._idle.pop()  # the latest, so that a surplus runs out of work and ends
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True).start()
        inbox.put(task)

    def _work(self, inbox: SimpleQueue[Task]) -> None:
        while task := self._next(inbox):
            task()
            del task  # or it would keep its request's memory while the thread idles
            self._idle.append(inbox)

    def _next(self, inbox: SimpleQueue[Task]) -> Task | None:
        with suppress(Empty):
            return inbox.get(timeout=LINGER_SECONDS)
        with suppress(ValueError):  # `run` has just taken this inbox, so a task is on its way
            self._idle.remove(inbox)
            return None
        return inbox.get()
