"""Control markers shaped <|name|>. The shim escapes nothing, so one in a caller's text could forge a chat turn."""

import re

from seatgate.errors import Place, invalid
from seatgate.wire.decode import find, holds_text

_MARKER = re.compile(r"<\|([^\s<>|]++)\|>")


def escape_markers(state: str) -> tuple[str, int]:
    """A record may quote markers innocently. With a backslash before each bar, the model reads them as text."""
    return _MARKER.subn(r"<\\|\1\\|>", state)


def refuse_markers(question: object, place: Place) -> None:
    """A question is the caller's own wording, and its option names come back in the answer, so it is not rewritten."""
    if (
        "<|" in repr(question)
        and (inner := find(question, lambda value: holds_text(value, _MARKER))) is not None
    ):
        raise invalid(
            (*place, *inner), "a question or option cannot hold a marker shaped <|name|>; reword it"
        )
