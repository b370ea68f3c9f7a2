"""The open connections of one server, and which gives way when there are too many.

A connection is busy while a handler works on its request, and then it never gives way. At all other
times it is idle, also while its head arrives or its reply is written, so a slow peer cannot hold
its place.

A connection is anonymous until a reply says that its caller is known, and again after a reply that
says otherwise. Anonymous ones give way first, in the order in which they became so, however active
they are. A newcomer is anonymous too, but all older ones go before it, which leaves it the time to
send its request.
"""

import socket
import threading
import time
from contextlib import suppress

IDLE_GRACE_SECONDS = 2.0  # a request may be on its way down a connection that looks idle
MANY_ANONYMOUS = 256  # from this number on, they get no grace


class ConnectionTable:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._many_anonymous = min(MANY_ANONYMOUS, limit // 2)
        self._lock = threading.Lock()
        # Each connection is in one of the first two. Both of the others are in order of time.
        self._busy: set[socket.socket] = set()
        self._idle_since: dict[socket.socket, float] = {}
        self._anonymous_since: dict[socket.socket, float] = {}
        self.draining = False

    def __len__(self) -> int:
        with self._lock:
            return self._count_locked()

    @property
    def anonymous(self) -> int:
        return len(self._anonymous_since)

    def add(self, sock: socket.socket) -> bool:
        """Say whether there is room, if need be at another connection's expense."""
        with self._lock:
            now = time.monotonic()
            if self._count_locked() >= self._limit and not self._make_room_locked(now):
                return False
            self._idle_since[sock] = now
            self._anonymous_since[sock] = now
            return True

    def make_room(self) -> None:
        """Close one connection that can be spared, because the system is short of something."""
        with self._lock:
            self._make_room_locked(time.monotonic())

    def remove(self, sock: socket.socket) -> None:
        with self._lock:
            self._remove_locked(sock)

    def mark_busy(self, sock: socket.socket) -> bool:
        """False if the connection was evicted while its head arrived."""
        with self._lock:
            if self._idle_since.pop(sock, None) is None:
                return False
            self._busy.add(sock)
            return True

    def mark_idle(self, sock: socket.socket, *, anonymous: bool) -> None:
        with self._lock:
            if sock not in self._busy:  # its request was malformed, or it was evicted
                return
            now = time.monotonic()
            self._busy.remove(sock)
            self._idle_since[sock] = now
            if anonymous:
                self._anonymous_since.setdefault(sock, now)
            else:
                self._anonymous_since.pop(sock, None)

    def start_draining(self) -> None:
        """From now on, each connection closes after its next reply."""
        self.draining = True

    def evict_idle_since(self, moment: float) -> None:
        with self._lock:
            for sock, since in list(self._idle_since.items()):
                if since <= moment:
                    self._evict_locked(sock)

    def _count_locked(self) -> int:
        return len(self._busy) + len(self._idle_since)

    def _make_room_locked(self, now: float) -> bool:
        sock = self._spare_anonymous_locked(now) or self._spare_idle_locked(now)
        if sock:
            self._evict_locked(sock)
        return sock is not None

    def _spare_anonymous_locked(self, now: float) -> socket.socket | None:
        many = len(self._anonymous_since) > self._many_anonymous
        for sock, since in self._anonymous_since.items():
            if sock not in self._busy:
                return sock if many or now - since >= IDLE_GRACE_SECONDS else None
        return None

    def _spare_idle_locked(self, now: float) -> socket.socket | None:
        oldest = next(iter(self._idle_since), None)
        if oldest and now - self._idle_since[oldest] >= IDLE_GRACE_SECONDS:
            return oldest
        return None

    def _evict_locked(self, sock: socket.socket) -> None:
        self._remove_locked(sock)
        # Shut down below TLS, whose state belongs to the connection's own thread.
        with suppress(OSError):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _remove_locked(self, sock: socket.socket) -> None:
        self._busy.discard(sock)
        self._idle_since.pop(sock, None)
        self._anonymous_since.pop(sock, None)
