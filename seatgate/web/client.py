"""The one HTTP client: kept-alive connections to one server, with failures named by how far the request got.

Replies are parsed by `http.client`. Unlike `urllib`, it obeys no proxy variable and follows no redirect.
"""

import http.client
import io
import json
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlsplit

from seatgate.web.timed_socket import TimedSocket

CONNECT_SECONDS = 2.0
IDLE_SECONDS = 3.0  # vLLM closes an idle connection after 5 s
MAX_IDLE = 128
MAX_REPLY_BYTES = 128 << 20
JSON_HEADERS = {"Content-Type": "application/json"}
_QUICKACK = getattr(socket, "TCP_QUICKACK", None)


class TransportError(Exception):
    """No whole reply came. The message names no address and quotes no body."""


class Unreachable(TransportError):
    """No connection was made, so nothing was delivered."""


class TimedOut(TransportError):
    """The request may have been delivered, and may still be running."""


class _Stale(Exception):
    """The connection broke before any reply began."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> dict[str, Any]:
        """The body if it is a JSON object, else an empty one."""
        try:
            value = _decode(self.body.decode())
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}


def _not_json(constant: str) -> None:
    raise ValueError(constant)


_decode = json.JSONDecoder(parse_constant=_not_json).decode


class _Link(TimedSocket):
    """A connection, in the shape that `http.client.HTTPResponse` reads from."""

    idle_since = 0.0
    interrupted = False

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, 1 << 16)

    def close(self) -> None:
        """A response closes its file when it ends, but the connection lives on."""


class Client:
    def __init__(self, url: str, tls: ssl.SSLContext | None = None) -> None:
        self._url = urlsplit(url)
        self._tls = (tls or ssl.create_default_context()) if self._url.scheme == "https" else None
        self._address = self._url.hostname, self._url.port or (443 if self._tls else 80)
        self._idle: deque[_Link] = deque()  # its append and pop need no lock
        self._active: set[_Link] = set()

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None,
        seconds: float,
        headers: Mapping[str, str] = JSON_HEADERS,
    ) -> Response:
        """The path and the headers are sent as they are, so they must be well formed."""
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        length = "" if body is None else f"Content-Length: {len(body)}\r\n"
        head = f"{method} {self._url.path}{path} HTTP/1.1\r\nHost: {self._url.netloc}\r\n{fields}{length}\r\n"
        message = head.encode("latin-1") + (
            body or b""
        )  # one write, where `HTTPConnection` makes two
        if reused := self._take_idle():
            with suppress(
                _Stale
            ):  # the server closed it just as we took it; a fresh connection gets one more try
                return self._exchange(reused, method, message, seconds)
        try:
            return self._exchange(
                self._connect(min(seconds, CONNECT_SECONDS)), method, message, seconds
            )
        except _Stale:
            raise TransportError("closed the connection without a reply") from None

    def interrupt(self) -> None:
        """Make the requests that are under way fail now."""
        for link in self._active.copy():
            link.interrupted = True
            with suppress(OSError):
                socket.socket.shutdown(link.sock, socket.SHUT_RDWR)

    def _connect(self, seconds: float) -> _Link:
        try:
            sock = socket.create_connection(self._address, seconds)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return _Link(
                self._tls.wrap_socket(sock, server_hostname=self._address[0]) if self._tls else sock
            )
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"cannot be reached ({type(error).__name__})") from error

    def _take_idle(self) -> _Link | None:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return None
            # Readable while idle means closed.
            if time.monotonic() - link.idle_since < IDLE_SECONDS and not link.shows(select.POLLIN):
                return link
            link.sock.close()

    def _exchange(self, link: _Link, method: str, message: bytes, seconds: float) -> Response:
        reply, began = http.client.HTTPResponse(cast(socket.socket, link), method=method), False
        self._active.add(link)
        try:
            link.allow(seconds)
            link.send(message)
            if _QUICKACK:  # early shims leave Nagle on, and would wait 40 ms for our delayed ACK
                link.sock.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)
            reply.begin()
            began = True
            data = reply.read(MAX_REPLY_BYTES)
            if reply.length or len(data) == MAX_REPLY_BYTES:  # cut short, or too long
                raise http.client.IncompleteRead(b"")
        except (OSError, http.client.HTTPException, ValueError) as error:
            link.sock.close()
            if isinstance(error, TimeoutError):
                raise TimedOut("did not answer in time") from None
            if (
                not began
                and not link.interrupted
                and isinstance(error, (ConnectionError, ssl.SSLEOFError))
            ):
                raise _Stale from None
            raise TransportError("sent no whole reply") from None
        finally:
            self._active.discard(link)
        if reply.will_close or len(self._idle) >= MAX_IDLE:
            link.sock.close()
        else:
            link.idle_since = time.monotonic()
            self._idle.append(link)
        return Response(reply.status, reply.headers, data)
