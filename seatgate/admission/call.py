"""What admission hands to the backend. The queue takes only a `Call`, so nothing uncounted reaches the model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Tokenize = Callable[[str], list[int]]
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def to_json(value: object) -> bytes:
    # Copied, because `encode` allots room for the worst case, and a queue of such leftovers fragments the heap.
    return bytes(memoryview(_encode(value).encode()))


def comma_separated(ids: Sequence[int]) -> bytes:
    return to_json(list(ids))[1:-1]


class Overlong(Exception):
    """A text is too long to be worth counting to its end."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class Size(NamedTuple):
    """The tokens of one upstream call."""

    largest: int  # its longest prompt
    total: int  # as the shim bills it: the common prefix once, plus each prompt's remainder
    shared: int  # that common prefix; 0 for one question
    work: (
        int  # its weight in the queue: unlike `total`, a question that is asked twice counts twice
    )


class Frame(NamedTuple):
    """What the template puts around the state, up to the seam: the start of the first line after the state."""

    before: str
    after: str


@dataclass(frozen=True, eq=False)
class Prompts:
    """A request's prompts. A prompt is the head and one tail; its ids are `head_ids` and then that tail's.

    While the request waits, its state is held once, in the form that the shim is sent.
    """

    frame: Frame
    state_json: bytes
    head_ids: Sequence[int]  # empty for a single question, whose tail has all the ids
    tails: dict[str, Sequence[int]]  # the shortest first

    @cached_property
    def head(self) -> str:
        return f"{self.frame.before}{json.loads(self.state_json)}{self.frame.after}"

    @cached_property
    def head_json(self) -> bytes:
        """The head's ids, each followed by a comma: written once, then relayed twice for every question."""
        return comma_separated(self.head_ids) + b"," if self.head_ids else b""

    @property
    def tail_bytes(self) -> int:
        """What the questions take in memory. A single question's ids are mostly its state's, and are left out."""
        return (
            sum(len(tail) + 4 * len(ids) for tail, ids in self.tails.items())
            if self.head_ids
            else 0
        )

    @property
    def state_span(self) -> tuple[int, int]:
        return len(self.frame.before), len(self.head) - len(self.frame.after)

    def is_state(self, text: str) -> bool:
        start, end = self.state_span
        return len(text) == end - start and self.head.startswith(text, start)

    def tail_ids(self, prompt: str) -> Sequence[int] | None:
        """None unless `prompt` is one of ours, character for character."""
        return self.tails.get(prompt[len(self.head) :]) if prompt.startswith(self.head) else None

    def whole(self, tail: str) -> tuple[str, list[int]]:
        return self.head + tail, [*self.head_ids, *self.tails[tail]]


@dataclass(frozen=True, eq=False)
class Call:
    """One admitted request to a shim. Its body is kept in two parts so that a request's calls share one state."""

    state_json: bytes
    rest_json: bytes  # an object with the other fields
    question_ids: tuple[str, ...]
    size: Size
    prompts: Prompts | None  # None when each prompt was tokenized whole and its ids were not kept

    def body(self) -> bytes:
        return b'{"state":%s,%s' % (self.state_json, self.rest_json[1:])
