"""The relay's listener, which a shim takes for its vLLM."""

import socket
import threading
import time
from contextlib import ExitStack

from seatgate.errors import Refusal
from seatgate.relay.flights import Flights
from seatgate.relay.proxy import Relay
from seatgate.web.messages import Reply, Request, refusal_reply
from seatgate.web.server import Server

MAX_BODY_BYTES = 64 << 20
MAX_CONNECTIONS = 2048  # a shim keeps one for each of its threads
# A shim sends a call's images again with every question, so large bodies take turns.
LARGE_BODY_BYTES = 1 << 20
MAX_LARGE_BYTES = 192 << 20
TURN_SECONDS = 60.0  # then it goes ahead, so that bodies read in parts cannot wait on one another
SWEEP_SECONDS = 0.25


class RelayServer(Server):
    """A server of its own: callers' connections cannot starve it, and it outlives their drain."""

    def __init__(self, listener: socket.socket, relay: Relay, flights: Flights) -> None:
        super().__init__(listener, self._answer, max_connections=MAX_CONNECTIONS)
        self._relay = relay
        self._flights = flights
        self._next_sweep = 0.0
        self._room = threading.Condition()
        self._large_bytes = 0

    def service_actions(self) -> None:
        """`socketserver` calls this between connections, and at least once a poll interval."""
        now = time.monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + SWEEP_SECONDS
            self._flights.sweep()

    def _answer(self, request: Request) -> Reply:
        with ExitStack() as held:

            def reserve(size: int) -> None:
                if size >= LARGE_BODY_BYTES:
                    self._take_room(size)
                    held.callback(self._free_room, size)

            try:
                body = request.read_body(MAX_BODY_BYTES, reserve)
            except Refusal as refusal:
                return refusal_reply(refusal)
            return self._relay.answer(request, body)

    def _take_room(self, size: int) -> None:
        with self._room:
            self._room.wait_for(lambda: self._large_bytes + size <= MAX_LARGE_BYTES, TURN_SECONDS)
            self._large_bytes += size

    def _free_room(self, size: int) -> None:
        with self._room:
            self._large_bytes -= size
            self._room.notify_all()
