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
    head = (
        f"POST {path} HTTP/1.1\r\nHost: seat\r\nUser-Agent: bench\r\nAccept: */*\r\n"
        f"Authorization: Bearer {token}\r\n"
        f"Connection: {'keep-alive' if keep_alive else 'close'}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def connect(url: str) -> socket.socket:
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname, parts.port or 80), timeout=120)


def answers_per_second(
    url: str, requests: Iterator[bytes], connections: int, seconds: float, keep: bool = True
) -> float:
    """Only 200s count. A connection that is reset is opened again."""
    selector, answered = selectors.DefaultSelector(), 0

    def open_one() -> None:
        parts, sock = urlsplit(url), socket.socket()
        sock.setblocking(False)  # so that a full backlog holds up this connection alone
        sock.connect_ex((parts.hostname, parts.port or 80))
        selector.register(sock, selectors.EVENT_WRITE, (sock, bytearray()))

    for _ in range(connections):
        open_one()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for key, events in selector.select(0.01):
            sock, received = key.data
            with suppress(OSError):
                if events & selectors.EVENT_WRITE:
                    sock.sendall(next(requests))
                    selector.modify(sock, selectors.EVENT_READ, key.data)
                    continue
                received += (data := sock.recv(1 << 16))
                head, found, body = received.partition(b"\r\n\r\n")
                if data and not (
                    found and (length := _LENGTH.search(head)) and len(body) >= int(length[1])
                ):
                    continue
                answered += bool(data) and head.startswith(b"HTTP/1.1 200")
                if data and keep:
                    received.clear()
                    sock.sendall(next(requests))
                    continue
            selector.unregister(sock)
            sock.close()
            open_one()
    for key in list(selector.get_map().values()):
        key.data[0].close()
    return answered / seconds
