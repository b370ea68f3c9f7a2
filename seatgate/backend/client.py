"""The one HTTP client: kept-alive connections to one server, with failures named by how far the request got.

It is built on `http.client`, which unlike `urllib` obeys no proxy variable and follows no redirect.
"""

import http.client
import json
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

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


class Client:
    def __init__(self, url: str, tls: ssl.SSLContext | None = None) -> None:
        parts = urlsplit(url)
        self._prefix = parts.path.rstrip("/")
        self._new: partial[http.client.HTTPConnection] = partial(http.client.HTTPConnection, parts.netloc)
        if parts.scheme == "https":
            self._new = partial(http.client.HTTPSConnection, parts.netloc, context=tls or ssl.create_default_context())
        self._idle: deque[tuple[http.client.HTTPConnection, float]] = deque()  # its append and pop need no lock

    def request(
        self, method: str, path: str, body: bytes | None, seconds: float, headers: Mapping[str, str] = JSON_HEADERS
    ) -> Response:
        deadline = time.monotonic() + seconds
        exchange = partial(self._exchange, method, self._prefix + path, body, headers, deadline)
        if reused := self._take_idle():
            try:
                return exchange(reused)
            except _Stale:
                pass  # the server closed it just as we took it; a fresh connection gets one more try
        try:
            return exchange(self._connect(min(seconds, CONNECT_SECONDS)))
        except _Stale:
            raise TransportError("closed the connection without a reply") from None

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _connect(self, seconds: float) -> http.client.HTTPConnection:
        connection = self._new(timeout=seconds)
        try:
            connection.connect()
        except (OSError, UnicodeError) as error:
            connection.close()
            raise Unreachable(f"cannot be reached ({type(error).__name__})") from error
        return connection

    def _take_idle(self) -> http.client.HTTPConnection | None:
        while True:
            try:
                connection, since = self._idle.pop()
            except IndexError:
                return None
            poller = select.poll()
            poller.register(connection.sock, select.POLLIN)
            if time.monotonic() - since < IDLE_SECONDS and not poller.poll(0):  # readable while idle means closed
                return connection
            connection.close()

    def _exchange(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        deadline: float,
        connection: http.client.HTTPConnection,
    ) -> Response:
        sock, reply = connection.sock, None

        def apply_time_left() -> None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            sock.settimeout(left)

        try:
            apply_time_left()
            connection.request(method, path, body, headers)
            if _QUICKACK:  # early shims leave Nagle on, and would wait 40 ms for our delayed ACK
                sock.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)
            reply = connection.getresponse()
            data = bytearray()
            while reply.length != 0 and not reply.isclosed():
                apply_time_left()
                data += reply.read1(1 << 20)
                if len(data) > MAX_REPLY_BYTES:
                    raise http.client.HTTPException
            if reply.length:
                raise http.client.IncompleteRead(b"")
            reply.close()
        except (OSError, http.client.HTTPException, ValueError) as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise TimedOut("did not answer in time") from None
            if reply is None and isinstance(error, (ConnectionError, ssl.SSLEOFError)):
                raise _Stale from None
            raise TransportError("sent a broken reply") from None
        if reply.will_close or len(self._idle) >= MAX_IDLE:
            connection.close()
        else:
            self._idle.append((connection, time.monotonic()))
        return Response(reply.status, reply.headers, bytes(data))
