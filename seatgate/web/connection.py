"""One client connection: read a request, hand it over, write the reply, each under its own deadline."""

import io
import select
import socket
import ssl
import time
from contextlib import suppress
from functools import lru_cache, partial
from http.client import responses
from socketserver import BaseRequestHandler
from typing import TYPE_CHECKING
from wsgiref.handlers import format_date_time

from seatgate.errors import Refusal, caller_left
from seatgate.web import framing
from seatgate.web.messages import Reply, Request, Reserve
from seatgate.web.timed_socket import TimedSocket

if TYPE_CHECKING:
    from seatgate.web.server import Server

IDLE_SECONDS = (
    60.0  # longer than the official SDK keeps a connection, so that the client closes first
)
HEAD_SECONDS = 10.0
BODY_SECONDS = 30.0
WRITE_SECONDS = 60.0
LINGER_SECONDS = 2.0
LINGER_BYTES = 16 << 20
_HANG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_date = lru_cache(maxsize=1)(format_date_time)


def encode_reply(reply: Reply, *, closing: bool, head_only: bool = False) -> bytes:
    extra = "".join([f"{name}: {value}\r\n" for name, value in reply.headers.items()])
    head = (
        f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Unknown')}\r\nDate: {_date(int(time.time()))}\r\n"
        f"Content-Type: {reply.content_type}\r\nContent-Length: {len(reply.body)}\r\n"
        f"Connection: {'close' if closing else 'keep-alive'}\r\n{extra}\r\n"
    ).encode("latin-1")
    return head if head_only else head + reply.body


class Connection(BaseRequestHandler):
    server: "Server"
    request: socket.socket

    def setup(self) -> None:
        self._io = TimedSocket(self.request)
        self._stream = io.BufferedReader(self._io)
        self._unread = False  # whether bytes of the current request may still be on their way

    def handle(self) -> None:
        with suppress(
            OSError
        ):  # the peer left, stayed silent or failed its handshake: nobody is there to tell
            if isinstance(self.client_address, tuple):  # not so on a Unix socket from systemd
                self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if isinstance(self.request, ssl.SSLSocket):
                self.request.settimeout(HEAD_SECONDS)
                self.request.do_handshake()
            self._io.allow(HEAD_SECONDS)
            while self._stream.peek(1) and self._serve_one():
                self._io.allow(IDLE_SECONDS)
            if self._unread:
                self._linger()

    def finish(self) -> None:
        self._stream.close()

    def _serve_one(self) -> bool:
        """Answer one request, and say whether the connection may carry another."""
        self._unread, head = True, None
        try:
            head = self._read_head()
            request = self._as_request(head)
        except Refusal as refusal:
            reply = self.server.refuse(refusal)
        else:
            if not self.server.mark_busy(self.request):
                return False
            reply = self.server.respond(request)
        # Bytes left unread would be taken for the next request.
        closing = self._unread or not (head and head.keeps_alive) or self.server.draining
        self.server.mark_idle(
            self.request
        )  # already, or a peer that never reads could hold its place
        self._io.allow(WRITE_SECONDS)
        self._io.send(
            encode_reply(reply, closing=closing, head_only=bool(head and head.method == "HEAD"))
        )
        return not closing

    def _read_head(self) -> framing.Head:
        self._io.allow(HEAD_SECONDS)
        try:
            return framing.read_head(self._stream)
        except TimeoutError:
            raise Refusal(
                "slow_sender", f"the headers must arrive within {HEAD_SECONDS:g} s"
            ) from None

    def _as_request(self, head: framing.Head) -> Request:
        length = framing.body_length(head)
        if head.headers.get("expect", "100-continue").lower() != "100-continue":
            raise Refusal("expectation_failed", "the only Expect is 100-continue")
        self._unread = length != 0
        path, _, query = head.target.partition("?")
        path = "/" + path.lstrip("/")  # a base URL that ends in a slash doubles it
        return Request(
            head.method,
            path,
            query,
            head.headers,
            partial(self._read_body, head, length),
            self._gone,
        )

    def _read_body(
        self, head: framing.Head, length: int | None, limit: int, reserve: Reserve
    ) -> bytes:
        encoding = framing.content_encoding(head.headers)
        framing.claim(length or 0, 0, limit, reserve)
        self._io.allow(BODY_SECONDS)
        try:
            if (
                "expect" in head.headers and head.version == "HTTP/1.1"
            ):  # only now, which is after auth
                self._io.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            if length is None:
                body = framing.read_chunked(self._stream, limit, reserve)
            else:
                body = framing.read_exactly(self._stream, length)
        except TimeoutError:
            raise Refusal(
                "slow_sender", f"the body must arrive within {BODY_SECONDS:g} s"
            ) from None
        except OSError:
            raise caller_left() from None
        self._unread = False
        return framing.decompress(body, encoding, limit, reserve) if encoding else body

    def _gone(self) -> bool:
        return self._io.shows(_HANG_UP)

    def _linger(self) -> None:
        """Closing over unread bytes resets the connection, and the reset can destroy the reply on its way."""
        self.request.shutdown(socket.SHUT_WR)
        self._io.allow(LINGER_SECONDS)
        left = LINGER_BYTES
        while left > 0 and (discarded := self._stream.read1(1 << 16)):
            left -= len(discarded)
