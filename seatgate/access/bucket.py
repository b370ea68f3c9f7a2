"""A quota for each minute, as a bucket that holds one minute's worth and refills evenly."""


class Bucket:
    """Stores what was used, not what is left, so that a changed quota applies at once."""

    def __init__(self) -> None:
        self._used = 0.0
        self._refilled_at = 0.0

    def seconds_until(self, amount: int, per_minute: int, now: float) -> float:
        """How long until `amount` can be taken. 0 means now."""
        self._refill(per_minute, now)
        # More than the whole quota passes when the bucket is full. It could never pass otherwise.
        short = self._used + min(amount, per_minute) - per_minute
        return max(0.0, round(short * 60 / per_minute, 6))

    def left(self, per_minute: int, now: float) -> int:
        self._refill(per_minute, now)
        return max(0, int(per_minute - self._used))

    def take(self, amount: int, per_minute: int, now: float) -> None:
        """Taking more than is left puts the bucket in debt, which the refill pays off first."""
        self._refill(per_minute, now)
        self._used += amount

    def give_back(self, amount: int) -> None:
        self._used -= amount  # the next refill keeps it from going below zero

    def _refill(self, per_minute: int, now: float) -> None:
        self._used = max(0.0, self._used - (now - self._refilled_at) * per_minute / 60)
        self._refilled_at = now
