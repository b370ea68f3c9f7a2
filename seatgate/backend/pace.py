"""How long a replica takes over its calls, and whether it is stuck or slow. Rules only.

A call's time depends on all that is in flight beside it, so times are remembered by that load:
the tokens in flight, rounded to a power of two.
"""

from collections.abc import Iterable

MIN_PATIENCE_SECONDS = 5.0
MAX_FIRST_PATIENCE_SECONDS = 12.0  # for a load that no replica has seen
SLOW_GPU_TOKEN_SECONDS = 1e-4
STUCK_FACTOR = 3
SLOW_FACTOR = 4
SLOW_MARGIN_SECONDS = 0.1  # less than this is noise, whatever the ratio
SLOW_CALLS = 3  # more than quick ones
# The estimate rises quickly and falls slowly, so that cached records do not make others look slow.
RISE, FALL = 0.3, 0.05


def is_slow(seconds: float, usual: float) -> bool:
    return seconds > SLOW_FACTOR * usual + SLOW_MARGIN_SECONDS


class Pace:
    def __init__(self) -> None:
        self.idle_test_seconds = 0.0  # what its first test call took
        self._usual: dict[int, float] = {}
        self._slow_calls = 0
        self._first_slow_end = 0.0

    def learn(self, tokens: int, seconds: float) -> None:
        size = tokens.bit_length()
        usual = self._usual.get(size, seconds)
        step = RISE if seconds > usual else FALL
        self._usual[size] = usual + step * (seconds - usual)

    def usual_seconds(self, tokens: int) -> float | None:
        """A generous estimate of a call's time under this load, or None if there is no basis."""
        size = tokens.bit_length()
        if size in self._usual:
            return self._usual[size]
        if size - 1 in self._usual:
            return 2 * self._usual[size - 1]
        larger = [each for each in self._usual if each > size]
        return self._usual[min(larger)] if larger else None

    def is_late(self, tokens: int, others: Iterable["Pace"], silent_seconds: float) -> bool:
        """Whether it has answered nothing for longer than a whole call usually takes."""
        usual = self._expected(tokens, others)
        return usual is not None and silent_seconds > usual + SLOW_MARGIN_SECONDS

    def patience(self, tokens: int, others: Iterable["Pace"]) -> float:
        """How long the replica may answer nothing under this load before it counts as stuck."""
        usual = self._expected(tokens, others)
        if usual is None:
            guess = MIN_PATIENCE_SECONDS + tokens * SLOW_GPU_TOKEN_SECONDS
            return min(guess, MAX_FIRST_PATIENCE_SECONDS)
        return max(MIN_PATIENCE_SECONDS, STUCK_FACTOR * usual)

    def falls_behind(
        self, others: Iterable["Pace"], tokens: int, started: float, ended: float
    ) -> bool:
        """Compare an answered call with the other replicas, and say whether this one is slow."""
        usual = _quickest(others, tokens)
        if usual is None:
            return False
        if not is_slow(ended - started, usual):
            self._slow_calls = max(0, self._slow_calls - 1)
            return False
        if self._slow_calls == 0:
            self._first_slow_end = ended
        self._slow_calls += 1
        # One pause delays every call in flight, but a sound replica then ends them all in its
        # usual time.
        if self._slow_calls < SLOW_CALLS or ended - self._first_slow_end <= usual:
            return False
        self._slow_calls = 0
        return True

    def _expected(self, tokens: int, others: Iterable["Pace"]) -> float | None:
        own = self.usual_seconds(tokens)
        return _quickest(others, tokens) if own is None else own


def _quickest(paces: Iterable[Pace], tokens: int) -> float | None:
    estimates = [pace.usual_seconds(tokens) for pace in paces]
    return min((each for each in estimates if each is not None), default=None)
