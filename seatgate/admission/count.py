"""Counting a request exactly, with the state tokenized once.

All prompts of a request share a head (the system text and the state) and differ in a tail, which
starts at the template's `question:` line. That point, the seam, is a token boundary, so a
prompt's ids are the head's followed by its tail's.

One text goes to /tokenize: one prompt whole, then every tail. They are joined by a marker that is
a single token and that no caller's text can hold. The whole prompt must end in its own tail's
ids, which proves the seam and yields the head's ids. If it does not, each prompt is tokenized
whole, which is slow but never wrong.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seatgate.admission.call import Frame, Overlong, Prompts, Size, Tokenize, to_json
from seatgate.admission.renderer import Renderer, Unrenderable
from seatgate.errors import Place, invalid

JOINER = "<|endoftext|>"
# The most text in one /tokenize call: over three times the cap, as prose.
MIN_BATCH_BYTES = 500_000
BATCH_BYTES_PER_CAP_TOKEN = 15
EXACT_UP_TO_CAPS = 3  # past this many times the cap, a lower bound is enough
CUT_MARGIN = 256  # tokens near the end of a cut text may differ from the whole text's


@dataclass(frozen=True)
class Count:
    sizes: list[Size]  # for each call
    lower_bound: bool = False  # counting stopped early, and the request is too long
    prompts: Prompts | None = None
    tails: Sequence[Sequence[str]] = ()  # of each call's questions, if there are `prompts`


class _NoSeam(Exception):
    """The renderer or the tokenizer does not confirm the seam."""


def common_length(first: Sequence[Any], second: Sequence[Any], limit: int) -> int:
    """The length of the common prefix, up to `limit`. Bisects, since slices compare fast."""
    low = 0
    high = min(limit, len(second))
    middle = high
    while low < high:
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def _running_sizes(tails: Iterable[Sequence[Any]], head: int) -> Iterator[Size]:
    """The size of a call after each of its tails. Each is a lower bound of the last."""
    first: Sequence[Any] = ()
    longest = summed = common = 0
    for earlier, tail in enumerate(tails):
        if earlier:
            common = common_length(first, tail, common)
        else:
            first = tail
            common = len(tail)
        longest = max(longest, len(tail))
        summed += len(tail)
        yield Size(
            largest=head + longest,
            total=head + summed - earlier * common,
            shared=head + common if earlier else 0,
            work=head + summed,
        )


def _size(tails: Iterable[Sequence[Any]], head: int = 0) -> Size:
    sizes = list(_running_sizes(tails, head))
    return sizes[-1] if sizes else Size(0, 0, 0, 0)


class TokenCounter:
    """Counts one request. `joiner_id` is None where the seam cannot be used."""

    def __init__(
        self, renderer: Renderer, tokenize: Tokenize, cap: int, joiner_id: int | None
    ) -> None:
        self._renderer = renderer
        self._tokenize = tokenize
        self._cap = cap
        self._joiner_id = joiner_id
        self._batch_bytes = max(MIN_BATCH_BYTES, BATCH_BYTES_PER_CAP_TOKEN * cap)

    def count(
        self, state: str, calls: list[dict[str, Any]], place_of: Callable[[int, str], Place]
    ) -> Count:
        tails_by_call = self._render_tails(calls, place_of)
        first_question = next(iter(calls[0].values()))
        try:
            try:
                return self._by_seam(state, first_question, tails_by_call)
            except _NoSeam:
                return self._each_whole(state, calls)
        except Overlong as overlong:
            return Count([Size(overlong.at_least, overlong.at_least, 0, 0)], lower_bound=True)

    def _render_tails(
        self, calls: list[dict[str, Any]], place_of: Callable[[int, str], Place]
    ) -> list[list[Any]]:
        """Each question's tail, or None for one that has no seam."""
        tails_by_call = []
        for index, questions in enumerate(calls):
            tails = []
            for name, question in questions.items():
                try:
                    tails.append(self._renderer.tail(question))
                except Unrenderable as problem:
                    raise invalid(place_of(index, name), str(problem)) from None
            tails_by_call.append(tails)
        return tails_by_call

    def _by_seam(self, state: str, first_question: object, calls: list[list[Any]]) -> Count:
        frame = self._renderer.frame
        if frame is None or self._joiner_id is None or any(None in tails for tails in calls):
            raise _NoSeam
        head = frame.before + state + frame.after
        # The tails were rendered around a stand-in, so check one against the real state.
        if self._renderer.prompt(state, first_question) != head + calls[0][0]:
            raise _NoSeam
        if len(calls) == 1 and len(calls[0]) == 1:
            return self._one_question(frame, state, calls[0][0])
        return self._many_questions(frame, state, calls, self._joiner_id)

    def _one_question(self, frame: Frame, state: str, tail: str) -> Count:
        """A lone prompt shares nothing, so its tail is given all of its ids."""
        ids = array("I", self._tokenize_alone(frame.before + state + frame.after + tail))
        return Count(
            [_size([ids])], prompts=Prompts(frame, to_json(state), (), {tail: ids}), tails=[[tail]]
        )

    def _many_questions(
        self, frame: Frame, state: str, calls: list[list[str]], joiner_id: int
    ) -> Count:
        head = frame.before + state + frame.after
        distinct_tails = sorted(dict.fromkeys(tail for tails in calls for tail in tails), key=len)
        shortest = distinct_tails[0]
        batches = self._batches([head + shortest, *distinct_tails])
        give_up_above = self._give_up_above(head, calls, len(batches))
        pieces: list[Sequence[int]] = []
        for batch in batches:
            tokenized = tokenize_together(batch, self._tokenize, joiner_id)
            if tokenized is None:
                raise _NoSeam
            pieces += tokenized
            whole_prompt = pieces[0]
            tail_ids = dict(zip(distinct_tails, pieces[1:], strict=False))
            if tail_ids:
                head_ids = _without_ending(whole_prompt, tail_ids[shortest])
                sizes = _sizes_so_far(calls, tail_ids, len(head_ids))
            else:
                sizes = [_size([whole_prompt])]
            unfinished = len(tail_ids) < len(distinct_tails)
            if unfinished and any(size.total > give_up_above for size in sizes):
                return Count(sizes, lower_bound=True)
        return Count(sizes, prompts=Prompts(frame, to_json(state), head_ids, tail_ids), tails=calls)

    def _give_up_above(self, head: str, calls: list[list[str]], batches: int) -> int:
        """Far past the cap, the exact figure is not worth the tokenizer's time.

        Much text alone does not show that, since it may be one rubric many times over. Much text
        that the questions do not share does.
        """
        if batches > 1:
            unshared_bytes = len(head.encode())
            for tails in calls:
                unshared_bytes += _size(tail.encode() for tail in tails).total
            if unshared_bytes > self._batch_bytes:
                return self._cap
        return EXACT_UP_TO_CAPS * self._cap

    def _each_whole(self, state: str, calls: list[dict[str, Any]]) -> Count:
        uncounted = sum(map(len, calls))
        sizes: list[Size] = []
        for questions in calls:
            prompts = (self._renderer.prompt(state, question) for question in questions.values())
            for size in _running_sizes(map(self._tokenize_alone, prompts), head=0):
                uncounted -= 1
                if uncounted and size.total > EXACT_UP_TO_CAPS * self._cap:
                    return Count([*sizes, size], lower_bound=True)
            sizes.append(size)
        return Count(sizes)

    def _batches(self, texts: list[str]) -> list[list[str]]:
        """Group texts into /tokenize calls. A huge one is screened before anything else is sent."""
        batches: list[list[str]] = []
        room = 0
        for text in texts:
            size = self._screen(text) + len(JOINER)
            if size > room:
                batches.append([])
                room = self._batch_bytes
            batches[-1].append(text)
            room -= size
        return batches

    def _screen(self, text: str) -> int:
        """The text's size in bytes. Raises Overlong if a first part of it is over the cap."""
        data = text.encode()
        part_bytes = self._batch_bytes
        while part_bytes < len(data):
            part = data[:part_bytes].decode(errors="ignore")
            at_least = len(self._tokenize(part)) - CUT_MARGIN
            if at_least > self._cap:
                raise Overlong(at_least)
            part_bytes *= 2
        return len(data)

    def _tokenize_alone(self, text: str) -> list[int]:
        self._screen(text)
        return self._tokenize(text)


def _without_ending(prompt_ids: Sequence[int], tail_ids: Sequence[int]) -> Sequence[int]:
    """The head's ids. A prompt that does not end in its tail's ids shows that there is no seam."""
    seam = len(prompt_ids) - len(tail_ids)
    if seam < 0 or prompt_ids[seam:] != tail_ids:
        raise _NoSeam
    return prompt_ids[:seam]


def _sizes_so_far(
    calls: list[list[str]], tail_ids: dict[str, Sequence[int]], head: int
) -> list[Size]:
    """Each call's size, from those of its tails that have been tokenized."""
    return [_size([tail_ids[tail] for tail in tails if tail in tail_ids], head) for tails in calls]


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
        first = tokenize_together(texts[:half], tokenize, joiner_id)
        second = tokenize_together(texts[half:], tokenize, joiner_id)
        if first is None or second is None:
            return None
        return first + second
    ids.append(joiner_id)
    pieces: list[Sequence[int]] = []
    start = 0
    while start < len(ids):
        end = ids.index(joiner_id, start)
        pieces.append(array("I", ids[start:end]))
        start = end + 1
    return pieces if len(pieces) == len(texts) else None
