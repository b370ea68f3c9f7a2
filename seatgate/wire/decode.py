"""A body as a JSON object that the shim, the tokenizer and the reply can all carry unchanged."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from seatgate.errors import Place, Refusal, invalid

MAX_BODY_BYTES = 4 << 20
MAX_DEPTH = 128
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode_strictly = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False
).encode


def decode_body(raw: bytes, content_type: str = "") -> dict[str, Any]:
    if content_type.lower().startswith("multipart/"):
        raise invalid(
            (),
            "multipart/form-data carries images, which cannot be counted",
            "send JSON",
            reason="unsupported_input",
        )
    try:
        body = json.loads(raw or b"null", object_pairs_hook=_without_repeats)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refusal(
            "invalid_request", "body is not JSON", str(error), terse=True, place=()
        ) from None
    if not isinstance(body, dict):
        raise Refusal("invalid_request", "body must be a JSON object", place=())
    brackets = raw.count(b"{") + raw.count(b"[")
    if brackets > MAX_DEPTH and any(depth > MAX_DEPTH for depth, _ in levels(body)):
        raise _too_deep()
    try:
        _encode_strictly(body).encode()
    except UnicodeError:
        place = find(body, lambda value: holds_text(value, _SURROGATE)) or ()
        raise invalid(place, "a lone surrogate is not text", "send whole characters") from None
    except ValueError:
        place = find(body, _is_not_finite) or ()
        raise invalid(
            place, "a number must be finite and under 1e308, and not NaN", "send null or a string"
        ) from None
    return body


def _too_deep() -> Refusal:
    problem = f"JSON may nest at most {MAX_DEPTH} deep"
    return invalid((), problem, "flatten it, or send the state as a string")


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated name would silently drop a part of the record, or an option."""
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise invalid(
            (), f"the name {repeated[:80]!r} stands twice in one object", "give each member its own"
        )
    return members


def levels(root: object) -> Iterator[tuple[int, int]]:
    """For each level of nesting, its depth and how many values its objects and arrays hold."""
    depth = 0
    values = [root]
    while containers := [value for value in values if isinstance(value, (dict, list))]:
        values = [
            value
            for each in containers
            for value in (each.values() if isinstance(each, dict) else each)
        ]
        depth += 1
        yield depth, len(values)


def find(value: object, matches: Callable[[Any], object]) -> Place | None:
    """The path to the first value, at any depth, that `matches`."""
    if matches(value):
        return ()
    if isinstance(value, (dict, list)):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            rest = find(child, matches)
            if rest is not None:
                return (step, *rest)
    return None


def holds_text(value: object, pattern: re.Pattern[str]) -> bool:
    """Whether a string, or a name in an object, has a match."""
    if isinstance(value, str):
        return pattern.search(value) is not None
    return isinstance(value, dict) and any(map(pattern.search, value))
