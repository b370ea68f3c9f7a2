"""What the rest of the gateway sees of this folder: a way to send a call to any replica."""

from seatgate.admission.call import Call
from seatgate.backend.replica import Replica
from seatgate.record import Notify
from seatgate.relay.audit import Audit
from seatgate.relay.sender import Sender
from seatgate.web.client import Cancel, Response

FIGURES = ("relay_reused", "relay_stopped", "primers", "primers_failed")


class Relays:
    def __init__(self, seconds: float, notify: Notify) -> None:
        """`seconds` is how long a shim may take to answer."""
        self._seconds = seconds
        self._senders: dict[Replica, Sender] = {}
        self.audit = Audit(notify)

    def open(self, replica: Replica) -> None:
        """Start the replica's relay, if it has one. Raises SetupError if its port is taken."""
        port = replica.config.relay_port
        if port:
            self._senders[replica] = Sender(replica, port, self.audit, self._seconds)

    def close(self, replica: Replica) -> None:
        sender = self._senders.pop(replica, None)
        if sender:
            sender.close()

    def send(self, replica: Replica, call: Call, priority: int, cancel: Cancel) -> Response:
        """The shim's reply. A lower priority goes first. Raises what `Replica.ask` raises."""
        sender = self._senders.get(replica)
        if sender:
            response = sender.send(call, priority, cancel)
        else:
            response = replica.ask(call.body_parts(), self._seconds, cancel)
        self.audit.offer(replica, call.prompts)
        return response

    def figures(self, replica: Replica) -> dict[str, int | None]:
        """Counts since the relay started. Each is None for a replica without a relay."""
        sender = self._senders.get(replica)
        return sender.figures() if sender else dict.fromkeys(FIGURES)
