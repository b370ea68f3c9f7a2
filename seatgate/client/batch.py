"""`ask --batch`: many requests at once, with their results in order and few held in memory."""

import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

from seatgate.client.batch_files import Line, Requests, Results, may_pass
from seatgate.client.remote import Remote, error_message
from seatgate.errors import SetupError
from seatgate.web.client import Response

OUTAGE_SECONDS = 300.0  # how long a line is retried on 503: enough for a model to load again
WINDOW_PER_WORKER = 8  # how far the others may run ahead of a slow line
MIN_WAIT_SECONDS, MAX_WAIT_SECONDS = 0.05, 3600.0
REDRAW_SECONDS = 0.2


def run_batch(remote: Remote, name: str, output: Path | None, concurrency: int) -> int:
    again = "the same command resumes" if output else "with --output a run can be resumed"
    try:
        with ExitStack() as stack:
            requests = Requests(name, stack)
            results = Results(output, requests, stack) if output else None
            progress = Progress(
                requests.count,
                drawn=sys.stderr.isatty() and bool(output or not sys.stdout.isatty()),
            )
            sender = Sender(remote, requests, progress, concurrency)
            stack.callback(progress.close)
            stack.callback(sender.close)
            if results and results.count:
                progress.resume(results.count - results.mendable, results.refused)
                results.mend(sender.send)
            file = results.file if results else sys.stdout.buffer
            for result in sender.send(islice(requests, results.count if results else 0, None)):
                file.write(result)
                file.flush()
    except KeyboardInterrupt:
        print(f"seatgate: interrupted; {again}", file=sys.stderr)
        raise
    except BrokenPipeError:
        raise
    except OSError as error:
        where = error.filename or output or "the results"
        raise SetupError(
            f"cannot write {where}: {error.strerror}", "check the path, permissions and space"
        ) from None
    if progress.failed:
        print(
            f"seatgate: the failures may pass; {again} and asks those lines again", file=sys.stderr
        )
    return 1 if progress.refused or progress.failed else 0


class Sender:
    def __init__(
        self, remote: Remote, requests: Requests, progress: "Progress", concurrency: int
    ) -> None:
        self._remote, self._requests, self._progress, self._concurrency = (
            remote,
            requests,
            progress,
            concurrency,
        )
        self._jobs: SimpleQueue[tuple[bytes, Future[Response]] | None] = SimpleQueue()
        self._stopped = threading.Event()
        self._cause: Exception = SetupError("the run has ended")
        for _ in range(
            concurrency
        ):  # daemons, since Ctrl-C would have to wait for an executor's requests
            threading.Thread(target=self._work, daemon=True).start()

    def send(self, lines: Iterable[Line]) -> Iterator[bytes]:
        window: deque[tuple[int, Future[Response]]] = deque()
        for number, body in lines:
            future: Future[Response] = Future()
            window.append((number, future))
            self._jobs.put((body, future))
            if len(window) >= self._concurrency * WINDOW_PER_WORKER:
                yield self._result(*window.popleft())
        while window:
            yield self._result(*window.popleft())

    def close(self) -> None:
        self._stopped.set()
        for _ in range(self._concurrency):
            self._jobs.put(None)

    def _result(self, number: int, future: Future[Response]) -> bytes:
        while True:
            self._progress.draw()
            with suppress(TimeoutError):
                response = future.result(REDRAW_SECONDS)
                break
        self._progress.add(number, response)
        return self._requests.result(number, response)

    def _work(self) -> None:
        while job := self._jobs.get():
            body, future = job
            try:
                future.set_result(self._ask(body))
            except Exception as error:
                self._cause = error.with_traceback(None) if error is self._cause else error
                self._stopped.set()
                future.set_exception(error)

    def _ask(self, body: bytes) -> Response:
        """A quota always refills, so 429 is waited out. An outage is given `OUTAGE_SECONDS`."""
        wait, give_up = 0.0, time.monotonic() + OUTAGE_SECONDS
        while not self._stopped.wait(wait):
            response = self._remote.ask(body)
            if response.status not in (429, 503):
                return response
            wait = retry_seconds(response)
            if response.status == 429:
                give_up = time.monotonic() + wait + OUTAGE_SECONDS
            elif time.monotonic() >= give_up:
                if (
                    self._remote.request("/health").status == 200
                ):  # the trouble may be this line's alone
                    return response
                raise SetupError(
                    f"the gateway stays out of service ({error_message(response)})",
                    "run `doctor` on its box",
                )
            self._progress.waiting(response)
        raise self._cause


def retry_seconds(response: Response) -> float:
    for header, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        with suppress(ValueError):
            if (seconds := float(response.headers.get(header, "")) / per_second) >= 0:
                return min(max(seconds, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)
    return 1.0


class Progress:
    """Everything that a run says on standard error. Only `waiting` is called from other threads."""

    def __init__(self, total: int, *, drawn: bool) -> None:
        self._total, self._drawn = total, drawn
        self.done = self.refused = self.failed = self._earlier = 0
        self._started, self._next_draw = time.monotonic(), 0.0
        self._waits: dict[int, str] = {}  # by status, so that each kind is told once
        self._told: set[int] = set()

    def resume(self, done: int, refused: int) -> None:
        self.done, self._earlier, self.refused = done, done, refused
        self._say(f"resuming: {done} of {self._total} requests are done")

    def add(self, number: int, response: Response) -> None:
        self.done += 1
        if response.status != 200:
            self.failed += may_pass(response.status)
            self.refused += not may_pass(response.status)
            self._say(f"line {number}: {error_message(response)}")

    def waiting(self, response: Response) -> None:
        self._waits.setdefault(response.status, error_message(response))

    def draw(self) -> None:
        for status in self._waits.copy().keys() - self._told:
            self._told.add(status)
            self._say(f"waiting to retry: {self._waits[status]}")
        if not self._drawn or (now := time.monotonic()) < self._next_draw:
            return
        self._next_draw = now + REDRAW_SECONDS
        text = f"[{'#' * (24 * self.done // self._total):<24}] {self.done}/{self._total}"
        if rate := (self.done - self._earlier) / (now - self._started):
            minutes, seconds = divmod(round((self._total - self.done) / rate), 60)
            text += f"  {rate:.1f}/s  {minutes}:{seconds:02} left"
        print(
            f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K",
            end="",
            file=sys.stderr,
            flush=True,
        )

    def close(self) -> None:
        answered, left = self.done - self.refused - self.failed, self._total - self.done
        self._say(
            f"{answered} answered, {self.refused} refused, {self.failed} failed"
            + f", {left} left" * bool(left)
        )

    def _say(self, text: str) -> None:
        print("\r\x1b[K" * self._drawn + text, file=sys.stderr)
