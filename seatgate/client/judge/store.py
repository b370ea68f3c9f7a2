"""The answers that have been paid for, in a SQLite file: by revision, record content and prompt.

The file holds no record text. docs/judge.md describes its format, which must stay readable.
"""

import sqlite3
import struct
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from seatgate.client.judge.rubric import Probabilities
from seatgate.errors import SetupError

APPLICATION_ID = int.from_bytes(b"sgJA")
FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE revisions (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE prompts (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE answers (
    revision INTEGER NOT NULL REFERENCES revisions,
    record BLOB NOT NULL,
    prompt INTEGER NOT NULL REFERENCES prompts,
    probabilities BLOB NOT NULL,
    tokens INTEGER NOT NULL,
    PRIMARY KEY (revision, record, prompt)
) WITHOUT ROWID;
CREATE TABLE outputs (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL,
    revision INTEGER NOT NULL REFERENCES revisions
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class NewAnswer(NamedTuple):
    prompt: str  # its identity
    probabilities: Probabilities
    tokens: int  # its share of the request that brought it


class Stored(NamedTuple):
    """What is known of one record."""

    probabilities: dict[str, Probabilities]  # by prompt identity
    tokens: int


@cache
def _doubles(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}d")


class Store:
    """Answers to one rubric's prompts. Any thread may use it, and only one process."""

    def __init__(self, path: Path | None, prompts: Iterable[str]) -> None:
        """With no path, the store starts empty and keeps nothing."""
        self._path = path
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path or ":memory:", timeout=0, check_same_thread=False)
        try:
            self._prepare()
        except BaseException:
            self._db.close()
            raise
        with self._db:
            self._prompt_ids = {name: self._id_of("prompts", name) for name in prompts}
        self._prompt_names = {number: name for name, number in self._prompt_ids.items()}

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def missing(self, revision: str, record: bytes) -> list[str]:
        """The prompts that this revision has not answered about this record."""
        answered = {prompt for (prompt,) in self._select("prompt", revision, record)}
        return [name for name, number in self._prompt_ids.items() if number not in answered]

    def answers(self, revision: str, record: bytes) -> Stored:
        probabilities: dict[str, Probabilities] = {}
        total = 0
        rows = self._select("prompt, probabilities, tokens", revision, record)
        for prompt, packed, tokens in rows:
            if name := self._prompt_names.get(prompt):
                probabilities[name] = _doubles(len(packed) // 8).unpack(packed)
                total += tokens
        return Stored(probabilities, total)

    def save(self, revision: str, record: bytes, answers: list[NewAnswer]) -> None:
        """Once this returns, the answers survive `kill -9`."""
        with self._lock, self._db:
            revision_id = self._id_of("revisions", revision)
            for prompt, probabilities, tokens in answers:
                packed = _doubles(len(probabilities)).pack(*probabilities)
                self._db.execute(
                    "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?)",
                    (revision_id, record, self._prompt_ids[prompt], packed, tokens),
                )

    def revision_before(self, revision: str) -> str | None:
        """The other revision to compare with: that of the latest table, else the latest seen."""
        with self._lock:
            row = self._db.execute(
                """SELECT name FROM revisions LEFT JOIN outputs ON revision = revisions.id
                WHERE name != ? ORDER BY outputs.id DESC, revisions.id DESC""",
                (revision,),
            ).fetchone()
        return row[0] if row else None

    def add_output(self, digest: bytes, revision: str) -> None:
        """Note a table that was written, so that it can be told from one that somebody edited."""
        with self._lock, self._db:
            self._db.execute(
                "INSERT INTO outputs (digest, revision) VALUES (?, ?)",
                (digest, self._id_of("revisions", revision)),
            )

    def has_output(self, digest: bytes) -> bool:
        with self._lock:
            rows = self._db.execute("SELECT 1 FROM outputs WHERE digest = ?", (digest,))
            return bool(rows.fetchall())

    def _prepare(self) -> None:
        # The lock is held until the file is closed. That keeps a second run from paying for the
        # same answers, and lets the write-ahead log work on a network drive.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        try:
            self._db.executescript("BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise SetupError(
                f"another program is using {self._path}", "wait for the other run, or close it"
            ) from None
        if not self._value("SELECT count(*) FROM sqlite_master"):
            self._db.executescript(_SCHEMA)
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise SetupError(f"{self._path} is not a store of answers", "choose another --store")
        version = self._value("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise SetupError(
                f"{self._path} has format {version}, and this seatgate reads {FORMAT_VERSION}",
                "upgrade seatgate",
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")  # no wait for the disk at each answer

    def _value(self, query: str, *parameters: object) -> int:
        return int(self._db.execute(query, parameters).fetchone()[0])

    def _id_of(self, table: str, name: str) -> int:
        self._db.execute(f"INSERT OR IGNORE INTO {table} (name) VALUES (?)", (name,))
        return self._value(f"SELECT id FROM {table} WHERE name = ?", name)

    def _select(self, columns: str, revision: str, record: bytes) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(
                f"""SELECT {columns} FROM answers
                WHERE revision = (SELECT id FROM revisions WHERE name = ?) AND record = ?""",
                (revision, record),
            ).fetchall()
