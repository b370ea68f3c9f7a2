"""A call's way through a replica that has a relay: primers, a turn at the shim, the answer."""

from seatgate.admission.call import Call
from seatgate.backend.replica import Replica
from seatgate.relay.audit import Audit
from seatgate.relay.flights import Flights
from seatgate.relay.primer import Primer
from seatgate.relay.proxy import Relay
from seatgate.relay.server import RelayServer
from seatgate.relay.shim_pool import ShimPool
from seatgate.web.client import Cancel, Response
from seatgate.web.server import listen


class Sender:
    def __init__(self, replica: Replica, port: int, audit: Audit, seconds: float) -> None:
        """Starts the replica's relay. Raises SetupError if the port is taken."""
        self._replica = replica
        self._seconds = seconds
        self._flights = Flights()
        self._pool = ShimPool()
        self._primer = Primer(replica, self._flights, seconds)
        self._relay = Relay(replica, self._flights, self._pool, audit, seconds)
        self._server = RelayServer(listen("127.0.0.1", port), self._relay, self._flights)
        self._server.start()

    def close(self) -> None:
        self._server.stop_accepting()
        self._server.drain(1.0, idle_grace=0)

    def send(self, call: Call, priority: int, cancel: Cancel) -> Response:
        with self._flights.flying(call, priority) as flight:
            self._primer.prime(call, priority, cancel)
            with self._pool.turn(flight, cancel):
                flight.sent = True
                return self._replica.ask(call.body_parts(), self._seconds, cancel)

    def figures(self) -> dict[str, int | None]:
        return {
            "relay_reused": self._relay.reused,
            "relay_stopped": self._relay.stopped,
            "primers": self._primer.sent,
            "primers_failed": self._primer.failed,
        }
