"""Sending a call to a shim, and remembering its prompts for the relay until the shim answers."""

import threading

from seatgate.admission.call import Call, Prompts
from seatgate.backend.replica import Replica
from seatgate.web.client import Response


class Sender:
    def __init__(self, seconds: float) -> None:
        """`seconds` is how long a shim may take to answer."""
        self._seconds = seconds
        self._lock = threading.Lock()
        self._in_flight: list[Call] = []

    def send(self, replica: Replica, call: Call) -> Response:
        """The shim's reply. Raises what `Replica.ask` raises."""
        with self._lock:
            self._in_flight.append(call)
        try:
            return replica.ask(call.body(), self._seconds)
        finally:
            with self._lock:
                self._in_flight.remove(call)

    def prompts_in_flight(self) -> set[Prompts]:
        with self._lock:
            return {call.prompts for call in self._in_flight if call.prompts}
