"""A request's body as a JSON object, within the limits on size and nesting."""

import string
from collections.abc import Iterator
from typing import Any

from seatgate.errors import Refusal, invalid
from seatgate.wire.json_text import Json, NotAllowed, loads
from seatgate.wire.multipart import attach_files, split_form

MAX_BODY_BYTES = 48 << 20  # four phone photos of 9 MB, as base64
MAX_TEXT_BYTES = 4 << 20  # of a body apart from its images
MAX_VALUES_BESIDE_IMAGES = 500_000  # far more than fit under a cap
MAX_DEPTH = 128
_BASE64_ALPHABET = f"{string.ascii_letters}{string.digits}+/".encode()


def decode_body(raw: bytes, content_type: str = "") -> Json:
    if not content_type.lower().startswith("multipart/"):
        return _decode_object(raw)
    document, files = split_form(raw, content_type)
    return attach_files(_decode_object(document), files)


def too_much_text() -> Refusal:
    cause = f"the body holds over {MAX_TEXT_BYTES >> 20} MiB of text"
    return Refusal("body_too_large", cause, "shorten the state or ask fewer questions at once")


def _decode_object(raw: bytes) -> Json:
    punctuation = raw
    if len(raw) > MAX_TEXT_BYTES:
        # Only images may make a body this large. Millions of small values would take gigabytes.
        punctuation = raw.translate(None, _BASE64_ALPHABET)
        values = punctuation.count(b",") + punctuation.count(b"[") + punctuation.count(b"{")
        if len(punctuation) > MAX_TEXT_BYTES or values > MAX_VALUES_BESIDE_IMAGES:
            raise too_much_text()
    brackets = punctuation.count(b"{") + punctuation.count(b"[")
    try:
        body = loads(raw or b"null")
    except RecursionError:
        raise _too_deep() from None
    except NotAllowed as error:
        raise invalid((), error.problem, error.remedy) from None
    except ValueError as error:
        cause = "body is not JSON"
        raise Refusal("invalid_request", cause, str(error), terse=True, place=()) from None
    if not isinstance(body, dict):
        raise Refusal("invalid_request", "body must be a JSON object", place=())
    if brackets > MAX_DEPTH and any(depth > MAX_DEPTH for depth, _ in levels(body)):
        raise _too_deep()
    return body


def _too_deep() -> Refusal:
    problem = f"JSON may nest at most {MAX_DEPTH} deep"
    return invalid((), problem, "flatten it, or send the state as a string")


def levels(root: object) -> Iterator[tuple[int, int]]:
    """For each level of nesting, its depth and how many values its objects and arrays hold."""
    depth = 0
    values: list[Any] = [root]
    while containers := [value for value in values if type(value) in (dict, list)]:
        values = []
        for each in containers:
            values += each.values() if isinstance(each, dict) else each
        depth += 1
        yield depth, len(values)
