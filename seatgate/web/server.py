"""The listener: a thread for each connection, a cap on their number, and a drain that loses no request."""

import errno
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any

from seatgate.errors import Refusal, SetupError
from seatgate.web.connection import Connection, encode_reply
from seatgate.web.messages import Reply, Request, refusal_reply
from seatgate.web.threads import Threads

BACKLOG = 1024
IDLE_GRACE_SECONDS = 2.0  # a request may be on its way down a connection that looks idle


def listen(host: str, port: int) -> socket.socket:
    """Bind without the name lookup of `HTTPServer.server_bind`, which stalls where there is no DNS."""
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        cause = errno.errorcode.get(getattr(error, "errno", 0), "not an address")
        remedy = (
            "stop what uses it or choose another port"
            if cause == "EADDRINUSE"
            else "check the address and port"
        )
        raise SetupError(f"cannot listen on {host} port {port} ({cause}); {remedy}") from None


class Server(ThreadingHTTPServer):
    def __init__(
        self,
        listener: socket.socket,
        respond: Callable[[Request], Reply],
        refuse: Callable[[Refusal], Reply] = refusal_reply,
        *,
        max_connections: int,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`respond` answers every request and never raises; `refuse` answers what did not parse as one."""
        super().__init__(("", 0), Connection, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        listener.setblocking(False)
        self.respond, self.refuse, self.tls = respond, refuse, tls
        self.draining = False
        self._max_connections = max_connections
        self._threads_kept = Threads("connection")
        self._lock = threading.Lock()
        self._idle: dict[
            socket.socket, float
        ] = {}  # since when, oldest first; all that no handler is working for
        self._busy: set[socket.socket] = set()

    @property
    def connections(self) -> int:
        return len(self._idle) + len(self._busy)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.1,), name="accept", daemon=True).start()

    def stop_accepting(self) -> None:
        self.draining = True
        self.shutdown()
        with suppress(
            OSError
        ):  # the kernel has already said yes to these, and closing would reset them
            for _ in range(BACKLOG):
                self.process_request(*self.get_request())
        self.socket.close()

    def drain(self, seconds: float, idle_grace: float = IDLE_GRACE_SECONDS) -> bool:
        """Wait for the connections to end, and say whether they all did."""
        started = time.monotonic()
        while self.connections and (now := time.monotonic()) - started < seconds:
            with self._lock:
                for sock, since in list(self._idle.items()):
                    if now - max(since, started) >= idle_grace:
                        self._evict(sock)
            time.sleep(0.01)
        return not self.connections

    def mark_busy(self, sock: socket.socket) -> bool:
        """False if the connection was evicted while its head arrived."""
        with self._lock:
            if self._idle.pop(sock, None) is None:
                return False
            self._busy.add(sock)
            return True

    def mark_idle(self, sock: socket.socket) -> None:
        with self._lock:
            self._busy.discard(sock)
            self._idle.setdefault(sock, time.monotonic())

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            sock, address = self.socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(0.1)  # the listener stays readable, so the accept loop would spin
            raise
        if (
            self.tls
        ):  # the handshake is left to the connection's thread, where a silent client blocks nobody
            sock = self.tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return sock, address

    def process_request(self, request: Any, client_address: Any) -> None:
        if self._make_room(request):
            with suppress(RuntimeError):  # the system is out of threads
                return self._threads_kept.run(
                    partial(self.process_request_thread, request, client_address)
                )
        if not self.tls:
            with suppress(OSError):
                request.setblocking(False)
                refusal = Refusal("seat_full", "too many connections are open; retry later")
                request.send(encode_reply(self.refuse(refusal), closing=True))
                request.recv(1 << 16)  # unread bytes would turn the close into a reset
        return self.shutdown_request(request)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._idle.pop(request, None)
            self._busy.discard(request)
        request.close()

    def _make_room(self, sock: socket.socket) -> bool:
        """At the cap, the longest idle connection gives way, so that idlers without a key cannot lock callers out."""
        now = time.monotonic()
        with self._lock:
            if self.connections >= self._max_connections:
                oldest = next(iter(self._idle), None)
                if oldest is None or now - self._idle[oldest] < IDLE_GRACE_SECONDS:
                    return False
                self._evict(oldest)
            self._idle[sock] = now
            return True

    def _evict(self, sock: socket.socket) -> None:
        del self._idle[sock]
        with suppress(OSError):  # below TLS, whose state belongs to the connection's own thread
            socket.socket.shutdown(sock, socket.SHUT_RDWR)
