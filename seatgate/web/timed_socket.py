"""Socket I/O under one deadline.

A socket's own timeout starts anew with each byte, so a trickle never meets it.
"""

import io
import select
import socket
import time
from typing import Any

SLACK_SECONDS = 0.05


class TimedSocket(io.RawIOBase):
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._deadline = 0.0

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._apply_time_left()
        return self.sock.recv_into(buffer)

    def send(self, data: bytes) -> None:
        self._apply_time_left()
        self.sock.sendall(data)

    def shows(self, events: int, seconds: float = 0.0) -> bool:
        """Whether any of these `poll` events comes in time. `select` fails on high descriptors."""
        descriptor = self.sock.fileno()
        if descriptor < 0:
            return True
        poller = select.poll()
        poller.register(descriptor, events)
        return bool(poller.poll(seconds * 1000))

    def _apply_time_left(self) -> None:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        # Setting a timeout costs a system call, and the current one is usually close enough.
        current = self.sock.gettimeout() or 0
        if not left <= current <= left + SLACK_SECONDS:
            self.sock.settimeout(left + SLACK_SECONDS / 2)
