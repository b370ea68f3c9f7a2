"""Recognizing every form that a shim takes for an image. Nothing is fetched or decoded."""

import base64
import re
from typing import Any

IMAGE_FIELDS = ("images", "image", "image_url", "image_urls", "image_data", "image_base64")
_PART_FIELDS = {
    "image_url": ("image_url",),
    "image": ("image",),
    "input_image": ("image_url", "image"),
}
_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_ENCODED = re.compile(
    r"\s*+(?:(?i:data:image/[a-z0-9.+-]+;base64,)|(?=iVBORw0KGgo|/9j/|R0lGOD|UklGR)([A-Za-z0-9+/]{16})[A-Za-z0-9+/=]{48,}+\s*\Z)"
)
_SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)


def is_image(value: Any) -> bool:
    """For one value in a state. A plain link is text, and so is a part that holds only words."""
    if isinstance(value, str):
        match = _ENCODED.match(value)
        return match is not None and (
            match[1] is None or _SIGNATURE.match(base64.b64decode(match[1])) is not None
        )
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    kind = kind.strip().lower()
    if kind == "base64":
        return isinstance(value.get("data"), str)
    return any(_holds_url(value.get(name)) for name in _PART_FIELDS.get(kind, ()))


def _holds_url(source: object) -> bool:
    candidates = (source.get("url"), source.get("data")) if isinstance(source, dict) else (source,)
    return any(isinstance(candidate, str) and _URL.match(candidate) for candidate in candidates)
