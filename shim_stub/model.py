"""What passes for a model: an option is likely when its words occur in the record."""

import math
import re
import zlib
from functools import lru_cache

from shim_stub import tokenizer

UNLIKELY = -30.0  # the log-probability of every token that labels no option

_OPTION = re.compile(r"^(\w+)\) (.*)", re.MULTILINE)
# Chinese and Japanese have no blanks between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]{3,}")
_FILLER = frozenset(
    {"and", "are", "does", "for", "from", "has", "not", "that", "the", "this", "was", "with"}
)
_STEM_LENGTH = 5


def next_token_logprobs(prompt_ids: list[int]) -> dict[int, float]:
    """Log-probabilities by token id. Neither an option's label nor its place affects its value."""
    before_options, _, options = tokenizer.decode(prompt_ids).rpartition("\noptions:\n")
    before_question, _, question = before_options.rpartition("\nquestion: ")
    record = before_question.partition("record: ")[2]
    logits = {}
    for label, option in _OPTION.findall(options.partition("<|im_end|>")[0]):
        label_id = tokenizer.encode(f" {label}")[0]
        logits[label_id] = _logit(record, question, option)
    if not logits:
        return {tokenizer.encode("\n")[0]: 0.0}
    total = math.log(math.fsum(map(math.exp, logits.values())))
    return {token_id: logit - total for token_id, logit in logits.items()}


def _logit(record: str, question: str, option: str) -> float:
    record_stems, record_hash = _digest(record)
    name = option.partition(":")[0].lower()
    # "Yes" stands for what the question says, and "no" wins unless the record agrees with that.
    claim = f"{question} {option}" if name in ("true", "yes") else option
    head_start = 1.0 if name in ("false", "no") else 0.0
    shared_words = len(_stems(claim) & record_stems)
    noise = zlib.crc32(f"{question}\n{option}".encode(errors="replace"), record_hash) / 2**32
    return 2.5 * math.log1p(shared_words) + head_start + noise / 2


@lru_cache(maxsize=16)  # every question of a request brings the same record
def _digest(record: str) -> tuple[set[str], int]:
    return _stems(record), zlib.crc32(record.encode(errors="replace"))


def _stems(text: str) -> set[str]:
    words = set(_WORD.findall(text.lower())) - _FILLER
    return {word.removesuffix("s")[:_STEM_LENGTH] for word in words}
