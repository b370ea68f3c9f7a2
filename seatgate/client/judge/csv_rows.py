"""Reading a table as spreadsheets and people save it.

The separator and the header row are worked out from the first rows. Where two readings are
possible, or a row does not fit the header, the file is refused: a misread record would be judged
without anybody noticing.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TextIO

from seatgate.errors import SetupError

SEPARATORS = (",", ";", "\t", "|")
SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
MAX_CELL_CHARACTERS = 64 << 20  # bounds what a quote that is never closed can swallow
_DECLARATION = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)  # as Excel reads it
_QUOTING = 'put a cell that holds a separator, a quote or a line break in quotes, with " as ""'


class Row(NamedTuple):
    line: int  # where it starts
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip()]


@dataclass(frozen=True)
class Layout:
    """One way to read the file."""

    separator: str
    above: list[Row]  # titles
    header: Row
    below: list[Row]  # the first few
    is_named: bool  # the header has a column that is known by name

    @property
    def has_columns(self) -> bool:
        return len(self.header.cells) > 1

    @property
    def rank(self) -> tuple[int, ...]:
        """Higher for the likelier reading."""
        fits = _same_width([self.header, *self.below])
        is_plain = self.has_columns and fits and not self.above
        return is_plain, self.is_named and fits, self.has_columns, fits, -self.header.line


def read_table(file: TextIO, known_names: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column. `known_names` are in lower case."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    layout = _find_layout(file, known_names)
    header = layout.header
    columns = _columns(header)
    unnamed = [index for index, cell in enumerate(header.cells) if not cell.strip()]
    # People who type `id, text` also type `1, "a, b"`.
    spaced = layout.has_columns and all(cell.startswith(" ") for cell in header.cells[1:])
    for row in _rows(file, layout.separator, strict=True, spaced=spaced):
        if row.line <= header.line:
            continue
        if layout.has_columns and row.cells == header.cells:
            continue  # files that were joined repeat their header
        _check_fit(row, header, unnamed)
        if layout.separator == "\t" and layout.has_columns:
            _check_not_merged(row)
        yield row.line, {name: row.cells[index] for name, index in columns.items()}


def _rows(file: TextIO, separator: str, *, strict: bool, spaced: bool = False) -> Iterator[Row]:
    """The rows that are not empty."""
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, strict=strict, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise SetupError(f"line {line} has a stray or unclosed quote ({error})", _QUOTING) from None


def _find_layout(file: TextIO, known_names: set[str]) -> Layout:
    declared = _DECLARATION.fullmatch(file.readline())
    layouts = []
    for separator in [declared[1]] if declared else SEPARATORS:
        rows = _rows(file, separator, strict=False)
        sample = list(islice(rows, 1 if declared else 0, SAMPLE_ROWS))
        if not sample:
            raise SetupError("it is empty", "add a header row and the records")
        layouts.append(_layout(separator, sample, known_names))
    chosen = max(layouts, key=lambda layout: layout.rank)
    for other in layouts:
        if other is not chosen and other.rank == chosen.rank and other.has_columns:
            raise SetupError(
                f"its separator could be {chosen.separator!r} or {other.separator!r}",
                "say which in a first line such as sep=;",
            )
    if rival := _rival_header(chosen, layouts):
        first, second = sorted([chosen.header.line, rival.line])
        raise SetupError(
            f"its header could be line {first} or line {second}",
            "remove any title above the header, or name the columns to read with --state",
        )
    if _starts_with_a_record(chosen):
        raise SetupError(
            f"line {chosen.header.line} looks like a record",
            "add a header row that names the columns",
        )
    return chosen


def _starts_with_a_record(layout: Layout) -> bool:
    """A column of numbers is not named by a number."""
    first_cells = [row.cells[0].strip() for row in (layout.header, *layout.below[:1])]
    return not layout.is_named and all(cell.isdecimal() for cell in first_cells)


def _layout(separator: str, sample: list[Row], known_names: set[str]) -> Layout:
    named = [
        index
        for index, row in enumerate(sample[:MAX_TITLE_ROWS])
        if any(cell.strip().casefold() in known_names for cell in row.cells)
    ]
    start = named[0] if named else _title_rows(sample)
    return Layout(separator, sample[:start], sample[start], sample[start + 1 :], bool(named))


def _rival_header(chosen: Layout, layouts: list[Layout]) -> Row | None:
    """Another row that could as well be the header."""
    # What was taken for the header may be a record that says "id", below the true header.
    if chosen.has_columns or chosen.header.cells[0].strip().casefold() == "id":
        for row in chosen.above:
            if row.filled[-1] >= chosen.header.filled[-1]:
                return row
    # What was taken for titles may be a header and records, if later records look the same.
    later_shapes = [row.filled for row in chosen.below]
    if chosen.above and not chosen.is_named and chosen.above[0].filled in later_shapes:
        return chosen.above[0]
    if chosen.is_named or chosen.has_columns or len(chosen.below) < 2:
        return None
    # What was taken for a single column's name may be a title.
    first, second = chosen.below[:2]
    if first.line > chosen.header.line + 1 and second.line == first.line + 1:
        return first
    for layout in layouts:
        widths = Counter(len(row.cells) for row in layout.below if len(row.cells) > 1)
        for row in layout.below:
            if widths[len(row.cells)] > len(layout.below) / 2:
                return row  # most rows split alike at this separator
    return None


def _same_width(rows: list[Row]) -> bool:
    return all(len(row.cells) == len(rows[0].cells) for row in rows)


def _title_rows(sample: list[Row]) -> int:
    """How many rows stand above a header that no known name identifies.

    A title has one cell, at the table's left edge. A spreadsheet pads it with separators, and a
    person leaves an empty line below it. With neither, it is the header of a single column.
    """
    left_edge = min(row.filled[0] for row in sample)
    for index, row in enumerate(sample[:MAX_TITLE_ROWS]):
        if row.filled == [left_edge]:
            continue
        if index == 0:
            return 0
        above = sample[index - 1]
        is_set_apart = len(above.cells) > 1 or row.line > above.line + 1
        return index if is_set_apart and _same_width(sample[index : index + 2]) else 0
    return 0


def _columns(header: Row) -> dict[str, int]:
    """Each name's place in a row."""
    columns: dict[str, int] = {}
    for index in header.filled:
        name = header.cells[index].strip()
        if "\0" in name:
            raise SetupError("it is not UTF-8", "save it as CSV UTF-8")
        if name in columns:
            raise SetupError(
                f"the header in line {header.line} names the column {name[:80]!r} twice",
                "rename one",
            )
        columns[name] = index
    return columns


def _check_not_merged(row: Row) -> None:
    """Many programs write tabs without quoting, so a quote in the text can swallow later rows."""
    tabs_in_a_row = len(row.cells) - 1
    for cell in row.cells:
        line_breaks = cell.count("\n")
        indented = "\n\t" in cell  # as code is, and rows are not
        if line_breaks and not indented and cell.count("\t") == line_breaks * tabs_in_a_row:
            raise SetupError(
                f"the quote in line {row.line} may be text, or may join {line_breaks + 1} lines",
                "save the table as CSV or JSONL",
            )


def _check_fit(row: Row, header: Row, unnamed: list[int]) -> None:
    width = len(header.cells)
    is_short = len(row.cells) <= header.filled[-1]
    if is_short or any(cell.strip() for cell in row.cells[width:]):
        raise SetupError(
            f"line {row.line} has {len(row.cells)} cells, and the header in line {header.line} "
            f"has {width}",
            f"remove any title or footer, or {_QUOTING}",
        )
    for index in unnamed:
        cell = row.cells[index].strip() if index < len(row.cells) else ""
        is_row_number = index == 0 and cell.isdecimal()  # as pandas and R write them
        if cell and not is_row_number:
            raise SetupError(
                f"line {row.line} has text in column {index + 1}, which the header in line "
                f"{header.line} does not name",
                "name that column, or remove any title above the header",
            )
