"""Keeping one key from taking the processor. Rules only: the time is an argument.

The interpreter runs one thread at a time, so while it works for one key, every other request
crawls. Two things cost it more than a key's quotas show, and both are slowed while another key is
active:

- Bodies that are small but costly to parse. Such a key gets one permit at a time, with a pause
  after each.
- Refusals, which are quick, so that a client that ignores Retry-After sends thousands a second.
  Their replies are held back.
"""

COSTLY_SECONDS = 0.002  # of processor time; a small request takes a tenth of this
PAUSE_FACTOR = 2  # so such a key gets at most a third of the processor
ACTIVE_SECONDS = 1.0
REFUSALS_A_SECOND = 50
BURST_OF_REFUSALS = 25
MAX_REFUSAL_DELAY_SECONDS = 1.0


class CostlyKeys:
    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}
        self._paused_until: dict[str, float] = {}
        self._next_refusal: dict[str, float] = {}

    def seen(self, key: str, now: float) -> None:
        if key not in self._last_seen:  # a new key is the moment to forget those that are gone
            self._last_seen = {each: self._last_seen[each] for each in self._active(now)}
            for gone in self._paused_until.keys() - self._last_seen.keys():
                del self._paused_until[gone]
        self._last_seen[key] = now

    def used(self, key: str, processor_seconds: float, now: float) -> float:
        """Returns the seconds for which the key is paused."""
        if processor_seconds < COSTLY_SECONDS:
            if self._paused_until.get(key, now) < now:
                del self._paused_until[key]
            return 0.0
        pause = PAUSE_FACTOR * processor_seconds if self._has_rivals(key, now) else 0.0
        self._paused_until[key] = max(now, self._paused_until.get(key, now)) + pause
        return self._paused_until[key] - now

    def must_wait(self, key: str, permits: int, now: float) -> bool:
        """`permits` is how many the key holds."""
        if key not in self._paused_until or not self._has_rivals(key, now):
            return False
        return permits > 0 or now < self._paused_until[key]

    def refused(self, key: str, now: float) -> float:
        """Returns the seconds for which to hold this refusal back."""
        earliest = now - BURST_OF_REFUSALS / REFUSALS_A_SECOND
        if key not in self._next_refusal:
            self._next_refusal = {
                each: at for each, at in self._next_refusal.items() if at > earliest
            }
        if not self._has_rivals(key, now):
            return 0.0
        turn = max(self._next_refusal.get(key, earliest), earliest) + 1 / REFUSALS_A_SECOND
        self._next_refusal[key] = min(turn, now + MAX_REFUSAL_DELAY_SECONDS)
        return max(0.0, self._next_refusal[key] - now)

    def _has_rivals(self, key: str, now: float) -> bool:
        return any(each != key for each in self._active(now))

    def _active(self, now: float) -> list[str]:
        return [key for key, seen in self._last_seen.items() if now - seen < ACTIVE_SECONDS]
