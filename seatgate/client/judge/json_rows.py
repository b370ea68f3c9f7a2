"""Reading records from JSON Lines or from one JSON array, with only a few in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from seatgate.errors import SetupError
from seatgate.wire import json_text

CHUNK_CHARACTERS = 1 << 16
MAX_ITEM_CHARACTERS = 64 << 20  # bounds how far the end of a broken item is looked for
_BLANKS = re.compile(r"\s*")
_ITEM_END = re.compile(r"\s*([,\]])")


def read_lines(file: TextIO) -> Iterator[tuple[int, object]]:
    """Each line's number and value."""
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            # Joined files keep each one's byte order mark.
            yield number, json_text.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            remedy = "write one whole record on each line, or one array of them in a .json file"
            raise _invalid(f"line {number}", error, remedy) from None


def is_array(file: TextIO) -> bool:
    start = file.read(CHUNK_CHARACTERS)
    file.seek(0)
    return start.lstrip().startswith("[")


def read_array(file: TextIO) -> Iterator[tuple[int, object]]:
    """Each item's number and value, from a file for which `is_array` holds."""
    text = file.read(CHUNK_CHARACTERS)
    position = text.index("[") + 1
    if text[position:].strip() == "]":
        return
    number = 1
    separator = ","
    try:
        while separator == ",":
            try:
                item, separator, position = _next_item(text, position)
            except ValueError:
                # The item may only be cut off at the end of what has been read so far.
                text = text[position:]
                position = 0
                more = file.read(max(len(text), CHUNK_CHARACTERS))
                if not more or len(text) > MAX_ITEM_CHARACTERS:
                    raise
                text += more
                continue
            yield number, json_text.loads(item)
            number += 1
    except UnicodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise _invalid(f"item {number} of the array", error, "correct it") from None
    if (text[position:] + file.read(CHUNK_CHARACTERS)).strip():
        raise SetupError(
            "more follows the end of its array",
            "keep one array, or name the file .jsonl if each line is a record",
        )


def _next_item(text: str, position: int) -> tuple[str, str, int]:
    """The item at `position`, the comma or bracket after it, and where the next one starts."""
    blanks = _BLANKS.match(text, position)
    assert blanks
    _, end = json.JSONDecoder().raw_decode(text, blanks.end())
    after = _ITEM_END.match(text, end)
    if not after:
        raise ValueError("no comma or closing bracket follows it")
    return text[blanks.end() : end], after[1], after.end()


def _invalid(place: str, error: Exception, remedy: str) -> SetupError:
    problem = str(error)
    if isinstance(error, RecursionError):
        problem = "it nests too deeply"
    elif isinstance(error, json.JSONDecodeError):
        nearby = error.doc[error.pos : error.pos + 20].strip()
        problem = f"{error.msg.removesuffix(' at')} at {repr(nearby) if nearby else 'its end'}"
    elif isinstance(error, json_text.NotAllowed):
        problem = error.problem
        remedy = error.remedy
    return SetupError(f"{place} is not valid JSON: {problem}", remedy)
