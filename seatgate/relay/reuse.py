"""The ids that admission holds, for the relay to hand on: those of a prompt, and those of the bare state.

A shim also has a long state tokenized alone, to see whether to trim it. Those ids differ from the prompt's only at the
state's two edges. The end of a word is a token boundary whatever surrounds it, so the edges are cut off there and
tokenized anew, and the ids between them are reused. As with the seam, the cuts are checked against the whole prompt.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from seatgate.admission.call import Overlong, Prompts, Tokenize, comma_separated
from seatgate.admission.count import tokenize_together
from seatgate.errors import Refusal

EDGE_CHARACTERS = 400
_WORD_END = re.compile(r'[^\W\d_](?=[ ,."\n，。])')


class Reuse:
    def __init__(
        self,
        held: Callable[[], Iterable[Prompts]],
        tokenize: Tokenize,
        joiner_id: Callable[[], int | None],
    ) -> None:
        """While `joiner_id()` is None the seam is not in use, and nothing is reused."""
        self._held, self._tokenize, self._joiner_id = held, tokenize, joiner_id

    def ids_json(self, text: str, or_state: bool) -> bytes | None:
        """The text's ids with commas between them, if it is exactly a prompt, or the state, of a call in flight."""
        if (joiner_id := self._joiner_id()) is None:
            return None
        for prompts in self._held():
            if (tail := prompts.tail_ids(text)) is not None:
                return prompts.head_json + comma_separated(tail)
            if or_state and prompts.is_state(text):
                with suppress(Refusal, Overlong):  # vLLM will tell the shim itself what is wrong
                    ids = state_ids(prompts, self._tokenize, joiner_id)
                    return comma_separated(ids) if ids else None
        return None


def state_ids(prompts: Prompts, tokenize: Tokenize, joiner_id: int) -> Sequence[int] | None:
    """None where the state has no word end near an edge, or a cut fails its check."""
    (text, ids), (start, end) = prompts.whole(next(iter(prompts.tails))), prompts.state_span
    first = _WORD_END.search(text, start, min(end, start + EDGE_CHARACTERS))
    last = first and _WORD_END.search(text, max(first.end(), end - EDGE_CHARACTERS), end)
    if not first or not last:
        return None
    left, right = first.end(), last.end()
    pieces = tokenize_together(
        [text[:left], text[right:], text[start:left], text[right:end]], tokenize, joiner_id
    )
    if pieces is None:
        return None
    before, after, opening, closing = map(list, pieces)
    if ids[: len(before)] != before or ids[-len(after) :] != after:
        return None
    return opening + ids[len(before) : -len(after)] + closing
