"""An image file as the data URI that a request carries."""

import base64
from pathlib import Path

from seatgate.errors import SetupError
from seatgate.wire.image_data import MAX_IMAGE_BYTES
from seatgate.wire.image_files import format_of

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


def image_uri(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"cannot read the image {path}: {error.strerror}", "check the path and its permissions"
        ) from None
    if len(data) > MAX_IMAGE_BYTES:
        raise SetupError(f"the image {path} is over {MAX_IMAGE_BYTES >> 20} MiB", "scale it down")
    image_format = format_of(data)
    if image_format is None:
        raise SetupError(
            f"{path} is not a PNG, JPEG, GIF, WebP, BMP or TIFF image", "convert it to one"
        )
    return b"data:image/%b;base64,%b" % (image_format.name.encode(), base64.b64encode(data))
