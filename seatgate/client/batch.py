"""`ask --batch`: a file of whole requests in, and the gateway's reply to each out."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from seatgate.client.batch_files import Line, Requests, Results
from seatgate.client.remote import Remote, route_of
from seatgate.client.replies import error_message, outcome_of, revision_of
from seatgate.client.runner import OneRevision, Progress, Runner
from seatgate.errors import SetupError
from seatgate.web.client import Response


class Batch:
    def __init__(self, remote: Remote, concurrency: int, progress: Progress) -> None:
        self.total = 0
        self.outcomes: Counter[str] = Counter()  # also of the lines that an earlier run answered
        self._runner = Runner(remote, concurrency, progress)
        self._progress = progress

    def run(self, source: str, output: Path | None) -> None:
        """`source` is a path, or - for standard input. No `output` means standard output."""
        try:
            with ExitStack() as files, self._runner:
                requests = Requests(source, files)
                results = Results(output, requests, files) if output else None
                self._run(requests, results)
        except BrokenPipeError:
            raise
        except OSError as error:
            where = error.filename or output or "the results"
            raise SetupError(
                f"cannot write {where}: {error.strerror}", "check the path, permissions and space"
            ) from None

    def _run(self, requests: Requests, results: Results | None) -> None:
        guard = OneRevision(
            results.revision if results else None,
            "when every replica runs one revision, start afresh with another --output",
        )

        def ask(line: Line) -> tuple[int, Response]:
            response = self._runner.sender.post(route_of(line.body), line.body)
            if revision := revision_of(response.json()):
                guard.check(revision)
            return line.number, response

        def send(lines: Iterable[Line]) -> Iterator[bytes]:
            for number, response in self._runner.map(ask, lines):
                self._count(number, response)
                yield requests.result(number, response)

        self.total = requests.count
        self._start(results)
        if results:
            results.retry_unanswered(send)
        file = results.file if results else sys.stdout.buffer
        already_written = results.count if results else 0
        for result in send(islice(requests, already_written, None)):
            file.write(result)
            file.flush()
        requests.check_unchanged()

    def _start(self, results: Results | None) -> None:
        answered = results.answered if results else 0
        self.outcomes["answered"] = answered
        if answered:
            self._progress.say(f"resuming: {answered} of {self.total} requests are answered")
        if results and results.without_revision and answered < self.total:
            self._progress.say(
                f"{results.without_revision} of those answers came through seatgate 1.0.0, so "
                "their revision cannot be checked; if the model has changed since, start afresh "
                "with another --output"
            )
        self._progress.start(self.total, answered)

    def _count(self, number: int, response: Response) -> None:
        if response.status == 429:
            return  # the run is stopping, and says why once
        self.outcomes[outcome_of(response)] += 1
        self._progress.advance()
        if response.status != 200:
            self._progress.say(f"line {number}: {error_message(response)}")
