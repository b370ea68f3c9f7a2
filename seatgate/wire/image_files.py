"""What an image file's header says.

Nothing is decoded, so a small file that would inflate to gigabytes costs only a look at its start.
"""

import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

MAX_HEADER_SEGMENTS = 4096
MAX_PNG_CHUNKS = 65_536

Dimensions = tuple[int, int]


@dataclass(frozen=True)
class Format:
    name: str
    signature: bytes  # a pattern for a file's first bytes
    read_dimensions: Callable[[bytes], Dimensions]
    ending: bytes = b""  # a whole file's last bytes, if the format fixes them

    def dimensions(self, data: bytes) -> Dimensions | None:
        """Width and height, or None if the header is broken."""
        try:
            width, height = self.read_dimensions(data)
        except (struct.error, LookupError, ValueError):
            return None
        return (width, height) if width and height else None

    def is_whole(self, data: bytes) -> bool:
        if self.name == "webp":
            return len(data) == 8 + int.from_bytes(data[4:8], "little")
        return bool(self.ending) and data.endswith(self.ending)


def format_of(data: bytes) -> Format | None:
    return next((each for each in FORMATS if re.match(each.signature, data, re.DOTALL)), None)


def png_is_intact(data: bytes) -> bool:
    """Whether every chunk passes its checksum. vLLM's decoder can read damaged pixels unawares."""
    view = memoryview(data)
    at = 8
    for _ in range(MAX_PNG_CHUNKS):
        end = at + 8 + int.from_bytes(view[at : at + 4])
        if view[end : end + 4] != zlib.crc32(view[at + 4 : end]).to_bytes(4):
            return False
        if data[at + 4 : at + 8] == b"IEND":
            return True
        at = end + 4
    return False


def _png(data: bytes) -> Dimensions:
    """A file may repeat its header chunk, and a decoder believes the last."""
    found = (0, 0)
    at = 8
    for _ in range(MAX_HEADER_SEGMENTS):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IDAT":
            return found
        if kind == b"IHDR":
            found = struct.unpack_from(">II", data, at + 8)
        at += 12 + length
    raise ValueError


def _jpeg(data: bytes) -> Dimensions:
    """From the last frame header before the first scan."""
    width = height = 0
    at = 2
    for _ in range(MAX_HEADER_SEGMENTS):
        at = data.index(b"\xff", at)
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker == 0xDA:
            return width, height
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
            height, width = struct.unpack_from(">HH", data, at + 5)
        stands_alone = marker in (0x00, 0xFF) or 0xD0 <= marker <= 0xD9
        at += 1 if stands_alone else 2 + length
    raise ValueError


def _gif(data: bytes) -> Dimensions:
    """The screen's size, or more if the first frame reaches beyond it."""
    screen_width, screen_height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13
    if flags & 0x80:  # a colour table follows
        at += 3 * (2 << (flags & 7))
    in_extension = False
    for _ in range(MAX_HEADER_SEGMENTS):
        if in_extension:  # blocks that each start with their length, up to an empty one
            in_extension = data[at] != 0
            at += 1 + data[at]
        elif data[at] == ord("!"):
            in_extension = True
            at += 2
        elif data[at] == ord(","):
            left, top, width, height = struct.unpack_from("<4H", data, at + 1)
            return max(screen_width, left + width), max(screen_height, top + height)
        else:
            break
    raise ValueError


def _webp(data: bytes) -> Dimensions:
    kind = data[12:16]
    if kind == b"VP8X":  # extended
        width, height = struct.unpack_from("3s3s", data, 24)
        return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    if kind == b"VP8L":  # lossless
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return width & 0x3FFF, height & 0x3FFF
    raise ValueError


def _bmp(data: bytes) -> Dimensions:
    (header_size,) = struct.unpack_from("<I", data, 14)
    width, height = struct.unpack_from("<HH" if header_size == 12 else "<Ii", data, 18)
    return width, abs(height)  # a negative height means that the rows run downward


def _tiff(data: bytes) -> Dimensions:
    order = "<" if data.startswith(b"II") else ">"
    (directory,) = struct.unpack_from(order + "I", data, 4)
    (entries,) = struct.unpack_from(order + "H", data, directory)
    values = {}
    for index in range(min(entries, MAX_HEADER_SEGMENTS)):
        at = directory + 2 + 12 * index
        tag, kind = struct.unpack_from(order + "HH", data, at)
        (values[tag],) = struct.unpack_from(order + ("H" if kind == 3 else "I"), data, at + 8)
    return values[256], values[257]


FORMATS = (
    Format("png", rb"\x89PNG\r\n\x1a\n", _png, b"IEND\xaeB`\x82"),
    Format("jpeg", rb"\xff\xd8\xff", _jpeg, b"\xff\xd9"),
    Format("gif", rb"GIF8[79]a", _gif, b";"),
    Format("webp", rb"RIFF....WEBP", _webp),
    Format("bmp", rb"BM", _bmp),
    Format("tiff", rb"II\*\x00|MM\x00\*", _tiff),
)
