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
from typing import IO

from seatgate.errors import SetupError
from seatgate.web.client import Response

Line = tuple[int, bytes]  # a request and its line number
Send = Callable[[Iterable[Line]], Iterator[bytes]]  # requests -> their results, in order


def may_pass(status: int) -> bool:
    """Whether the same request could fare better later."""
    return status in (408, 429) or status >= 500


class Requests:
    """Read anew for each pass, so that no more than a line is held."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        self.name = "standard input" if name == "-" else name
        try:
            source: IO[bytes] = sys.stdin.buffer
            if name != "-":
                source = stack.enter_context(open(name, "rb"))  # noqa: SIM115
        except OSError as error:
            raise SetupError(
                f"cannot read {name}: {error.strerror}", "check the path and its permissions"
            ) from None
        if name == "-" or not source.seekable():
            pipe, source = source, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(pipe, source)
        self._text = TextIOWrapper(
            source, "utf-8-sig", "surrogateescape"
        )  # a stray byte spoils only its own line
        digest, self.count, any_object = hashlib.sha256(), 0, False
        for number, body in self:
            digest.update(b"%d %b\n" % (number, body))
            self.count += 1
            any_object = any_object or (body.startswith(b"{") and body.endswith(b"}"))
        if not any_object:
            raise SetupError(
                f"{self.name} holds no request",
                "save it as UTF-8, with one whole JSON object on each line",
            )
        self._digest = digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        for number, text in enumerate(self._text, 1):
            if text.strip():
                yield number, text.removesuffix("\n").encode(errors="surrogateescape")

    def result_head(self, number: int) -> bytes:
        return f'{{"line":{number},"input":"{self._digest}",'.encode()

    def result(self, number: int, response: Response) -> bytes:
        rest = {
            "status": response.status,
            "request_id": response.headers["x-request-id"],
            "reply": response.json(),
        }
        return (
            self.result_head(number) + json.dumps(rest, separators=(",", ":"))[1:].encode() + b"\n"
        )


class Results:
    def __init__(self, path: Path, requests: Requests, stack: ExitStack) -> None:
        """Raises SetupError, with nothing changed, if the file holds anything else."""
        self._path, self._requests, self._stack = Path(os.path.realpath(path)), requests, stack
        self._part = self._path.with_name(self._path.name + ".part")
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file", "name one, or leave out --output")
        self.file = self._open_locked(self._path)
        self._count()
        if self._part.exists():  # a run was killed in `mend`
            self._replace_by(self._open_locked(self._part))

    def mend(self, send: Send) -> None:
        """Retry the lines that failed, and put each new result in the old one's place."""
        if not self.mendable:
            return
        part = self._open_locked(self._part)
        try:
            shutil.copymode(self._path, self._part)
            with self._path.open("rb") as ahead:
                pairs = zip(self._requests, ahead, strict=False)
                fresh = send(line for line, result in pairs if may_pass(_status(result)))
                self.file.seek(0)
                for result in self.file:
                    part.write(next(fresh) if may_pass(_status(result)) else result)
                    part.flush()
        finally:
            self._replace_by(part)

    def _open_locked(self, path: Path) -> IO[bytes]:
        file = self._stack.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another run is writing {self._path}", "wait for it, or choose another --output"
            ) from None
        return file

    def _replace_by(self, part: IO[bytes]) -> None:
        """`part` holds newer results for the first lines. The rest are carried over."""
        newer = sum(1 for _ in self._statuses(part, self._part))
        self.file.seek(0)
        part.writelines(islice(self.file, newer, None))
        part.flush()
        os.fsync(part.fileno())
        self._part.replace(self._path)
        self.file = part
        self._count()

    def _count(self) -> None:
        self.count = self.refused = self.mendable = 0
        for status in self._statuses(self.file, self._path):
            self.count += 1
            self.mendable += may_pass(status)
            self.refused += status != 200 and not may_pass(status)

    def _statuses(self, file: IO[bytes], path: Path) -> Iterator[int]:
        """Checks each result against its request, and drops a half-written last one."""
        file.seek(0)
        heads, whole = (self._requests.result_head(number) for number, _ in self._requests), 0
        for index, result in enumerate(file, 1):
            head = next(heads, None)
            if head and not result.endswith(b"\n") and head.startswith(result[: len(head)]):
                file.truncate(whole)
                return
            if not (head and result.startswith(head) and (status := _status(result))):
                raise SetupError(
                    f"line {index} of {path} is not a result of {self._requests.name} as that is "
                    "now, so nothing was sent or overwritten",
                    "restore the input, or choose another --output",
                )
            whole += len(result)
            yield status


def _status(result: bytes) -> int:
    """0 for what is not a result."""
    try:
        return int(json.loads(result)["status"])
    except (ValueError, LookupError, TypeError):
        return 0
