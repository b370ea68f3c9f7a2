"""Where a request's head and body end, and what the body decodes to. Takes a stream; touches no socket.

Whatever two HTTP programs might read differently is refused, not repaired.
"""

import re
import sys
import zlib
from contextlib import suppress
from io import BufferedIOBase
from typing import Any, NamedTuple

from seatgate.errors import Refusal
from seatgate.web.messages import Reserve

MAX_HEAD_BYTES = 32 * 1024
MAX_HEADERS = 100
MAX_CHUNKS = 2**18
MAX_FRAMES = 64
STEP_BYTES = 1 << 16
_TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_REQUEST_LINE = re.compile(rf"({_TOKEN}) ([!-~]+) (HTTP/1\.[01])\r?\n")
_FIELD = re.compile(rf"({_TOKEN}):([\t -~\x80-\xff]*)\r?\n")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,8})(?:[ \t]*;[\t -~]*)?\r\n")
_LENGTH = re.compile(r"[0-9]{1,18}")
_EMPTY_LINES = ("\r\n", "\n")
_SINGLE_FIELDS = ("authorization", "content-length", "host")

_DECOMPRESSORS: dict[str, Any] = {"gzip": lambda: zlib.decompressobj(wbits=31)}
_DECOMPRESSION_ERRORS: tuple[type[Exception], ...] = (zlib.error,)
if sys.version_info >= (3, 14):
    try:
        from compression import zstd
    except ImportError:  # an optional part of a Python build
        pass
    else:
        _DECOMPRESSORS["zstd"] = zstd.ZstdDecompressor
        _DECOMPRESSION_ERRORS += (zstd.ZstdError,)
ENCODINGS = tuple(_DECOMPRESSORS)


class Head(NamedTuple):
    method: str
    target: str
    version: str
    headers: dict[str, str]  # by lower-case name

    @property
    def keeps_alive(self) -> bool:
        options = self.headers.get("connection", "").lower()
        return "close" not in options and (self.version == "HTTP/1.1" or "keep-alive" in options)


def _malformed(problem: str) -> Refusal:
    return Refusal("bad_request", problem)


def _too_large(limit: int) -> Refusal:
    return Refusal(
        "body_too_large",
        f"body over {limit >> 20} MiB",
        "send a shorter state or fewer questions",
        terse=True,
    )


def read_head(stream: BufferedIOBase) -> Head:
    """`http.server` would accept much that this refuses, so it is not asked to read the same lines again."""
    line = _read_line(stream, MAX_HEAD_BYTES)
    if line in _EMPTY_LINES:  # some clients end a body with a spare one
        line = _read_line(stream, MAX_HEAD_BYTES)
    if not (start := _REQUEST_LINE.fullmatch(line)):
        raise _malformed("the request line must read METHOD /path HTTP/1.1")
    return Head(start[1], start[2], start[3], _read_fields(stream, MAX_HEAD_BYTES - len(line)))


def _read_line(stream: BufferedIOBase, room: int) -> str:
    if len(line := stream.readline(room + 1)) > room:
        raise Refusal(
            "head_too_large", f"the request line and headers must fit {MAX_HEAD_BYTES >> 10} KiB"
        )
    return line.decode("latin-1")


def _read_fields(stream: BufferedIOBase, room: int) -> dict[str, str]:
    headers: dict[str, str] = {}
    for _ in range(MAX_HEADERS + 1):
        if (line := _read_line(stream, room)) in _EMPTY_LINES:
            return headers
        room -= len(line)
        if not (field := _FIELD.fullmatch(line)):
            raise _malformed(
                "each header must be one line that reads Name: value, and an empty line must follow"
            )
        name, value = field[1].lower(), field[2].strip(" \t")
        if name in headers and name in _SINGLE_FIELDS:
            raise _malformed(f"send the {name} header once")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    raise Refusal("head_too_large", f"send at most {MAX_HEADERS} headers")


def body_length(head: Head) -> int | None:
    """The declared length, or None for a chunked body."""
    headers = head.headers
    if "transfer-encoding" in headers:
        if "content-length" in headers:
            raise _malformed("send either Content-Length or Transfer-Encoding, not both")
        if headers["transfer-encoding"].lower() != "chunked" or head.version != "HTTP/1.1":
            raise _malformed("the only Transfer-Encoding is chunked, in HTTP/1.1")
        return None
    if not _LENGTH.fullmatch(length := headers.get("content-length", "0")):
        raise _malformed("Content-Length must be plain digits")
    return int(length)


def content_encoding(headers: dict[str, str]) -> str | None:
    encoding = headers.get("content-encoding", "").lower().removeprefix("x-")
    if encoding in ("", "identity", "utf-8"):  # some clients name the character set here
        return None
    if encoding in ENCODINGS:
        return encoding
    problem = f"Content-Encoding must be absent or one of: {', '.join(ENCODINGS)}"
    if encoding == "zstd":
        problem = "this Python has no zstd: pass compression=False to the SDK client, or run seatgate on Python 3.14"
    raise Refusal(
        "unsupported_encoding", problem, extra_headers={"Accept-Encoding": ", ".join(ENCODINGS)}
    )


def claim(size: int, already: int, limit: int, reserve: Reserve) -> None:
    if already + size > limit:
        raise _too_large(limit)
    reserve(size)


def read_exactly(stream: BufferedIOBase, length: int) -> bytes:
    if len(data := stream.read(length)) < length:
        raise _malformed("the body is shorter than its declared length")
    return data


def read_chunked(stream: BufferedIOBase, limit: int, reserve: Reserve) -> bytes:
    body = bytearray()
    for _ in range(MAX_CHUNKS):
        if not (match := _CHUNK_SIZE.fullmatch(stream.readline(256))):
            raise _malformed("a chunk must start with its size in hexadecimal, then CRLF")
        if not (size := int(match[1], 16)):
            _read_fields(stream, MAX_HEAD_BYTES)  # trailers, which nothing uses
            return bytes(body)
        claim(size, len(body), limit, reserve)
        body += read_exactly(stream, size)
        if stream.read(2) != b"\r\n":
            raise _malformed("a chunk must end with CRLF")
    raise _malformed(f"the body has over {MAX_CHUNKS} chunks; send larger ones")


def decompress(data: bytes, encoding: str, limit: int, reserve: Reserve) -> bytes:
    """In steps, each reserved before the next, or many tiny bodies could inflate at once past every bound."""
    body = bytearray()
    with suppress(*_DECOMPRESSION_ERRORS):
        for _ in range(MAX_FRAMES):
            decompressor = _DECOMPRESSORS[encoding]()
            while not decompressor.eof and (step := decompressor.decompress(data, STEP_BYTES)):
                claim(len(step), len(body), limit, reserve)
                body += step
                data = getattr(
                    decompressor, "unconsumed_tail", b""
                )  # zlib hands back what zstd keeps
            if not decompressor.eof:
                break
            if not (data := decompressor.unused_data):
                return bytes(body)
    raise _malformed(
        f"the body is not whole {encoding} data in at most {MAX_FRAMES} frames; check Content-Encoding"
    )
