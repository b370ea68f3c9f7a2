"""One run's records, in a temporary SQLite file.

The input is read once, into here. So memory does not grow with the number of records, a mistake
in the last row is found before the first is paid for, and later edits cannot disturb the run.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seatgate.client.judge.records import Content, Problem, Record
from seatgate.client.remote import json_bytes
from seatgate.errors import SetupError
from seatgate.wire import json_text

_SCHEMA = """
CREATE TABLE records (id BLOB UNIQUE, place BLOB, kept BLOB, digest BLOB, problem TEXT);
CREATE TABLE tasks (digest BLOB UNIQUE, state BLOB, images TEXT);
CREATE TABLE problems (digest BLOB PRIMARY KEY, problem TEXT);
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
        self._db = sqlite3.connect("")  # SQLite's name for a file that no other process can open
        self._db.executescript(_SCHEMA)
        self.task_count = 0

    def close(self) -> None:
        self._db.close()

    def add(self, record: Record) -> None:
        # JSON and bytes, because a file name or a record may hold what is not valid UTF-8.
        record_id = json_bytes(record.id)
        row = (
            record_id,
            os.fsencode(record.place),
            json_bytes(record.kept),
            record.digest,
            json.dumps(record.problem) if record.problem else None,
        )
        try:
            self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            earlier = self._db.execute("SELECT place FROM records WHERE id = ?", (record_id,))
            raise SetupError(
                f"{os.fsdecode(earlier.fetchone()[0])} and {record.place} have the same id, "
                f"{record.id[:80]!r}",
                "give each record its own, or choose another column with --id",
            ) from None

    def add_task(self, record: Record) -> None:
        state, images = record.content
        row = (record.digest, state, json.dumps([str(path) for path in images]))
        added = self._db.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?, ?)", row)
        self.task_count += added.rowcount

    def add_problem(self, digest: bytes, problem: Problem) -> None:
        self._db.execute("INSERT INTO problems VALUES (?, ?)", (digest, json.dumps(problem)))

    def tasks(self) -> Iterator[Task]:
        for digest, state, images in self._db.execute("SELECT * FROM tasks ORDER BY rowid"):
            yield Task(digest, Content(state, [Path(name) for name in json.loads(images)]))

    def records(self) -> Iterator[Listed]:
        """In the order of the input."""
        rows = self._db.execute(
            """SELECT id, kept, digest, coalesce(records.problem, problems.problem)
            FROM records LEFT JOIN problems USING (digest) ORDER BY records.rowid"""
        )
        for record_id, kept, digest, problem in rows:
            yield Listed(
                json.loads(record_id.decode()),
                json_text.loads(kept.decode()),
                digest,
                Problem(*json.loads(problem)) if problem else None,
            )
