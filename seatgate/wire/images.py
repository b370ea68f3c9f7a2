"""Finding a request's images, wherever a client may have put them.

Each one is taken out and leaves `[image N]` behind, numbered as the vendor's shim numbers them:
the top-level fields first, then the state in reading order. The shim is then sent a plain list of
data URIs, so it has nothing left to interpret and no link to fetch.
"""

import re
from typing import Any

from seatgate.errors import Place, Refusal, invalid
from seatgate.wire.decode import MAX_TEXT_BYTES, too_much_text
from seatgate.wire.image_data import (
    DATA_URI,
    LINK,
    Image,
    broken_image,
    decode_base64,
    file_of,
    link_refusal,
    read_image,
)
from seatgate.wire.image_files import format_of
from seatgate.wire.json_text import Json
from seatgate.wire.multipart import as_list

IMAGE_FIELDS = ("images", "image", "image_url", "image_urls", "image_data", "image_base64")
MAX_IMAGES = 32  # where the search stops; a shim reads 4, and at most 16
MAX_REFERENCE_LENGTH = 200
MAX_MENTIONS = 20_000

# A part is an object that stands for an image. By its `type`, the members that may hold the image:
_PART_SOURCES = {
    "image_url": ("image_url",),
    "image": ("image", "source"),
    "input_image": ("image_url", "image"),
    "base64": ("data",),
}
_OTHER_MEDIA = ("input_audio", "audio_url", "video_url")
# The members of a part that say nothing for the model to read.
_PART_MEMBERS = {
    *("type", "image_url", "image", "url", "data"),
    *("detail", "media_type", "mime_type", "mimeType", "cache_control"),
}

_SHORTEST_IMAGE = 32  # characters of base64
_QUOTED_LENGTH = 1024  # a shorter run that is no whole image is text: logs quote an image's start
_ENCODED = re.compile(
    r"""
    (?: (?i:data:image\\?/(?!svg)[a-z0-9.+-]{1,40};base64,)
      | (?<![A-Za-z0-9+/]) (?=iVBORw0KGgo|\\?/9j\\?/|R0lGOD|UklGR) )  # PNG, JPEG, GIF or WebP
    (?= [A-Za-z0-9+/\\]{32} )
    (?P<base64>
        (?P<lines> (?: [A-Za-z0-9+/]{60,80}+ (?:\r?\n|(?:\\r)?\\n) (?=[A-Za-z0-9+/=]) )*+ )
        (?: [A-Za-z0-9+/]++ | \\/ )*+ ={0,2} )
    """,
    re.VERBOSE,
)
# Base64 as other programs escape, wrap or indent it. Where such a run ends cannot be told.
_BROKEN_UP = re.compile(r"(?:[A-Za-z0-9+/_-]++|\\u00[23][BbDdFf]|\\/|(?:[\r\n]|\\[rn])[ \t]*+)*+")
_ESCAPES = re.compile(r"\\[rn]?")  # as in a JSON string that is quoted inside the text


def label(number: int) -> str:
    return f"[image {number}]"


class ImageFinder:
    """Collects one request's images, starting with those in the body's own fields."""

    def __init__(self, body: Json) -> None:
        self._images: list[Image] = []
        self.encoded_bytes = 0  # about how much of the body the images took
        self._passed_over = 0  # characters that looked like an image and were text
        for field in IMAGE_FIELDS:
            if field in body:
                self._add_field(field, body[field])
        self._assets = _read_assets(body.get("assets"))
        self._labels: dict[str, str] = {}  # of the assets that have been referred to
        self._references = sorted(self._assets, key=len, reverse=True)
        self._mentions = 0  # of those references

    def add(self, source: str | bytes, place: Place) -> int:
        """Take one image, and return its number."""
        if len(self._images) == MAX_IMAGES:
            problem = f"the request has over {MAX_IMAGES} images, far more than the model reads"
            raise invalid(place, problem, "split the request", reason="unsupported_input")
        self._images.append(read_image(file_of(source, place), place))
        self.encoded_bytes += len(source)
        return len(self._images)

    def lift(self, value: Any, place: Place) -> Any:
        """`value` with a label in place of each image. Objects and arrays are changed in place."""
        if isinstance(value, str):
            return self._lift_from_text(value, place)
        if isinstance(value, list):
            steps: Any = enumerate(value)
        elif isinstance(value, dict):
            source = _image_of_part(value, place) if "type" in value else None
            if source is not None:
                return label(self.add(source, place))
            steps = value.items()
        else:
            return value
        shortest = 1 if self._references else _SHORTEST_IMAGE
        for step, child in steps:
            kind = type(child)
            nests = kind is dict or kind is list
            if (nests and child) or (kind is str and len(child) >= shortest):
                value[step] = self.lift(child, (*place, step))
        return value

    def may_change(self, text: str) -> bool:
        """False if `lift` would surely leave the text, and any part of it, as it is."""
        return bool(self._references) or _may_hold_image(text)

    def finish(self, max_images: int) -> list[Image]:
        """The images, once all text has been searched. A text-only shim has `max_images` 0."""
        for reference in self._assets:
            if reference not in self._labels:
                problem = "nothing refers to this asset"
                remedy = "write its name in the state, where the image belongs"
                raise invalid(("assets", reference), problem, remedy)
        if len(self._images) > max_images:
            raise _too_many(self._images, max_images)
        return self._images

    def _add_field(self, field: str, value: object) -> None:
        for index, entry in enumerate(as_list(value)):
            place = (field, index) if isinstance(value, list) else (field,)
            source = _source_in(entry, ("url", "image_url", "data", "image", "source"))
            if source is None:
                raise invalid(place, "this is not an image", "send a base64 data URI")
            self.add(source, place)

    def _lift_from_text(self, text: str, place: Place) -> str:
        if _may_hold_image(text):
            if _is_one_image(text):
                return label(self.add(text, place))
            text = _ENCODED.sub(lambda found: self._lift_run(found, place), text)
        if self._references:
            text = self._label_references(text, self._references)
        return text

    def _label_references(self, text: str, references: list[str]) -> str:
        """Longer names win, and images are numbered in reading order.

        One pattern of all the names would take a time that grows with their length, too.
        """
        present = [reference for reference in references if reference in text]
        if not present:
            return text
        longest, *shorter = present
        self._mentions += text.count(longest)
        if self._mentions > MAX_MENTIONS:
            problem = f"the assets are mentioned over {MAX_MENTIONS:,} times"
            raise invalid(("assets", longest), problem, "give it a name that other text lacks")
        first, *later = text.split(longest)
        pieces = [self._label_references(first, shorter)]
        for piece in later:
            pieces += [self._label_of(longest), self._label_references(piece, shorter)]
        return "".join(pieces)

    def _lift_run(self, found: re.Match[str], place: Place) -> str:
        """A run of base64 among other text: its label if it is an image, else the run itself."""
        encoded = _ESCAPES.sub("", found["base64"])
        data = decode_base64(encoded)
        kind = format_of(data)
        if kind and kind.is_whole(data):
            return label(self.add(encoded, place))
        declared = found.start("base64") > found.start()  # by a data URI
        if len(encoded) < _QUOTED_LENGTH and (kind or declared):
            _refuse_if_broken_up(found.string, found.start("base64"), place)
        if len(encoded) < _QUOTED_LENGTH or not (kind or declared):
            self._passed_over += len(found[0])
            if self._passed_over > MAX_TEXT_BYTES:
                raise too_much_text()
            return found[0]
        ends_clearly = found[0].endswith("=")
        if found["lines"] and not ends_clearly:  # its last line may have taken in the next word
            raise broken_image(place)
        return label(self.add(encoded, place))

    def _label_of(self, reference: str) -> str:
        if reference not in self._labels:
            number = self.add(self._assets[reference], ("assets", reference))
            self._labels[reference] = label(number)
        return self._labels[reference]


def _refuse_if_broken_up(text: str, start: int, place: Place) -> None:
    run = _BROKEN_UP.match(text, start, start + 2 * _QUOTED_LENGTH)
    if run and len(run[0]) >= _QUOTED_LENGTH:
        problem = "the text holds an image whose base64 is escaped or wrapped in an unknown way"
        raise invalid(place, problem, "send it in `images`", reason="unsupported_input")


def _too_many(images: list[Image], max_images: int) -> Refusal:
    if max_images:
        limit = f"the model reads at most {max_images} images at once"
        remedy = "split the request"
    else:
        limit = "this model reads only text"
        remedy = "remove or describe the images"
    places = ", ".join(".".join(str(step)[:40] for step in image.place) for image in images)
    problem = f"{limit}, and the request has {len(images)} ({places})"
    return invalid(images[max_images].place, problem, remedy, reason="unsupported_input")


def _image_of_part(part: Json, place: Place) -> str | None:
    """None if the object is no image, or also holds words for the model to read."""
    kind = part["type"]
    if kind in _OTHER_MEDIA and kind in part:
        problem = "the model reads text and images, not audio or video"
        raise invalid(place, problem, "send a transcript or frames", reason="unsupported_input")
    if _is_encoded_document(part):
        problem = "the model reads text and images, and would read this file as base64"
        raise invalid(place, problem, "send its text or its pages", reason="unsupported_input")
    members = _PART_SOURCES.get(kind.strip().lower()) if isinstance(kind, str) else None
    source = _source_in(part, members) if members else None
    if not isinstance(source, str):
        return None
    if kind != "base64" and LINK.match(source):
        raise link_refusal(place)
    if kind not in _PART_SOURCES or not _says_nothing_else(part):
        return None
    declared = kind == "base64" and str(part.get("media_type")).startswith("image/")
    wrapped = DATA_URI.match(source) and " " not in source
    return source if declared or wrapped or _is_one_image(source) else None


def _is_encoded_document(part: Json) -> bool:
    """A file part, as the chat APIs of Anthropic and OpenAI write one."""
    if part["type"] == "base64":
        return part.get("media_type") == "application/pdf"
    holder = part.get("file") if part["type"] == "file" else part
    if part["type"] in ("file", "input_file") and isinstance(holder, dict):
        return bool(holder.get("file_data"))
    return False


def _may_hold_image(text: str) -> bool:
    """Many times faster than the patterns, and nearly all text fails it."""
    return (
        "64," in text
        or "iVBORw0KGgo" in text
        or "/9j" in text
        or "R0lGOD" in text
        or "UklGR" in text
    )


def _is_one_image(text: str) -> bool:
    """Whether the text is an image, whole or broken, with no words after it."""
    text = text.strip()
    if " " in text:
        return False
    prefix = DATA_URI.match(text)
    if "\n" in text or "\\" in text:
        return False  # left to the search within text, which can tell where the image ends
    if prefix:
        return len(text) > prefix.end()
    if len(text) < 64 or not text.startswith(("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")):
        return False
    return format_of(decode_base64(text[:16])) is not None and text.isascii()


def _source_in(entry: object, members: tuple[str, ...]) -> str | bytes | None:
    """An image's data or link: the entry itself, one of `members`, or the `url` inside one."""
    if isinstance(entry, (str, bytes)):
        return entry
    if not isinstance(entry, dict):
        return None
    for name in members:
        source = entry.get(name)
        if isinstance(source, dict):
            source = source.get("url", source.get("data"))
        if isinstance(source, str):
            return source
    return None


def _says_nothing_else(part: Json) -> bool:
    """The shim would drop a caption along with its part. Here only the image is taken out."""
    holders = [name for name in ("image_url", "image", "url", "data") if name in part]
    if len(holders) != 1 or not part.keys() <= _PART_MEMBERS:
        return False
    held = part[holders[0]]
    return not isinstance(held, dict) or _says_nothing_else(held)


def _read_assets(assets: object) -> dict[str, str | bytes]:
    """The official SDK's images, by the reference that stands for each in the request's text."""
    if assets is None:
        return {}
    if not isinstance(assets, dict) or len(assets) > MAX_IMAGES:
        raise invalid(("assets",), "must be an object with an entry for each image")
    sources: dict[str, str | bytes] = {}
    for reference, asset in assets.items():
        place = ("assets", reference)
        if not 1 <= len(reference) <= MAX_REFERENCE_LENGTH:
            raise invalid(place, f"an asset's name has 1 to {MAX_REFERENCE_LENGTH} characters")
        fields = asset if isinstance(asset, dict) else {}
        if isinstance(fields.get("part"), bytes):
            sources[reference] = fields["part"]
        elif fields.get("part") is None and isinstance(fields.get("data_base64"), str):
            sources[reference] = fields["data_base64"]
        else:
            problem = "this asset has no image"
            raise invalid(place, problem, "give it data_base64, or name a file part of the form")
    return sources
