"""Reading one HTTP reply. Touches no socket.

`http.client` parses headers as an e-mail, which costs a quarter of a small request's CPU time.
"""

import re
from http.client import HTTPMessage
from io import BufferedIOBase
from typing import NamedTuple

from seatgate.errors import Refusal
from seatgate.web import framing

_STATUS_LINE = re.compile(rb"(HTTP/1\.[01]) ([1-9][0-9][0-9])(?: [^\r\n]*)?\r?\n")
_WITHOUT_BODY = (204, 304)


class MalformedReply(Exception):
    """It is not HTTP, is cut short, or is too long."""


class WholeReply(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes
    keeps_alive: bool


def read_reply(stream: BufferedIOBase, method: str, limit: int) -> WholeReply:
    try:
        status, head = _read_head(stream)
        while status < 200:  # such as 100 Continue
            status, head = _read_head(stream)
        keeps_alive = head.keeps_alive
        if method == "HEAD" or status in _WITHOUT_BODY:
            body = b""
        elif "content-length" in head.headers or "transfer-encoding" in head.headers:
            body = _read_framed(stream, head, limit)
        else:  # it ends when the connection does
            body = stream.read(limit + 1)
            keeps_alive = False
    except Refusal:
        raise MalformedReply from None
    if len(body) > limit:
        raise MalformedReply
    headers = HTTPMessage()
    for name, value in head.headers.items():
        headers.set_raw(name, value)
    return WholeReply(status, headers, body, keeps_alive)


def _read_head(stream: BufferedIOBase) -> tuple[int, framing.Head]:
    line = _STATUS_LINE.fullmatch(stream.readline(framing.MAX_HEAD_BYTES))
    if not line:
        raise MalformedReply
    fields = framing.read_fields(stream, framing.MAX_HEAD_BYTES)
    return int(line[2]), framing.Head("", "", line[1].decode(), fields)


def _read_framed(stream: BufferedIOBase, head: framing.Head, limit: int) -> bytes:
    length = framing.body_length(head)
    if length is None:
        return framing.read_chunked(stream, limit, lambda _: None)
    if length > limit:
        raise MalformedReply
    return framing.read_exactly(stream, length)
