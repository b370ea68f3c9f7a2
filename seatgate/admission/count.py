"""Counting a request exactly, with the state tokenized once.

All prompts of a request share a head (system text and state) and differ in a tail, which starts at the template's
`question:` line. That seam is a token boundary, so a prompt's ids are the head's followed by its tail's. One text goes
to /tokenize: one prompt whole, then every tail, joined by a single-token marker that no caller's text can hold. The
whole prompt must end in its own tail's ids, which checks the seam and yields the head. Failing that, each prompt is
tokenized whole: slow, never wrong.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seatgate.admission.call import Overlong, Prompts, Size, Tokenize, to_json
from seatgate.admission.renderer import Renderer, Unrenderable
from seatgate.errors import Place, invalid

JOINER = "<|endoftext|>"
MIN_TEXT_BYTES = (
    500_000  # the most that one /tokenize call is sent: over three times the usual cap, as prose
)
BYTES_PER_CAP_TOKEN = 15
EXACT_UP_TO_CAPS = 3
CUT_MARGIN = 256  # tokens near the end of a cut text may differ from the whole text's


@dataclass(frozen=True)
class Count:
    sizes: list[Size]  # for each call
    lower_bound: bool = False  # counting stopped early, and the request is too long
    prompts: Prompts | None = None


def common_length(first: Sequence[Any], second: Sequence[Any], limit: int) -> int:
    """The length of the common prefix, up to `limit`. Bisects, so that the comparing is done on whole slices."""
    low, high = 0, min(limit, len(second))
    middle = high
    while low < high:
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def measure(tails: Iterable[Sequence[Any]], head: int) -> Iterator[Size]:
    """The size of a call so far, after each of its tails. It never shrinks, so each is a lower bound of the last."""
    first: Sequence[Any] = ()
    longest = summed = common = 0
    for index, tail in enumerate(tails):
        if index == 0:
            first, common = tail, len(tail)
        else:
            common = common_length(first, tail, common)
        longest, summed = max(longest, len(tail)), summed + len(tail)
        yield Size(
            head + longest,
            head + summed - index * common,
            head + common if index else 0,
            head + summed,
        )


def _size(tails: list[Sequence[Any]], head: int) -> Size:
    return [Size(0, 0, 0, 0), *measure(tails, head)][-1]


class TokenCounter:
    """Counts one request. `joiner_id` is None where the seam cannot be used."""

    def __init__(
        self, renderer: Renderer, tokenize: Tokenize, cap: int, joiner_id: int | None
    ) -> None:
        self._renderer, self._tokenize, self._cap, self._joiner_id = (
            renderer,
            tokenize,
            cap,
            joiner_id,
        )
        self._budget = max(MIN_TEXT_BYTES, BYTES_PER_CAP_TOKEN * cap)

    def count(
        self, state: str, calls: list[dict[str, Any]], place_of: Callable[[int, str], Place]
    ) -> Count:
        tails: list[list[Any]] = [[] for _ in calls]
        for index, questions in enumerate(calls):
            for name, question in questions.items():
                try:
                    tails[index].append(self._renderer.tail(question))
                except Unrenderable as problem:
                    raise invalid(place_of(index, name), str(problem)) from None
        try:
            return self._by_seam(state, next(iter(calls[0].values())), tails) or self._each_whole(
                state, calls
            )
        except Overlong as overlong:
            return Count([Size(overlong.at_least, overlong.at_least, 0, 0)], lower_bound=True)

    def _by_seam(self, state: str, first_question: object, calls: list[list[Any]]) -> Count | None:
        """None unless both the renderer, given the real state, and the tokenizer confirm the seam."""
        frame = self._renderer.frame
        if frame is None or self._joiner_id is None or any(None in call for call in calls):
            return None
        head = frame.before + state + frame.after
        if self._renderer.prompt(state, first_question) != head + calls[0][0]:
            return None
        tails = sorted(dict.fromkeys(tail for call in calls for tail in call), key=len)
        texts = [head + tails[0], *tails]
        if len(calls) == len(calls[0]) == 1:  # one question needs no seam
            only = array("I", self._alone(texts[0]))
            return Count(
                [_size([only], 0)], prompts=Prompts(frame, to_json(state), (), {tails[0]: only})
            )
        batches = self._batches(texts)
        # Far past the cap, the exact figure is not worth the tokenizer's time. Much text alone does not show that, as
        # it may be one rubric many times over; much text that the questions do not share does.
        give_up_above = EXACT_UP_TO_CAPS * self._cap
        if len(batches) > 1 and self._unshared_bytes(head, calls) > self._budget:
            give_up_above = self._cap
        counted: list[Sequence[int]] = []
        for batch in batches:
            if (pieces := tokenize_together(batch, self._tokenize, self._joiner_id)) is None:
                return None
            counted += pieces
            whole, ids = counted[0], dict(zip(tails, counted[1:], strict=False))
            seam = len(whole) - len(ids.get(tails[0], ()))
            if ids and (seam < 0 or whole[seam:] != ids[tails[0]]):
                return None
            sizes = [_size([ids[tail] for tail in call if tail in ids], seam) for call in calls]
            at_least = sizes if ids else [_size([whole], 0)]
            if len(ids) < len(tails) and any(size.total > give_up_above for size in at_least):
                return Count(at_least, lower_bound=True)
        return Count(sizes, prompts=Prompts(frame, to_json(state), whole[:seam], ids))

    def _each_whole(self, state: str, calls: list[dict[str, Any]]) -> Count:
        sizes: list[Size] = []
        for questions in calls:
            prompts = (self._renderer.prompt(state, question) for question in questions.values())
            for done, size in enumerate(measure(map(self._alone, prompts), 0), 1):
                if size.total > EXACT_UP_TO_CAPS * self._cap and (
                    done < len(questions) or len(sizes) + 1 < len(calls)
                ):
                    return Count([*sizes, size], lower_bound=True)
            sizes.append(size)
        return Count(sizes)

    @staticmethod
    def _unshared_bytes(head: str, calls: list[list[Any]]) -> int:
        return len(head.encode()) + sum(
            _size([tail.encode() for tail in call], 0).total for call in calls
        )

    def _batches(self, texts: list[str]) -> list[list[str]]:
        """Group texts into /tokenize calls. A huge one is screened before anything else is sent."""
        batches: list[list[str]] = []
        room = 0
        for text in texts:
            size = self._screen(text) + len(JOINER)
            if size > room:
                batches.append([])
                room = self._budget
            batches[-1].append(text)
            room -= size
        return batches

    def _screen(self, text: str) -> int:
        """The text's size in bytes, unless a first part of it is already over the cap."""
        data, part = text.encode(), self._budget
        while part < len(data):
            at_least = len(self._tokenize(data[:part].decode(errors="ignore"))) - CUT_MARGIN
            if at_least > self._cap:
                raise Overlong(at_least)
            part *= 2
        return len(data)

    def _alone(self, text: str) -> list[int]:
        self._screen(text)
        return self._tokenize(text)


def tokenize_together(
    texts: list[str], tokenize: Tokenize, joiner_id: int
) -> list[Sequence[int]] | None:
    """Each text's ids from one call, or None if the joiner did not separate them."""
    try:
        ids = tokenize(JOINER.join(texts))
    except Overlong:  # vLLM limits one call, which says nothing about any one of the texts
        if len(texts) == 1:
            raise
        half = len(texts) // 2
        first, second = (
            tokenize_together(part, tokenize, joiner_id) for part in (texts[:half], texts[half:])
        )
        return first and second and first + second
    ids.append(joiner_id)
    pieces: list[Sequence[int]] = []
    start = 0
    while start < len(ids):
        end = ids.index(joiner_id, start)
        pieces.append(array("I", ids[start:end]))
        start = end + 1
    return pieces if len(pieces) == len(texts) else None
