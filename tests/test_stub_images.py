import base64
import struct

import pytest

from shim_stub.images import count_tokens, png

MAX_PIXELS = 1_048_576


def uri(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def webp(chunk):
    return b"RIFF\0\0\0\0WEBP" + chunk


# What a real vLLM counts for a model with Qwen3.5's image processor.
@pytest.mark.parametrize(
    ("size", "tokens"), [((1, 1), 64), ((640, 480), 300), ((1920, 1080), 1008)]
)
def test_an_image_is_scaled_to_whole_tiles(size, tokens):
    assert count_tokens(png(*size), MAX_PIXELS) == tokens


@pytest.mark.parametrize(
    "header",
    [
        b"GIF89a" + struct.pack("<HH", 640, 480),
        b"\xff\xd8\xff\xe0\0\x04JF\xff\xc2\0\x11\x08" + struct.pack(">HH", 480, 640),
        b"BM" + bytes(12) + struct.pack("<Iii", 40, 640, -480),
        b"MM\0*" + struct.pack(">IH HHIHxx HHII", 8, 2, 256, 3, 1, 640, 257, 4, 1, 480),
        webp(b"VP8 " + bytes(10) + struct.pack("<HH", 640, 480)),
        webp(b"VP8L" + bytes(5) + struct.pack("<I", 639 | 479 << 14)),
        webp(b"VP8X" + bytes(8) + (639).to_bytes(3, "little") + (479).to_bytes(3, "little")),
    ],
)
def test_each_format_gives_its_size(header):
    assert count_tokens(uri(header), MAX_PIXELS) == 300


@pytest.mark.parametrize(
    "url",
    [
        "https://example.invalid/a.png",
        "data:image/png;base64,not base64",
        uri(b"hello world"),
        uri(b"\xff\xd8\xff\xe0\0\0"),
        uri(b"GIF89a\0\0\0\0"),
        uri(b"II*\0" + struct.pack("<IH", 8, 0)),
        png(201, 1),
    ],
)
def test_anything_else_is_refused(url):
    with pytest.raises(ValueError):
        count_tokens(url, MAX_PIXELS)
