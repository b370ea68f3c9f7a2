"""One run's records, in a temporary SQLite file.

The input is read once, into here. So memory does not grow with the number of records, a mistake
in the last row is found before the first is paid for, and later edits cannot disturb the run.
Values are pickled, which is safe because the file has no name and ends with the process.
"""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from seatgate.client.judge.records import Content, Problem, Record
from seatgate.errors import SetupError

_SCHEMA = """
CREATE TABLE records (id BLOB UNIQUE, digest BLOB, details BLOB);
CREATE TABLE tasks (digest BLOB UNIQUE, content BLOB);
CREATE TABLE problems (digest BLOB PRIMARY KEY, problem BLOB);
"""


class Task(NamedTuple):
    """Content that lacks an answer. Records that read alike share one task."""

    digest: bytes
    content: Content


class Listed(NamedTuple):
    id: str
    kept: list[object]
    digest: bytes
    problem: Problem | None


class Worklist:
    """For the main thread only."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite's name for a private temporary file
        self._db.executescript(_SCHEMA)
        self.task_count = 0

    def close(self) -> None:
        self._db.close()

    def add(self, record: Record) -> None:
        key = record.id.encode(errors="surrogatepass")  # a file name need not be UTF-8
        try:
            details = pickle.dumps((record.place, record.id, record.kept, record.problem))
        except RecursionError:
            cause = f"a kept value in {record.place} nests too deeply"
            raise SetupError(cause, "flatten it, or leave out that --keep") from None
        try:
            self._db.execute("INSERT INTO records VALUES (?, ?, ?)", (key, record.digest, details))
        except sqlite3.IntegrityError:
            earlier = self._db.execute("SELECT details FROM records WHERE id = ?", (key,))
            earlier_place, *_ = pickle.loads(earlier.fetchone()[0])
            raise SetupError(
                f"{earlier_place} and {record.place} have the same id, {record.id[:80]!r}",
                "give each record its own, or choose another column with --id",
            ) from None

    def add_task(self, record: Record) -> None:
        row = (record.digest, pickle.dumps(record.content))
        added = self._db.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", row)
        self.task_count += added.rowcount

    def add_problem(self, digest: bytes, problem: Problem) -> None:
        self._db.execute("INSERT INTO problems VALUES (?, ?)", (digest, pickle.dumps(problem)))

    def tasks(self) -> Iterator[Task]:
        for digest, content in self._db.execute("SELECT * FROM tasks ORDER BY rowid"):
            yield Task(digest, pickle.loads(content))

    def records(self) -> Iterator[Listed]:
        """In the order of the input, each with any problem from reading it or from asking."""
        rows = self._db.execute(
            """SELECT digest, details, problem
            FROM records LEFT JOIN problems USING (digest) ORDER BY records.rowid"""
        )
        for digest, details, asking_problem in rows:
            _, record_id, kept, problem = pickle.loads(details)
            if asking_problem:
                problem = pickle.loads(asking_problem)
            yield Listed(record_id, kept, digest, problem)
