"""How many requests, and how many bytes of their bodies, the gateway holds at once.

A key may hold at most three times what is still free. Alone it can fill three quarters of the room, and each further
flooding key gets three quarters of the rest, so a quiet key still finds a place.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from seatgate.errors import Refusal

SHARE = 3


class _Limit:
    def __init__(self, size: int, unit: str) -> None:
        self._size, self._unit = size, unit
        self.used = 0
        self.by_key: dict[str, int] = {}

    def take(self, key: str, amount: int) -> None:
        free, own = self._size - self.used - amount, self.by_key.get(key, 0)
        if own and own + amount > SHARE * free:
            message = f"key {key} already holds its share of the seat's {self._unit}; send fewer requests at once"
            raise Refusal("key_backlog", message)
        if free < 0:
            raise Refusal("seat_full", f"the seat holds all the {self._unit} it can; retry later")
        self.add(key, amount)

    def add(self, key: str, amount: int) -> None:
        self.used += amount
        if own := self.by_key.pop(key, 0) + amount:
            self.by_key[key] = own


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
                self._requests.add(key, -1)
                self._bytes.add(key, -reserved)

    def occupancy(self) -> tuple[dict[str, int], int]:
        """Requests by key, and bytes in all."""
        with self._lock:
            return dict(self._requests.by_key), self._bytes.used
