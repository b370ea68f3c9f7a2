"""A call's size from its prompts' token ids: what the shim bills, and what the model computes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seatgate.admission.call import Size
from seatgate.wire.request import QUESTIONS_PER_CALL

CACHE_BLOCK_TOKENS = 528  # vLLM reuses a prefix of this model only in whole blocks
LEAST_PROMPT_WORK = 32  # tokens; even a repeated prompt is not free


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


class Sizer:
    """Takes a call's prompts one by one. Its size so far is a lower bound of the last.

    `head` is the number of tokens that every prompt has before the ids that it is given.
    """

    def __init__(self, head: int, two_way: bool) -> None:
        self._head = head
        self._two_way = two_way
        self._first: Sequence[Any] = ()
        self._prompts = self._longest = self._summed = self._common = 0

    def add(self, ids: Sequence[Any]) -> None:
        if self._prompts:
            self._common = common_length(self._first, ids, self._common)
        else:
            self._first = ids
            self._common = len(ids)
        self._prompts += 1
        self._longest = max(self._longest, len(ids))
        self._summed += len(ids)

    def size(self) -> Size:
        whole = self._prompts * self._head + self._summed
        if self._prompts <= 1:
            return Size(whole, whole, 0, whole)
        shared = self._head + self._common
        blocks = max(0, shared - LEAST_PROMPT_WORK) // CACHE_BLOCK_TOKENS
        cached = 0 if self._two_way else blocks * CACHE_BLOCK_TOKENS
        later_prompts = self._prompts - 1
        return Size(
            largest=self._head + self._longest,
            total=whole - later_prompts * shared,
            shared=shared,
            work=whole - later_prompts * cached,
        )


def size_of(tails: Iterable[Sequence[Any]], head: int = 0, two_way: bool = False) -> Size:
    sizer = Sizer(head, two_way)
    for ids in tails:
        sizer.add(ids)
    return sizer.size()


def in_calls(questions: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """A group goes to the model in calls of a few questions, so that others get their turn."""
    for start in range(0, len(questions), QUESTIONS_PER_CALL):
        yield questions[start : start + QUESTIONS_PER_CALL]
