"""A reversible subword tokenizer that needs no vocabulary, because each id spells out its own text.

It has the habits of Qwen's that matter to counting: added tokens, NFC, and a regex split whose
pieces change when a text is cut carelessly. Each piece then breaks into tokens of four kinds, and
each kind has its own range of ids:

    run        5 to 128 repeats of one ASCII blank or punctuation mark
    character  one non-ASCII character, with or without a blank before it
    ascii      any 1 to 4 ASCII characters
    word       2 to 6 letters, with or without a blank before them and a capital at their start
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from string import ascii_lowercase

ADDED_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|object_ref_start|>",
    "<|object_ref_end|>",
    "<|box_start|>",
    "<|box_end|>",
    "<|quad_start|>",
    "<|quad_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<tool_call>",
    "</tool_call>",
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
    "<|audio_start|>",
    "<|audio_end|>",
    "<tts_pad>",
    "<tts_text_bos>",
    "<tts_text_eod>",
    "<tts_text_bos_single>",
    "<|audio_pad|>",
)
LONGEST_TOKEN = 128

# Where each range of ids starts. The added tokens have their real ids.
_RUNS = 0
_ADDED = 248_044
_CHARACTERS = 1_000_000
_ASCII = 4_000_000
_WORDS = 300_000_000
_END = 1_600_000_000

# The lowest bits of a character's or a word's id.
_BLANK = 1
_CAPITAL = 2

_ASCII_ALPHABET = "".join(map(chr, range(128)))
_ADDED_TOKEN = re.compile(f"({'|'.join(map(re.escape, ADDED_TOKENS))})")
# Qwen2's pattern. `re` has no \p{L}, so a letter is a word character but no digit or underscore.
_PIECE = re.compile(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|(?:[^\r\n\w]|_)?[^\W\d_]+|\d"
    r"| ?(?:[^\s\w]|_)++[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN = re.compile(
    r"(?P<character> ?[^\x00-\x7f])|(?P<word> ?[A-Za-z][a-z]{1,5})"
    r"|(?P<run>(?P<mark>[^A-Za-z])(?P=mark){4,127})|(?P<ascii>[\x00-\x7f]{1,4})"
)


def encode(text: str) -> list[int]:
    ids: list[int] = []
    for part in _ADDED_TOKEN.split(text):
        if part in ADDED_TOKENS:
            ids.append(_ADDED + ADDED_TOKENS.index(part))
        else:
            pieces = _PIECE.findall(unicodedata.normalize("NFC", part))
            ids += chain.from_iterable(map(_piece_ids, pieces))
    return ids


def decode(ids: Iterable[int]) -> str:
    """Raises ValueError for an id that lies in no range."""
    return "".join(map(_token_text, ids))


class _PieceCache(dict[str, tuple[int, ...]]):
    """Unlike `lru_cache` this declines a long piece, so it is bounded in bytes too."""

    def __missing__(self, piece: str) -> tuple[int, ...]:
        ids = tuple(map(_token_id, _TOKEN.finditer(piece)))
        if len(piece) <= 32:
            if len(self) >= 65_536:
                self.clear()
            self[piece] = ids
        return ids


_piece_ids: Callable[[str], tuple[int, ...]] = _PieceCache().__getitem__


def _token_id(token: re.Match[str]) -> int:
    text = token[0]
    blank = _BLANK if text[0] == " " else 0
    match token.lastgroup:
        case "run":
            return _RUNS + len(text) * 128 + ord(text[0])
        case "character":
            return _CHARACTERS + ord(text[-1]) * 2 + blank
        case "word":
            letters = text.lstrip()
            capital = _CAPITAL if letters[0].isupper() else 0
            return _WORDS + _number(letters.lower(), ascii_lowercase) * 4 + capital + blank
    return _ASCII + _number(text, _ASCII_ALPHABET)


@lru_cache(maxsize=65_536)
def _token_text(token_id: int) -> str:
    if _RUNS <= token_id < _RUNS + (LONGEST_TOKEN + 1) * 128:
        repeats, code = divmod(token_id - _RUNS, 128)
        return chr(code) * repeats
    if _ADDED <= token_id < _ADDED + len(ADDED_TOKENS):
        return ADDED_TOKENS[token_id - _ADDED]
    if _CHARACTERS <= token_id < _CHARACTERS + 0x110000 * 2:
        code, flags = divmod(token_id - _CHARACTERS, 2)
        return _with_flags(chr(code), flags)
    if _ASCII <= token_id < _WORDS:
        return _spelling(token_id - _ASCII, _ASCII_ALPHABET)
    if _WORDS <= token_id < _END:
        number, flags = divmod(token_id - _WORDS, 4)
        return _with_flags(_spelling(number, ascii_lowercase), flags)
    raise ValueError(f"Token id {token_id} is out of vocabulary")


def _with_flags(text: str, flags: int) -> str:
    if flags & _CAPITAL:
        text = text.capitalize()
    if flags & _BLANK:
        text = " " + text
    return text


def _number(text: str, alphabet: str) -> int:
    """Numbers texts like spreadsheet columns: with no zero digit, so that "a" and "aa" differ."""
    number = 0
    for character in text:
        number = number * len(alphabet) + alphabet.index(character) + 1
    return number


def _spelling(number: int, alphabet: str) -> str:
    text = ""
    while number:
        number, digit = divmod(number - 1, len(alphabet))
        text = alphabet[digit] + text
    return text
