"""Requests and tokens a minute, as two buckets for each key that refill evenly."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from seatgate.errors import Refusal

_REASONS = {"requests": "request_quota", "tokens": "token_quota"}


@dataclass
class Bucket:
    """Holds what is owed, not what is left, so that a changed quota applies at once."""

    used: float = 0.0
    at: float = 0.0

    def take(self, amount: int, per_minute: int, now: float) -> float:
        """Take `amount` and return 0, or take nothing and return the seconds to wait."""
        self.used = max(0.0, self.used - (now - self.at) * per_minute / 60)
        self.at = now
        # More than the whole quota passes when the bucket is full; it could never pass otherwise.
        short = self.used + min(amount, per_minute) - per_minute
        if short > 0 and amount > 0:
            return short * 60 / per_minute
        self.used += amount
        return 0.0


class Quotas:
    """By key name, so that rotating a token resets nothing."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._buckets: defaultdict[tuple[str, str], Bucket] = defaultdict(Bucket)

    def spend(self, name: str, unit: str, amount: int, per_minute: int | None) -> None:
        if per_minute is None:
            return
        with self._lock:
            wait = self._buckets[name, unit].take(amount, per_minute, self._clock())
        if wait:
            cause = f"key {name} is over its quota of {per_minute} {unit} a minute"
            raise Refusal(_REASONS[unit], cause, f"retry in {wait:.1f} s", retry_after=wait)

    def refund(self, name: str, unit: str, amount: int) -> None:
        with self._lock:
            if bucket := self._buckets.get((name, unit)):
                bucket.used = max(0.0, bucket.used - amount)

    def keep_only(self, names: set[str]) -> None:
        with self._lock:
            for entry in [entry for entry in self._buckets if entry[0] not in names]:
                del self._buckets[entry]
