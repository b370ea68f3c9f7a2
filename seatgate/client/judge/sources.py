"""Where records come from: a table, JSON, or a folder. Each gives its entries as written."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from seatgate.client.images import IMAGE_SUFFIXES
from seatgate.client.judge import json_rows
from seatgate.client.judge.csv_rows import read_table
from seatgate.errors import SetupError
from seatgate.wire import json_text

MAX_FILE_BYTES = 64 << 20  # of one record in a folder; far more than any request may hold
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")


class Entry(NamedTuple):
    """A row, a JSON value or a file, before its id and state are picked out."""

    place: str  # for messages, such as "line 7"
    value: object = None
    file_name: str | None = None  # set in a folder
    image: Path | None = None  # set where the file is one
    error: SetupError | None = None  # why this one file cannot be read


def read_entries(path: Path, known_names: set[str]) -> Iterator[Entry]:
    """`known_names` are column names in lower case, which help to find a table's header."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            yield from _folder_entries(path, path)
            return
        path.stat()  # a wrong path is the likelier mistake, so it is named first
        if not path.is_file() or suffix not in (*_TABLE_SUFFIXES, *_JSON_SUFFIXES):
            raise SetupError(
                "it is not a kind of file that records are read from",
                "give a .csv, .tsv, .jsonl or .json file, or a folder",
            )
        # Every kind of line end becomes \n, so saving a file on another system changes no record.
        with path.open(encoding="utf-8-sig") as file:
            if suffix in _JSON_SUFFIXES:
                yield from _json_entries(file, suffix)
            else:
                yield from _table_entries(file, suffix, known_names)
    except OSError as error:
        raise SetupError(
            f"cannot read {error.filename or 'it'}: {error.strerror}",
            "check the path and its permissions",
        ) from None
    except UnicodeError:
        raise SetupError(
            "it is not UTF-8", 'save it as UTF-8, which spreadsheets call "CSV UTF-8"'
        ) from None


def _table_entries(file: TextIO, suffix: str, known_names: set[str]) -> Iterator[Entry]:
    for line, cells in read_table(file, known_names):
        if suffix == ".txt" and len(cells) == 1:
            raise SetupError(
                "it is not a table, so its first line may be a record or a header",
                "name it .csv and give it a header row, or put each record in a file of a folder",
            )
        yield Entry(f"line {line}", cells)


def _json_entries(file: TextIO, suffix: str) -> Iterator[Entry]:
    if suffix == ".json" and json_rows.is_array(file):
        for number, value in json_rows.read_array(file):
            yield Entry(f"item {number}", value)
        return
    count = 0
    value = None
    for line, value in json_rows.read_lines(file):
        count += 1
        yield Entry(f"line {line}", value)
    if count == 1 and (suffix == ".json" or isinstance(value, list)):
        raise SetupError(
            "it holds one JSON value, which may be one record or hold many",
            "save the records as one array in a .json file",
        )


def _folder_entries(folder: Path, top: Path) -> Iterator[Entry]:
    for name in sorted(path.name for path in folder.iterdir()):
        if name.startswith(".") or name.lower() in _SYSTEM_FILES:
            continue
        path = folder / name
        if path.is_dir() and not path.is_symlink():  # a link could lead in a circle
            yield from _folder_entries(path, top)
            continue
        file_name = path.relative_to(top).as_posix()
        if path.suffix.lower() in IMAGE_SUFFIXES:
            yield Entry(file_name, "", file_name, image=path)
            continue
        try:
            yield Entry(file_name, _file_content(path), file_name)
        except SetupError as error:
            yield Entry(file_name, None, file_name, error=error)


def _file_content(path: Path) -> object:
    if not path.is_file():
        raise SetupError(f"{path} is not a regular file", "move it out of the folder")
    unusable = SetupError(
        f"{path} is neither UTF-8 text nor an image that can be judged",
        "convert it to UTF-8 text, PNG or JPEG",
    )
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SetupError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB", "split it")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}", "check its permissions") from None
    except UnicodeError:
        raise unusable from None
    if "\0" in text or text.startswith("%PDF-"):
        raise unusable
    if path.suffix.lower() != ".json":
        return text.rstrip("\n")
    try:
        return json_text.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}", "correct it") from None
