"""A batch on disk: the file of requests, and the file of results from which a run resumes.

The results hold one line for each request, in order, and each names the input by a digest. They
are only ever appended to, or replaced whole by a rename, so a run can be killed at any moment.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from seatgate.client.replies import revision_of
from seatgate.errors import SetupError
from seatgate.web.client import Response


class Line(NamedTuple):
    number: int
    body: bytes


Send = Callable[[Iterable[Line]], Iterator[bytes]]  # requests in, their results out in order


class Requests:
    """The input. It is read anew for each pass, so that no more than a line is held."""

    def __init__(self, source: str, files: ExitStack) -> None:
        self.name = "standard input" if source == "-" else source
        self._path: str | None = None  # set for a file that could change under us
        # With surrogateescape, a stray byte spoils only its own line.
        self._text = TextIOWrapper(self._open(source, files), "utf-8-sig", "surrogateescape")
        self._first_stamp = self._stamp()
        self.count = 0
        digest = hashlib.sha256()
        has_object = False
        for number, body in self:
            self.count += 1
            digest.update(b"%d %b\n" % (number, body))
            if body.startswith(b"{") and body.rstrip().endswith(b"}"):
                has_object = True
        if not has_object:
            raise SetupError(
                f"{self.name} holds no request",
                "save it as UTF-8, with one whole JSON object on each line",
            )
        self._digest = digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        for number, text in enumerate(self._text, 1):
            self.check_unchanged()
            if text.strip():
                yield Line(number, text.removesuffix("\n").encode(errors="surrogateescape"))
        self.check_unchanged()  # a file that was cut short just ends

    def result_head(self, number: int) -> bytes:
        """How the result of this line begins."""
        return f'{{"line":{number},"input":"{self._digest}",'.encode()

    def result(self, number: int, response: Response) -> bytes:
        rest = {
            "status": response.status,
            "request_id": response.headers["x-request-id"],
            "reply": response.json(),
        }
        tail = json.dumps(rest, separators=(",", ":")).removeprefix("{")
        return self.result_head(number) + tail.encode() + b"\n"

    def _open(self, source: str, files: ExitStack) -> IO[bytes]:
        file: IO[bytes] = sys.stdin.buffer
        if source != "-":
            try:
                file = files.enter_context(Path(source).open("rb"))  # noqa: SIM115
            except OSError as error:
                raise SetupError(
                    f"cannot read {source}: {error.strerror}", "check the path and its permissions"
                ) from None
            if file.seekable():
                self._path = source
                return file
        copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)  # a pipe can be read only once
        return copy

    def _stamp(self) -> tuple[int, ...] | None:
        """Differs once the file has been written to, replaced or removed."""
        if self._path is None:
            return None
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._stamp() != self._first_stamp:
            raise SetupError(
                f"{self.name} changed during the run",
                "restore it to resume, or choose another --output",
            )


class Results:
    """The output. Opening it raises SetupError, and changes nothing, if it holds anything else."""

    def __init__(self, path: Path, requests: Requests, files: ExitStack) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file", "name one, or leave out --output")
        self._path = Path(os.path.realpath(path))
        self._part_path = self._path.with_name(self._path.name + ".part")
        self._requests = requests
        self._files = files
        self.file = self._open_locked(self._path)
        self._survey()
        if self._part_path.exists():  # a run was killed in `retry_unanswered`
            part = self._open_locked(self._part_path)
            newer = sum(1 for _ in self._checked_results(part, self._part_path))
            self._replace_by(part, newer)
            self._survey()

    def retry_unanswered(self, send: Send) -> None:
        """Send each refused or failed line again, and put its new result in the old one's place."""
        if self.answered == self.count:
            return
        part = self._open_locked(self._part_path)
        try:
            shutil.copymode(self._path, self._part_path)
            fresh = send(self._unanswered())
            self.file.seek(0)
            for result in self.file:
                part.write(result if _is_answer(result) else next(fresh))
                part.flush()
        finally:
            part.seek(0)
            self._replace_by(part, newer=sum(1 for _ in part))

    def _unanswered(self) -> Iterator[Line]:
        with self._path.open("rb") as results:
            for line, result in zip(self._requests, results, strict=False):
                if not _is_answer(result):
                    yield line

    def _replace_by(self, part: IO[bytes], newer: int) -> None:
        """`part` holds newer results for the first lines. The rest are carried over."""
        self.file.seek(0)
        part.writelines(islice(self.file, newer, None))
        part.flush()
        os.fsync(part.fileno())
        self._part_path.replace(self._path)
        self.file = part

    def _survey(self) -> None:
        self.count = 0
        self.answered = 0
        self.revision: str | None = None
        self.without_revision = 0
        for result in self._checked_results(self.file, self._path):
            self.count += 1
            if result["status"] != 200:
                continue
            self.answered += 1
            if revision := revision_of(result["reply"]):
                self.revision = revision
            else:
                self.without_revision += 1

    def _checked_results(self, file: IO[bytes], path: Path) -> Iterator[dict[str, Any]]:
        """Check each result against its request. A half-written last one is removed."""
        file.seek(0)
        heads = (self._requests.result_head(line.number) for line in self._requests)
        whole_bytes = 0
        for index, text in enumerate(file, 1):
            head = next(heads, None)
            if head and not text.endswith(b"\n") and head.startswith(text[: len(head)]):
                file.truncate(whole_bytes)
                return
            result = _parse(text)
            if not (head and text.startswith(head) and result):
                raise SetupError(
                    f"line {index} of {path} is not a result of {self._requests.name} as that is "
                    "now, so nothing was sent or overwritten",
                    "restore the input, or choose another --output",
                )
            whole_bytes += len(text)
            yield result

    def _open_locked(self, path: Path) -> IO[bytes]:
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another run is writing {self._path}", "wait for it, or choose another --output"
            ) from None
        return file


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(text)
    except ValueError:
        return None
    match result:
        case {"status": int(), "reply": dict()}:
            return dict(result)
    return None


def _is_answer(text: bytes) -> bool:
    return bool(json.loads(text)["status"] == 200)
