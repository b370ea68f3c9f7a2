"""sd_listen_fds(3) and sd_notify(3), the two systemd protocols. Both do nothing elsewhere."""

import os
import socket
from contextlib import suppress

from seatgate.errors import SetupError

FIRST_DESCRIPTOR = 3


def inherited_listener() -> socket.socket | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    if os.environ.get("LISTEN_FDS") != "1":
        raise SetupError(
            "systemd must pass exactly one socket; keep one ListenStream= line in seatgate.socket"
        )
    return socket.socket(fileno=FIRST_DESCRIPTOR)


def notify(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            sock.sendto(
                "\n".join(assignments).encode(),
                "\0" + address[1:] if address[0] == "@" else address,
            )
