"""How much work one replica is given at once. Rules only: no socket, no lock and no clock."""

from seatgate.admission.call import Call
from seatgate.backend.replica import Replica
from seatgate.config import Settings


class Capacity:
    def __init__(self, settings: Settings, replica: Replica) -> None:
        self.max_calls: int | None = settings.max_calls or 16
        self.max_tokens: int | None = settings.max_tokens_in_flight or 131072
        self._calls = 0
        self._tokens = 0

    @property
    def fullness(self) -> float:
        """0 when idle, and about 1 when full."""
        return max(self._calls / (self.max_calls or 1), self._tokens / (self.max_tokens or 1))

    def fits(self, call: Call, key: str) -> bool:
        """A call above the whole budget runs alone, not never."""
        if self._calls == 0:
            return True
        tokens_fit = self._tokens + call.size.work <= (self.max_tokens or 0)
        return tokens_fit and self._calls < (self.max_calls or 0)

    def add(self, call: Call, key: str, now: float) -> None:
        self._calls += 1
        self._tokens += call.size.work

    def release(self, call: Call, key: str, now: float, answered: bool) -> None:
        self._calls -= 1
        self._tokens -= call.size.work
