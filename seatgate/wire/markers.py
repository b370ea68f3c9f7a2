"""Markers shaped <|name|>. The shim escapes nothing, so one could forge a chat turn."""

import re

from seatgate.errors import Place, invalid
from seatgate.wire.decode import find, holds_text

_MARKER = re.compile(r"<\|([^\s<>|]++)\|>")


def escape_markers(state: str) -> tuple[str, int]:
    """With a backslash before each bar, the model reads a marker as text."""
    return _MARKER.subn(r"<\\|\1\\|>", state)


def refuse_markers(question: object, place: Place) -> None:
    """A question is not rewritten, since its option names come back in the answer."""
    if "<|" not in repr(question):
        return
    inner = find(question, lambda value: holds_text(value, _MARKER))
    if inner is not None:
        raise invalid(
            (*place, *inner),
            "a question or option cannot hold a marker shaped <|name|>",
            "reword it",
        )
