"""A closed-loop load generator on one thread, cheap enough to share cores with what it loads."""

import re
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def raw_request(path: str, body: bytes, token: str, keep_alive: bool = True) -> bytes:
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: gateway",
        "User-Agent: bench",
        "Accept: */*",
        f"Authorization: Bearer {token}",
        f"Connection: {'keep-alive' if keep_alive else 'close'}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


def connect(url: str) -> socket.socket:
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname, parts.port or 80), timeout=120)


def answers_per_second(
    url: str, requests: Iterator[bytes], connections: int, seconds: float, keep: bool = True
) -> float:
    """Only 200s count. A connection that is reset is opened again."""
    load = _Load(url, requests, keep)
    for _ in range(connections):
        load.open()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        load.poll()
    load.close()
    return load.answered / seconds


class _Load:
    def __init__(self, url: str, requests: Iterator[bytes], keep: bool) -> None:
        parts = urlsplit(url)
        self._address = parts.hostname, parts.port or 80
        self._requests = requests
        self._keep = keep
        self._selector = selectors.DefaultSelector()
        self.answered = 0

    def open(self) -> None:
        sock = socket.socket()
        sock.setblocking(False)  # so that a full backlog holds up this connection alone
        sock.connect_ex(self._address)
        self._selector.register(sock, selectors.EVENT_WRITE, (sock, bytearray()))

    def poll(self) -> None:
        for key, events in self._selector.select(0.01):
            sock, received = key.data
            with suppress(OSError):
                if events & selectors.EVENT_WRITE:
                    sock.sendall(next(self._requests))
                    self._selector.modify(sock, selectors.EVENT_READ, key.data)
                    continue
                if self._receive(sock, received):
                    continue
            self._selector.unregister(sock)
            sock.close()
            self.open()

    def close(self) -> None:
        for key in self._selector.get_map().values():
            key.data[0].close()
        self._selector.close()

    def _receive(self, sock: socket.socket, received: bytearray) -> bool:
        """Whether the connection stays open."""
        data = sock.recv(1 << 16)
        if not data:
            return False
        received += data
        head, found, body = received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not found or not length or len(body) < int(length[1]):
            return True
        if head.startswith(b"HTTP/1.1 200"):
            self.answered += 1
        if self._keep:
            received.clear()
            sock.sendall(next(self._requests))
        return self._keep
