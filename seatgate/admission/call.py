"""What admission hands on. The queue takes only a `Call`, so nothing uncounted is ever sent."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

ENTRY_BYTES = 300  # Python's objects for one question or option, and for its part of the answer

Tokenize = Callable[[str], list[int]]
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def to_json(value: object) -> bytes:
    # `encode` allots room for the worst case, and a queue of such blocks fragments the heap.
    # The copy has the exact size. Half a surrogate pair in an id goes as its JSON escape.
    return bytes(memoryview(_encode(value).encode(errors="backslashreplace")))


def comma_separated(ids: Sequence[int]) -> bytes:
    return to_json(list(ids))[1:-1]


class Overlong(Exception):
    """A text is too long to be worth counting to its end."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class Size(NamedTuple):
    """The tokens of one call."""

    largest: int  # its longest prompt
    total: int  # as the shim bills it: the common prefix once, plus each prompt's remainder
    shared: int  # that common prefix; 0 for one question
    work: int  # what the model must compute: its weight in the queue, in quotas and in budgets


class Frame(NamedTuple):
    """What the prompt template puts around the state, up to the start of the question's line."""

    before: str
    after: str


@dataclass(frozen=True, eq=False)
class Prompts:
    """A request's prompts, as text and as token ids.

    A prompt is the head, which holds the state, followed by one question's tail. While the
    request waits, its state is held once, in the form that the shim is sent.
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
        """The head's ids, each followed by a comma. Written once, and sent for every question."""
        if not self.head_ids:
            return b""
        return comma_separated(self.head_ids) + b","

    @property
    def nbytes(self) -> int:
        """What the tails and all ids take in memory."""
        tails = sum(sys.getsizeof(tail) + sys.getsizeof(ids) for tail, ids in self.tails.items())
        return tails + sys.getsizeof(self.head_ids)

    @property
    def state_span(self) -> tuple[int, int]:
        """Where the state starts and ends in the head."""
        return len(self.frame.before), len(self.head) - len(self.frame.after)

    def is_state(self, text: str) -> bool:
        start, end = self.state_span
        return len(text) == end - start and self.head.startswith(text, start)

    def whole(self, tail: str) -> tuple[str, list[int]]:
        """The text and the ids of the prompt that ends in `tail`."""
        return self.head + tail, [*self.head_ids, *self.tails[tail]]


@dataclass(frozen=True, eq=False)
class Call:
    """One admitted request to a shim.

    Its body is kept in parts, so that a request's calls share one copy of the state and the images.
    """

    state_json: bytes
    rest_json: bytes  # an object with the questions and the other fields
    options: dict[str, tuple[str, ...]]  # each question's option names by its id; none for a noul
    size: Size
    prompts: Prompts | None  # None with images, or when each prompt was tokenized whole
    tails: tuple[str, ...] = ()  # each question's key in `prompts.tails`
    two_way: bool = False  # read bidirectionally, so that nothing is cached
    image_uris: tuple[bytes, ...] = ()  # data URIs, which need no escaping in JSON

    @property
    def images(self) -> int:
        return len(self.image_uris)

    @property
    def question_ids(self) -> tuple[str, ...]:
        return tuple(self.options)

    @property
    def identity(self) -> tuple[bytes, ...]:
        """Equal for calls that send a shim the same bytes."""
        return self.state_json, self.rest_json, *self.image_uris

    @property
    def nbytes(self) -> int:
        """The memory that this call keeps alive, including what it shares with its request."""
        return held_bytes([self])

    def body_parts(self) -> list[bytes]:
        """The body, without a copy of anything large."""
        parts = [b'{"state":', self.state_json]
        if self.image_uris:
            for index, uri in enumerate(self.image_uris):
                parts += [b'","' if index else b',"images":["', uri]
            parts.append(b'"]')
        return [*parts, b"," + self.rest_json[1:]]

    def body(self) -> bytes:
        return b"".join(self.body_parts())


def held_bytes(calls: Sequence[Call]) -> int:
    """The memory that one request's calls keep alive, with room for their answers."""
    first = calls[0]
    held = len(first.state_json) + sum(map(len, first.image_uris))
    if first.prompts:
        held += first.prompts.nbytes
    for call in calls:
        # Ids and option names are also held as strings, at up to four bytes a character.
        names = [*call.options, *chain.from_iterable(call.options.values())]
        held += len(call.rest_json) + ENTRY_BYTES * len(names) + 4 * len("".join(names))
    return held
