"""The engine of `judge` and `ask --batch`: many jobs at once, with their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, Self, TypeVar

from seatgate.client.remote import Remote
from seatgate.client.sender import Sender
from seatgate.errors import SetupError

JOBS_PER_THREAD = 8  # how far the others may run ahead of a slow job; this bounds the memory

Item = TypeVar("Item")
Result = TypeVar("Result")


class Progress(Protocol):
    """Where a run reports to its user."""

    def start(self, total: int, done: int) -> None: ...

    def advance(self) -> None: ...

    def say(self, text: str) -> None:
        """May be called from any thread."""


class Runner:
    def __init__(self, remote: Remote, concurrency: int, progress: Progress) -> None:
        self.sender = Sender(remote, progress.say)
        self._concurrency = concurrency
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._pending: deque[Future[Any]] = deque()

    def __enter__(self) -> Self:
        # Daemon threads, because Ctrl-C would have to wait for a ThreadPoolExecutor's requests.
        for _ in range(self._concurrency):
            threading.Thread(target=self._work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(0)
        for _thread in range(self._concurrency):
            self._queue.put(None)

    def map(self, job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Each item's result. Once the run is stopped, this raises the cause."""
        for item in items:
            future: Future[Result] = Future()
            self._pending.append(future)
            self._queue.put((partial(job, item), future))
            if len(self._pending) >= self._concurrency * JOBS_PER_THREAD:
                yield self._next_result()
        while self._pending:
            yield self._next_result()
        self.sender.raise_if_stopped()

    def finish(self, seconds: float | None) -> None:
        """Start no more jobs, and give those that are under way this long to end."""
        self.sender.stop(SetupError("the run has ended"))
        wait(self._pending, seconds)

    def _next_result(self) -> Any:
        result = self._pending[0].result()  # it stays pending if Ctrl-C ends this wait
        self._pending.popleft()
        return result

    def _work(self) -> None:
        while task := self._queue.get():
            job, future = task
            try:
                self.sender.raise_if_stopped()
                future.set_result(job())
            except Exception as error:
                self.sender.stop(error)
                future.set_exception(error)


class OneRevision:
    """Keeps the answers of two model revisions out of one file.

    Every reply is checked, because replicas may run different revisions during an upgrade.
    """

    def __init__(self, revision: str | None, remedy: str) -> None:
        """With no revision given, the first reply decides."""
        self._revision = revision
        self._remedy = remedy
        self._lock = threading.Lock()

    def check(self, revision: str) -> None:
        with self._lock:
            self._revision = self._revision or revision
        if revision != self._revision:
            raise SetupError(
                f"the model changed: the answers so far are from revision {self._revision}, "
                f"and the gateway now answered with {revision}",
                self._remedy,
            )
