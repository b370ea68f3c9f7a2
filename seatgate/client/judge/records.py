"""From a row or file to a record: which part is its id, which the model reads, which is kept."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from seatgate.client.images import image_uri
from seatgate.client.judge.sources import Entry, read_entries
from seatgate.client.remote import json_bytes
from seatgate.errors import SetupError
from seatgate.wire import json_text
from seatgate.wire.json_text import Json

MAX_NAMES_SHOWN = 40


@dataclass(frozen=True)
class Selection:
    """The columns that the user named. Letter case does not matter."""

    id: str | None = None
    state: Sequence[str] = ()  # none means all that have no other use
    keep: Sequence[str] = ()
    images: Sequence[str] = ()  # columns that hold the path of an image

    @property
    def names(self) -> list[str]:
        return [*([self.id] if self.id else []), *self.state, *self.keep, *self.images]


class Problem(NamedTuple):
    """Why a record has no answers."""

    status: str  # "refused" or "failed"
    reason: str
    message: str
    tokens_over: int | None = None


class Content(NamedTuple):
    """What the model reads of a record."""

    state: bytes  # as JSON
    images: list[Path]

    def load(self) -> tuple[bytes, list[bytes]]:
        """The digest that its answers are stored under, and its images as data URIs."""
        uris = [image_uri(path) for path in self.images]
        digest = hashlib.sha256(self.state)
        for uri in uris:
            digest.update(b"\n")
            digest.update(uri)
        return digest.digest()[:16], uris


class Record(NamedTuple):
    id: str
    place: str
    kept: list[object]  # one value for each of the selection's `keep`
    content: Content
    digest: bytes
    problem: Problem | None = None  # set if it cannot be sent at all


class RecordReader:
    """Reads a file or folder once. Afterwards, `description` says what was taken from it."""

    def __init__(self, path: Path, selection: Selection) -> None:
        self.path = path
        self._selection = selection
        self._count = 0
        self._id_source = ""
        self._first_place = ""
        self._has_whole_records = False  # some have no fields to choose from
        self._found: set[str] = set()  # of the selection's names
        # These two are ordered sets of field names.
        self._all_fields: dict[str, None] = {}
        self._state_fields: dict[str, None] = {}

    def __iter__(self) -> Iterator[Record]:
        known_names = {name.casefold() for name in ("id", *self._selection.names)}
        try:
            for entry in read_entries(self.path, known_names):
                self._count += 1
                self._first_place = self._first_place or entry.place
                yield self._record(entry)
            self._check_complete()
        except SetupError as error:
            raise SetupError(f"{self.path}: {error.cause}", error.remedy) from None

    def description(self) -> list[str]:
        state = _listing(self._state_fields) or "the whole record"
        if self._state_fields and self._has_whole_records:
            state = f"{state} of records with fields, and other records whole"
        if self._selection.images:
            images = f"the images named in {', '.join(self._selection.images)}"
            state = f"{state}; {images}" if self._state_fields else images
        lines = [
            f"records in {self.path}: {self._count:,}",
            f"  the first: {self._first_place}",
            f"  id: {self._id_source}",
            f"  the model reads: {state}",
        ]
        if self._selection.keep:
            lines.append(f"  copied to the table: {', '.join(self._selection.keep)}")
        return lines

    def _record(self, entry: Entry) -> Record:
        fields: Json = entry.value if isinstance(entry.value, dict) else {}
        _remember(self._all_fields, fields)
        id_field = self._id_field(entry, fields)
        record_id = self._id(entry, fields, id_field)
        kept_fields = [self._field(entry, fields, name) for name in self._selection.keep]
        kept = [None if field is None else fields[field] for field in kept_fields]
        image_fields = [self._field(entry, fields, name) for name in self._selection.images]
        state = self._state(entry, fields, other_uses={id_field, *kept_fields, *image_fields})
        images = [entry.image] if entry.image else self._image_paths(entry, fields, image_fields)
        try:
            content = _content(entry, state, images)
            digest, _ = content.load()
        except SetupError as error:
            problem = Problem("refused", "unreadable", str(error))
            return Record(record_id, entry.place, kept, Content(b"", []), b"", problem)
        if _is_blank(state) and not images:
            problem = Problem("refused", "empty", "it holds nothing for the model to read")
            return Record(record_id, entry.place, kept, content, b"", problem)
        return Record(record_id, entry.place, kept, content, digest)

    def _field(self, entry: Entry, fields: Json, name: str) -> str | None:
        """The field that a name stands for, as this record spells it."""
        matches = [name] if name in fields else _in_any_case(fields, name)
        if len(matches) > 1:
            raise SetupError(
                f"{entry.place} has both {matches[0]!r} and {matches[1]!r}",
                "name the one you mean in its own letter case",
            )
        if not matches:
            return None
        self._found.add(name)
        return matches[0]

    def _id_field(self, entry: Entry, fields: Json) -> str | None:
        if self._selection.id:
            return self._field(entry, fields, self._selection.id)
        if entry.file_name:
            return None
        matches = _in_any_case(fields, "id")
        if len(matches) > 1:
            raise SetupError(
                f"{entry.place} has both {matches[0]!r} and {matches[1]!r}", "choose one with --id"
            )
        return matches[0] if matches else None

    def _id(self, entry: Entry, fields: Json, id_field: str | None) -> str:
        if entry.file_name and id_field is None:
            self._id_source = self._id_source or "the file name"
            return entry.file_name
        source = "the row number" if id_field is None else f"the column {id_field}"
        self._id_source = self._id_source or source
        if not entry.file_name and source.casefold() != self._id_source.casefold():
            raise SetupError(
                f"of the first record and {entry.place}, only one has an id",
                "give every record one, or choose another column with --id",
            )
        if id_field is None:
            return str(self._count)
        value = fields[id_field]
        if _is_blank(value) or isinstance(value, (dict, list)):
            raise SetupError(
                f"{entry.place} has no text or number as its {id_field}",
                "fill it in, or choose another column with --id",
            )
        return value.strip() if isinstance(value, str) else json_text.dumps(value)

    def _state(self, entry: Entry, fields: Json, other_uses: set[str | None]) -> object:
        if not isinstance(entry.value, dict):
            self._has_whole_records = True
            return entry.value
        chosen: set[str | None]
        if self._selection.state:
            chosen = {self._field(entry, fields, name) for name in self._selection.state}
        else:
            chosen = {name for name in fields if name not in other_uses}
        state = {name: value for name, value in fields.items() if name in chosen}
        _remember(self._state_fields, state)
        return state

    def _image_paths(
        self, entry: Entry, fields: Json, image_fields: list[str | None]
    ) -> list[Path]:
        """A path in a record starts at the folder of the file that holds the record."""
        holder = self.path / entry.file_name if entry.file_name else self.path
        paths = []
        for field in image_fields:
            if field is None or _is_blank(fields[field]):
                continue
            value = fields[field]
            if not isinstance(value, str) or not value.strip().isprintable():
                raise SetupError(f"{entry.place} has no file name as its {field}", "correct it")
            paths.append(holder.parent / value.strip().replace("\\", "/"))  # as Windows writes it
        return paths

    def _check_complete(self) -> None:
        if not self._count:
            raise SetupError("it holds no record", "check that it is the right file")
        for name in self._selection.names:
            if name not in self._found:
                raise SetupError(
                    f"no record has a column {name!r}",
                    f"the columns are: {_listing(self._all_fields) or 'none'}",
                )


def _content(entry: Entry, state: object, images: list[Path]) -> Content:
    if entry.error:
        raise entry.error
    try:
        return Content(json_bytes("" if state == {} else state), images)
    except RecursionError:
        raise SetupError("the record nests too deeply", "flatten it") from None


def _in_any_case(fields: Json, name: str) -> list[str]:
    wanted = name.casefold()
    return [field for field in fields if field.casefold() == wanted]


def _is_blank(value: object) -> bool:
    if isinstance(value, dict):
        return all(not isinstance(each, dict) and _is_blank(each) for each in value.values())
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == []


def _remember(names: dict[str, None], fields: Json) -> None:
    if len(names) <= MAX_NAMES_SHOWN:
        names.update(dict.fromkeys(fields))


def _listing(names: dict[str, None]) -> str:
    text = ", ".join(name[:80] for name in names)
    return f"{text}, and maybe more" if len(names) > MAX_NAMES_SHOWN else text
