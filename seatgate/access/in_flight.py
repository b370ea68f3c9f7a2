"""How many requests, and how many bytes of their bodies, the gateway holds at once.

A key may hold at most three times what is still free. Alone it can fill three quarters of a limit,
and each further flooding key gets three quarters of the rest, so a quiet key still finds a place.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from seatgate.errors import Refusal

SHARE = 3


class _Limit:
    def __init__(self, size: int, unit: str) -> None:
        self._size = size
        self._unit = unit
        self.used = 0
        self.by_key: dict[str, int] = {}

    def take(self, key: str, amount: int) -> None:
        free_after = self._size - self.used - amount
        held = self.by_key.get(key, 0)
        if held and held + amount > SHARE * free_after:
            cause = f"key {key} already holds its share of the gateway's {self._unit}"
            raise Refusal("key_backlog", cause, "send fewer requests at once")
        if free_after < 0:
            cause = f"the gateway holds all the {self._unit} it can"
            raise Refusal("seat_full", cause, "retry later")
        self._add(key, amount)

    def give_back(self, key: str, amount: int) -> None:
        self._add(key, -amount)

    def _add(self, key: str, amount: int) -> None:
        self.used += amount
        held = self.by_key.pop(key, 0) + amount
        if held:
            self.by_key[key] = held


class InFlightLimiter:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._requests = _Limit(max_requests, "requests")
        self._bytes = _Limit(max_bytes, "buffered bytes")

    @contextmanager
    def enter(self, key: str) -> Iterator[Callable[[int], None]]:
        """Hold a place for one request. Yields the function that reserves bytes for it."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            with self._lock:
                self._bytes.take(key, size)
            reserved += size

        with self._lock:
            self._requests.take(key, 1)
        try:
            yield reserve
        finally:
            with self._lock:
                self._requests.give_back(key, 1)
                self._bytes.give_back(key, reserved)

    def occupancy(self) -> tuple[dict[str, int], int]:
        """Requests by key, and bytes in all."""
        with self._lock:
            return dict(self._requests.by_key), self._bytes.used
