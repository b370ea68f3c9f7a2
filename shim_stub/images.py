"""How many tokens an image takes. Only its header is read: the stub's model sees no pictures."""

import base64
import math
import struct
import zlib

TILE = 32  # a token stands for this many pixels squared
MIN_PIXELS = 65_536
MAX_PIXELS = 16_777_216
MAX_ASPECT_RATIO = 200

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_TIFF_WIDTH = 256
_TIFF_HEIGHT = 257
_TIFF_SHORT = 3


def png(width: int, height: int) -> str:
    """A black picture as a data URI, which a real vLLM can read too."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)  # 8-bit grey
    rows = zlib.compress(bytes((1 + width) * height))  # a filter byte starts each row
    file = _PNG_SIGNATURE + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(file).decode()


def count_tokens(url: str, max_pixels: int) -> int:
    """Scales the image to whole tiles within the pixel limits, as Qwen's image processor does.

    Raises ValueError for anything but a data URI of a PNG, JPEG, GIF, WebP, BMP or TIFF file.
    """
    prefix, _, encoded = url.partition(";base64,")
    if not prefix.startswith("data:image/"):
        raise ValueError("The stub reads images from data URIs only, and fetches nothing.")
    try:
        sides = _dimensions(base64.b64decode(encoded, validate=True))
    except (struct.error, KeyError):
        raise ValueError("Failed to load image: its header is incomplete") from None
    if max(sides) > MAX_ASPECT_RATIO * min(sides) or min(sides) == 0:
        raise ValueError(f"absolute aspect ratio must be smaller than {MAX_ASPECT_RATIO}")

    pixels = math.prod(sides)
    tiles = math.prod(round(side / TILE) for side in sides)
    if tiles * TILE**2 > max_pixels:
        shrink = math.sqrt(pixels / max_pixels)
        return math.prod(max(1, math.floor(side / shrink / TILE)) for side in sides)
    if tiles * TILE**2 < MIN_PIXELS:
        grow = math.sqrt(MIN_PIXELS / pixels)
        return math.prod(math.ceil(side * grow / TILE) for side in sides)
    return tiles


def _dimensions(file: bytes) -> tuple[int, ...]:
    if file.startswith(_PNG_SIGNATURE):
        return struct.unpack_from(">II", file, 16)
    if file.startswith((b"GIF87a", b"GIF89a")):
        return struct.unpack_from("<HH", file, 6)
    if file.startswith(b"\xff\xd8\xff"):
        return _jpeg_dimensions(file)
    if file.startswith(b"RIFF") and file[8:12] == b"WEBP":
        return _webp_dimensions(file)
    if file.startswith(b"BM"):
        return _bmp_dimensions(file)
    if file.startswith((b"II*\0", b"MM\0*")):
        return _tiff_dimensions(file)
    raise ValueError("Failed to load image: cannot identify image file")


def _jpeg_dimensions(file: bytes) -> tuple[int, ...]:
    segment = 2
    while True:
        marker, length = struct.unpack_from(">xBH", file, segment)
        if marker in _JPEG_FRAME_MARKERS:
            return struct.unpack_from(">HH", file, segment + 5)
        segment += 2 + length


def _webp_dimensions(file: bytes) -> tuple[int, ...]:
    encoding = file[12:16]
    if encoding == b"VP8X":  # two 24-bit numbers, each one less than its side
        sides = struct.unpack_from("3s3s", file, 24)
        return tuple(int.from_bytes(side, "little") + 1 for side in sides)
    if encoding == b"VP8L":  # the same in 14 bits
        (bits,) = struct.unpack_from("<I", file, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", file, 26))


def _bmp_dimensions(file: bytes) -> tuple[int, ...]:
    (header_bytes,) = struct.unpack_from("<I", file, 14)
    layout = "<HH" if header_bytes == 12 else "<ii"
    return tuple(map(abs, struct.unpack_from(layout, file, 18)))  # negative: the top row is first


def _tiff_dimensions(file: bytes) -> tuple[int, ...]:
    order = "<" if file.startswith(b"II") else ">"
    (directory,) = struct.unpack_from(order + "I", file, 4)
    (entries,) = struct.unpack_from(order + "H", file, directory)
    values = {}
    for index in range(entries):
        tag, kind, _, value = struct.unpack_from(order + "HHI4s", file, directory + 2 + 12 * index)
        (values[tag],) = struct.unpack_from(order + ("H" if kind == _TIFF_SHORT else "I"), value)
    return values[_TIFF_WIDTH], values[_TIFF_HEIGHT]
