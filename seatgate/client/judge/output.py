"""The table: its columns, and writing it as CSV or JSON Lines."""

import hashlib
import operator
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from seatgate.client.judge.rubric import Answer, Question
from seatgate.client.judge.store import Store
from seatgate.client.judge.worklist import Listed
from seatgate.errors import SetupError
from seatgate.wire import json_text

SUFFIXES = (".csv", ".jsonl")
_FIRST_COLUMNS = ("id", "status")
_LAST_COLUMNS = ("tokens", "revision", "reason", "tokens_over", "message")
# Where a spreadsheet would start a formula. It may split the file at semicolons or tabs instead of
# commas, and then sees no quotes. Apostrophes are skipped, so that two texts never become one.
_FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=[ "']*[=+\-@])""")
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class Row(NamedTuple):
    record: Listed
    answers: list[Answer | None]  # one for each question
    tokens: int


class Table:
    def __init__(
        self, path: Path, questions: list[Question], kept: Sequence[str], revision: str
    ) -> None:
        self._path = path
        self._questions = questions
        self._revision = revision
        self._answer_columns = [_answer_columns(question) for question in questions]
        answers = [name for names in self._answer_columns for name in names]
        taken = {*_FIRST_COLUMNS, *answers, *_LAST_COLUMNS}
        kept = [f"record.{name}" if name in taken else name for name in kept]
        self._columns = [*_FIRST_COLUMNS, *kept, *answers, *_LAST_COLUMNS]
        name, count = Counter(self._columns).most_common(1)[0]
        if count > 1:
            raise SetupError(
                f"the table would have two columns named {name!r}",
                "give that question another id, or leave out a repeated --keep",
            )

    def check_replaceable(self, store: Store) -> None:
        """Only a table that a run wrote, and that nobody has edited since, may be overwritten."""
        if not self._path.exists():
            return
        if not self._path.is_file():
            raise SetupError(f"{self._path} is not a regular file", "choose another --output")
        if self._path.stat().st_size and not store.has_output(_digest(self._path)):
            raise SetupError(
                f"{self._path} was edited or written by something else, so it is left alone",
                "move or delete it, and run the same command again",
            )

    def write(self, rows: Iterable[Row], store: Store) -> None:
        """The old table stays whole until the new one is."""
        path = Path(os.path.realpath(self._path))
        part = path.with_name(f".{path.name}.part")
        is_csv = self._path.suffix.lower() == ".csv"
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        encoding = "utf-8-sig" if is_csv else "utf-8"
        try:
            with part.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                if path.exists():
                    shutil.copymode(path, part)
                if is_csv:
                    self._write_csv(file, rows)
                else:
                    self._write_json_lines(file, rows)
                file.flush()
                os.fsync(file.fileno())
            store.add_output(_digest(part), self._revision)
            self.check_replaceable(store)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)

    def _write_csv(self, file: TextIO, rows: Iterable[Row]) -> None:
        file.write(_csv_line(self._columns))
        for row in rows:
            # As text, so that a kept number keeps all its digits.
            kept = [_as_text(value) for value in row.record.kept]
            file.write(_csv_line(self._cells(row, kept)))

    def _write_json_lines(self, file: TextIO, rows: Iterable[Row]) -> None:
        for row in rows:
            cells = dict(zip(self._columns, self._cells(row, row.record.kept), strict=True))
            file.write(json_text.dumps(cells) + "\n")

    def _cells(self, row: Row, kept: Sequence[object]) -> list[object]:
        problem = row.record.problem
        cells = [row.record.id, problem.status if problem else "answered", *kept]
        for question, answer, columns in zip(
            self._questions, row.answers, self._answer_columns, strict=True
        ):
            cells += _answer_cells(question, answer) if answer else [None] * len(columns)
        cells += [row.tokens, self._revision]
        if problem:
            return [*cells, problem.reason, problem.tokens_over, problem.message]
        return [*cells, None, None, None]


def _answer_columns(question: Question) -> list[str]:
    columns = [question.id, *(f"{question.id}.{option}" for option in question.prompt.options)]
    if question.reversed_prompt:
        columns.append(f"{question.id}.flipped")
    return columns


def _answer_cells(question: Question, answer: Answer) -> list[object]:
    probabilities, winner, flipped = answer
    if question.is_score:
        expected_level = sum(map(operator.mul, range(len(probabilities)), probabilities))
        return [expected_level, *probabilities]
    if question.reversed_prompt:
        return [question.prompt.options[winner], *probabilities, flipped]
    return [question.prompt.options[winner], *probabilities]


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json_text.dumps(value)


def _csv_line(cells: Sequence[object]) -> str:
    """Not by the csv module, which cannot both quote text and shorten floats."""
    texts = [f"{cell:.9g}" if type(cell) is float else _csv_cell(cell) for cell in cells]
    return ",".join(texts) + "\r\n"


def _csv_cell(value: object) -> str:
    """Text that a spreadsheet will neither split nor run."""
    if value is None:
        return ""
    text = str(value)
    if text.isalnum():
        return text
    if not _PLAIN_NUMBER.fullmatch(text):
        text = _FORMULA_START.sub(r"\1'", text)
    # Quoted even without a comma, because some spreadsheets also split at semicolons and tabs.
    return '"' + text.replace('"', '""') + '"'


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
