"""The open connections of one server: which are busy, and which gives way when there are too many.

A connection is busy while a handler works on its request. At all other times it is idle, also
while its head arrives or its reply is written, so a slow peer cannot hold its place.
"""

import socket
import threading
import time
from contextlib import suppress

IDLE_GRACE_SECONDS = 2.0  # a request may be on its way down a connection that looks idle


class ConnectionTable:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._idle_since: dict[socket.socket, float] = {}  # longest idle first
        self._busy: set[socket.socket] = set()
        self.draining = False

    def __len__(self) -> int:
        return len(self._idle_since) + len(self._busy)

    def add(self, sock: socket.socket) -> bool:
        """Say whether there is room. At the limit, the longest idle connection gives way."""
        now = time.monotonic()
        with self._lock:
            if len(self) >= self._limit:
                oldest = next(iter(self._idle_since), None)
                if oldest is None or now - self._idle_since[oldest] < IDLE_GRACE_SECONDS:
                    return False
                self._evict(oldest)
            self._idle_since[sock] = now
            return True

    def remove(self, sock: socket.socket) -> None:
        with self._lock:
            self._idle_since.pop(sock, None)
            self._busy.discard(sock)

    def mark_busy(self, sock: socket.socket) -> bool:
        """False if the connection was evicted while its head arrived."""
        with self._lock:
            if self._idle_since.pop(sock, None) is None:
                return False
            self._busy.add(sock)
            return True

    def mark_idle(self, sock: socket.socket) -> None:
        with self._lock:
            self._busy.discard(sock)
            self._idle_since.setdefault(sock, time.monotonic())

    def start_draining(self) -> None:
        """From now on, each connection closes after its next reply."""
        self.draining = True

    def evict_idle_since(self, moment: float) -> None:
        with self._lock:
            for sock, since in list(self._idle_since.items()):
                if since <= moment:
                    self._evict(sock)

    def _evict(self, sock: socket.socket) -> None:
        del self._idle_since[sock]
        # Shut down below TLS, whose state belongs to the connection's own thread.
        with suppress(OSError):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)
