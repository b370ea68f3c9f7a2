"""The open connections of one server, and which gives way when there are too many.

A connection is busy while a handler works on its request, and then it never gives way. At all other
times it is idle, also while its head arrives or its reply is written, so a slow peer cannot hold
its place.

An idle connection is anonymous unless its last reply went to a known caller. Anonymous ones give
way first, the longest idle first. A newcomer is anonymous too, but all that were there before it
go before it, which leaves it the time to send its request.
"""

import socket
import threading
import time
from contextlib import suppress

IDLE_GRACE_SECONDS = 2.0  # a request may be on its way down a connection that looks idle
MANY_ANONYMOUS = 256  # when there are more, they get no grace

IdleSince = dict[socket.socket, float]  # the longest idle first


class ConnectionTable:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._many_anonymous = min(MANY_ANONYMOUS, limit // 2)
        self._lock = threading.Lock()
        # Each connection is in one of these three.
        self._busy: set[socket.socket] = set()
        self._known: IdleSince = {}
        self._anonymous: IdleSince = {}
        self.draining = False

    def __len__(self) -> int:
        with self._lock:
            return self._count_locked()

    @property
    def anonymous(self) -> int:
        return len(self._anonymous)

    def add(self, sock: socket.socket) -> bool:
        """Say whether there is room, if need be at another connection's expense."""
        with self._lock:
            now = time.monotonic()
            if self._count_locked() >= self._limit:
                spare = self._spare_locked(now)
                if spare is None:
                    return False
                self._evict_locked(spare)
            self._anonymous[sock] = now
            return True

    def remove(self, sock: socket.socket) -> None:
        with self._lock:
            self._remove_locked(sock)

    def mark_busy(self, sock: socket.socket) -> bool:
        """False if the connection was evicted while its head arrived."""
        with self._lock:
            if not self._remove_locked(sock):
                return False
            self._busy.add(sock)
            return True

    def mark_idle(self, sock: socket.socket, *, anonymous: bool) -> None:
        with self._lock:
            if self._remove_locked(sock):
                idle = self._anonymous if anonymous else self._known
                idle[sock] = time.monotonic()

    def start_draining(self) -> None:
        """From now on, each connection closes after its next reply."""
        self.draining = True

    def evict_idle_since(self, moment: float) -> None:
        with self._lock:
            for sock, since in (self._known | self._anonymous).items():
                if since <= moment:
                    self._evict_locked(sock)

    def evict_half_of_anonymous(self) -> None:
        """For when descriptors or threads run out, which the rest of the program needs too."""
        with self._lock:
            for sock in list(self._anonymous)[: len(self._anonymous) // 2]:
                self._evict_locked(sock)

    def _count_locked(self) -> int:
        return len(self._busy) + len(self._known) + len(self._anonymous)

    def _spare_locked(self, now: float) -> socket.socket | None:
        if len(self._anonymous) > self._many_anonymous:
            return next(iter(self._anonymous))
        for idle in self._anonymous, self._known:
            oldest = next(iter(idle), None)
            if oldest and now - idle[oldest] >= IDLE_GRACE_SECONDS:
                return oldest
        return None

    def _evict_locked(self, sock: socket.socket) -> None:
        self._remove_locked(sock)
        # Shut down below TLS, whose state belongs to the connection's own thread.
        with suppress(OSError):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _remove_locked(self, sock: socket.socket) -> bool:
        """False if it was gone already."""
        present = sock in self._busy or sock in self._known or sock in self._anonymous
        self._busy.discard(sock)
        self._known.pop(sock, None)
        self._anonymous.pop(sock, None)
        return present
