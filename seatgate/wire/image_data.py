"""One image, from the way a caller encoded it to the one form that every shim takes."""

import base64
import binascii
import re
from dataclasses import dataclass

from seatgate.errors import Place, Refusal, invalid
from seatgate.wire.image_files import format_of, png_is_intact

MAX_IMAGE_BYTES = 20 << 20  # the shim's own limit
MAX_IMAGE_PIXELS = 64_000_000  # above a phone's 50 million; vLLM needs 4 bytes for each
MAX_ASPECT_RATIO = 200  # the model's own limit

DATA_URI = re.compile(r"\s*data:image/[a-z0-9.+-]+;base64,", re.IGNORECASE)
LINK = re.compile(r"\s*https?://", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/")


@dataclass(frozen=True)
class Image:
    place: Place  # where the caller put it
    pixels: int
    uri: str  # a base64 data URI


def decode_base64(text: str) -> bytes:
    """Empty unless it is base64 of either alphabet, with or without line breaks and padding."""
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        text = "".join(text.split()).translate(_URL_SAFE).rstrip("=")
    try:
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        return b""


def file_of(source: str | bytes, place: Place) -> bytes:
    """The file behind an uploaded part, a data URI or bare base64."""
    if isinstance(source, bytes):
        return source
    if LINK.match(source):
        raise link_refusal(place)
    prefix = DATA_URI.match(source)
    return decode_base64(source[prefix.end() :] if prefix else source)


def read_image(data: bytes, place: Place) -> Image:
    kind = format_of(data)
    if kind is None:
        problem = "this is not a PNG, JPEG, GIF, WebP, BMP or TIFF image"
        raise invalid(place, problem, "send such a file whole, as a base64 data URI")
    dimensions = kind.dimensions(data)
    if dimensions is None:
        raise broken_image(place)
    width, height = dimensions
    if len(data) > MAX_IMAGE_BYTES:
        problem = f"the image has {len(data)} bytes, over the limit of {MAX_IMAGE_BYTES >> 20} MiB"
        raise invalid(place, problem, "scale it down or save it as JPEG")
    if width * height > MAX_IMAGE_PIXELS:
        problem = f"{width} x {height} pixels is over the limit of {MAX_IMAGE_PIXELS:,}"
        raise invalid(place, problem, "scale it down; the model sees only 1 to 2 million")
    if max(dimensions) > MAX_ASPECT_RATIO * min(dimensions):
        problem = f"{width} x {height} is over {MAX_ASPECT_RATIO} times as long as it is wide"
        raise invalid(place, problem, "cut it into pieces")
    if kind.name == "png" and not png_is_intact(data):
        raise broken_image(place)
    uri = f"data:image/{kind.name};base64,{base64.b64encode(data).decode()}"
    return Image(place, width * height, uri)


def broken_image(place: Place) -> Refusal:
    return invalid(place, "the image is damaged or cut short", "send the whole file")


def link_refusal(place: Place) -> Refusal:
    problem = "a link to an image is never fetched"
    remedy = "send the image itself, as a base64 data URI"
    return invalid(place, problem, remedy, reason="unsupported_input")
