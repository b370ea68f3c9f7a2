"""What admission hands to the backend. The queue takes only a `Call`, so nothing uncounted reaches the model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Tokenize = Callable[[str], list[int]]


def as_json(ids: Sequence[int]) -> bytes:
    """With commas between them and no brackets."""
    return json.dumps(list(ids), separators=(",", ":"))[1:-1].encode()


class Overlong(Exception):
    """A text is too long to be worth counting to its end."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class Size(NamedTuple):
    """The tokens of one upstream call."""

    largest: int  # its longest prompt
    total: int  # as the shim bills it: the common prefix once, plus each prompt's remainder
    shared: int  # that common prefix; 0 for one question
    work: int  # its weight in the queue: unlike `total`, a question that is asked twice counts twice


@dataclass(frozen=True, eq=False)
class Prompts:
    """A request's prompts with their token ids. Each prompt is the head followed by one tail.

    They are held as UTF-8, because a single emoji makes a string four bytes wide throughout.
    """

    head: bytes
    head_ids: Sequence[int]
    tails: dict[bytes, Sequence[int]]
    state_span: tuple[int, int]  # the characters that the state takes in each prompt

    def whole(self, tail: bytes | None = None) -> tuple[str, list[int]]:
        """One prompt and its ids; by default the shortest."""
        tail = tail or next(iter(self.tails))
        return (self.head + tail).decode(), [*self.head_ids, *self.tails[tail]]

    def is_state(self, text: str) -> bool:
        start, end = self.state_span
        return len(text) == end - start and (self.head or next(iter(self.tails))).decode().startswith(text, start)

    def tail_ids(self, prompt: bytes) -> Sequence[int] | None:
        """The ids after the head, if `prompt` is one of ours byte for byte."""
        return self.tails.get(prompt[len(self.head) :]) if prompt.startswith(self.head) else None

    @cached_property
    def head_json(self) -> bytes:
        """The head's ids, each followed by a comma: written once, then relayed twice for every question."""
        return as_json(self.head_ids) + b"," if self.head_ids else b""


@dataclass(frozen=True, eq=False)
class Call:
    """One admitted request to a shim. Its body is kept in two parts so that a request's calls share one state."""

    state_part: bytes
    questions_part: bytes
    question_ids: tuple[str, ...]
    size: Size
    prompts: Prompts | None  # None when each prompt was tokenized whole and its ids were not kept
