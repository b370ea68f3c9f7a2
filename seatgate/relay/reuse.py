"""The ids that admission holds, for the relay to hand on: those of a prompt, and of the bare state.

A shim also has a long state tokenized alone, to see whether to trim it. Those ids differ from the
prompt's only at the state's two edges. The end of a word is a token boundary whatever surrounds
it, so the edges are cut off there and tokenized anew, and the ids between them are reused. Both
cuts are checked against the whole prompt.
"""

import re
from collections.abc import Callable, Iterable, Sequence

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
        """While `joiner_id()` is None, prompts are counted whole and nothing is reused."""
        self._held = held
        self._tokenize = tokenize
        self._joiner_id = joiner_id

    def ids_json(self, text: str, or_state: bool) -> bytes | None:
        """The text's ids with commas between them, if it is a prompt or a state in flight."""
        joiner_id = self._joiner_id()
        if joiner_id is None:
            return None
        for prompts in self._held():
            tail = prompts.tail_ids(text)
            if tail is not None:
                return prompts.head_json + comma_separated(tail)
            if or_state and prompts.is_state(text):
                try:
                    ids = state_ids(prompts, self._tokenize, joiner_id)
                except (Refusal, Overlong):
                    return None  # vLLM will tell the shim itself what is wrong
                return comma_separated(ids) if ids else None
        return None


def state_ids(prompts: Prompts, tokenize: Tokenize, joiner_id: int) -> Sequence[int] | None:
    """None where the state has no word end near an edge, or a cut fails its check."""
    text, ids = prompts.whole(next(iter(prompts.tails)))
    start, end = prompts.state_span
    first_word = _WORD_END.search(text, start, min(end, start + EDGE_CHARACTERS))
    if first_word is None:
        return None
    left = first_word.end()
    late_word = _WORD_END.search(text, max(left, end - EDGE_CHARACTERS), end)
    if late_word is None:
        return None
    right = late_word.end()
    edges = [text[:left], text[right:], text[start:left], text[right:end]]
    pieces = tokenize_together(edges, tokenize, joiner_id)
    if pieces is None:
        return None
    prompt_start, prompt_end, state_start, state_end = map(list, pieces)
    if ids[: len(prompt_start)] != prompt_start or ids[-len(prompt_end) :] != prompt_end:
        return None
    return state_start + ids[len(prompt_start) : -len(prompt_end)] + state_end
