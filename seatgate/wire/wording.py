"""A request's words as the model will read them.

The shim is sent only strings, so it has nothing to render or to look into. Apart from the labels
that stand for images, a caller's text changes in two ways, and both are counted:

- A marker such as <|im_end|> would become a control token and could forge a chat turn. With a
  backslash before each bar, it is plain text.
- Half of a surrogate pair, as left by cutting an emoji in two, cannot be tokenized. It becomes
  U+FFFD.
"""

import re
from typing import Any

from seatgate.errors import Place, invalid
from seatgate.wire.image_data import DATA_URI
from seatgate.wire.images import ImageFinder
from seatgate.wire.json_text import Json, dumps, escape_non_ascii

_MARKER = re.compile(r"<\|([A-Za-z0-9_]++)\|>")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Wording:
    """Prepares one request's text, and remembers what it changed."""

    def __init__(self, images: ImageFinder) -> None:
        self._images = images
        self.escaped_markers = 0
        self.replaced_characters = 0

    def clean(self, text: str) -> str:
        if "<|" in text:
            text, count = _MARKER.subn(r"<\\|\1\\|>", text)
            self.escaped_markers += count
        if not text.isascii():
            try:
                text.encode()  # much faster than searching
            except UnicodeError:
                text, count = _SURROGATE.subn("\ufffd", text)
                self.replaced_characters += count
        return text

    def unlike_an_image(self, state: str) -> str:
        """A shim that reads images takes any state that starts like a data URI for one."""
        if not DATA_URI.match(state):
            return state
        self.escaped_markers += 1
        return state.replace("/", "\\/", 1)

    def question(self, question: Json, place: Place) -> tuple[Json, dict[str, str]]:
        """A checked question in strings alone, and what its answer must have changed back."""
        if self._is_plain(question):
            return question, {}
        worded = dict(question)
        originals: dict[str, str] = {}
        if "instructions" in question:
            worded["instructions"] = self._instructions(question["instructions"], place)
        criteria = question.get("criteria")
        place = (*place, "criteria")
        if isinstance(criteria, list):
            worded["criteria"] = []
            for index, level in enumerate(criteria):
                labelled = self._labelled(level, (*place, index))
                worded["criteria"].append(self.clean(labelled))
                if worded["criteria"][-1] != labelled:
                    originals[str(index)] = labelled
        elif criteria:
            worded["criteria"] = self._options(criteria, place, originals)
        return worded, originals

    def _is_plain(self, question: Json) -> bool:
        """Nearly every question is plain strings, which one look at all of them together shows."""
        criteria = question.get("criteria", ())
        descriptions = criteria.values() if isinstance(criteria, dict) else ()
        try:
            text = " ".join([question.get("instructions", ""), *criteria, *descriptions])
            text.encode()
        except (TypeError, UnicodeError):  # not all strings, or half an emoji
            return False
        return "<|" not in text and not self._images.may_change(text)

    def _instructions(self, value: Any, place: Place) -> str:
        """Structured instructions are laid out as the vendor's renderer lays them out."""
        value = self._images.lift(value, (*place, "instructions"))
        if isinstance(value, str):
            return self.clean(value)
        return escape_non_ascii(self.clean(dumps(value, indented=True)))

    def _options(self, criteria: Json, place: Place, originals: dict[str, str]) -> Json:
        options: Json = {}
        for name, description in criteria.items():
            at = (*place, name)
            shown = self.clean(self._images.lift(name, at))
            if shown in options:
                raise invalid(at, "the model would read two options under one name", "rename one")
            if shown != name:
                originals[shown] = name
            if description is not None:
                description = self.clean(self._labelled(description, at))
            options[shown] = description
        return options

    def _labelled(self, description: Any, place: Place) -> str:
        description = self._images.lift(description, place)
        return description if isinstance(description, str) else dumps(description, spaced=True)


def restore(answer: Json, originals: dict[str, str]) -> Json:
    """An answer with its option names or its levels as the caller sent them."""
    if answer.get("type") == "score":
        return answer | {"legend": answer.get("legend", {}) | originals}
    probabilities = {
        originals.get(name, name): probability
        for name, probability in answer["probabilities"].items()
    }
    choice = originals.get(answer["choice"], answer["choice"])
    return answer | {"choice": choice, "probabilities": probabilities}
