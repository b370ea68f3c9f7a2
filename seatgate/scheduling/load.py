"""What one replica has in flight. No lock, and the time is an argument."""

from collections import Counter

from seatgate.scheduling.capacity import Capacity
from seatgate.scheduling.jobs import Attempt, Job
from seatgate.scheduling.long_calls import LongCalls

# Inside vLLM a lighter key counts as this, or its calls could be overtaken until they time out.
MIN_PRIORITY_WEIGHT = 0.25


class BusyClock:
    """How long, in all, at least one call was in flight."""

    def __init__(self) -> None:
        self._calls = 0
        self._before = 0.0
        self._since = 0.0

    def count(self, calls: int, now: float) -> None:
        self._before = self.seconds(now)
        self._since = now
        self._calls += calls

    def seconds(self, now: float) -> float:
        if self._calls:
            return self._before + now - self._since
        return self._before


class Load:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.attempts: set[Attempt] = set()
        self.tokens = 0
        self.peak_calls = 0  # since the peaks were last reset
        self.busy = BusyClock()
        self.long_calls = LongCalls()
        self.silent_seconds = 0.0  # with calls in flight, since the last answer
        self.late = False  # it has been silent for unusually long, though not yet stuck
        self._cost_by_key: Counter[str] = Counter()
        self._finished_cost = 0

    def priority(self, job: Job) -> int:
        """Its place in vLLM's own queue, where lower goes first.

        It is the replica's total of finished work at which the call would end, if its key had a
        fair share. A key with little in flight so overtakes a flood. Since the total only grows,
        every call comes first in the end.
        """
        own = self._cost_by_key[job.key] + job.cost
        return self._finished_cost + round(own / max(job.weight, MIN_PRIORITY_WEIGHT))

    def gauges(self, now: float) -> dict[str, object]:
        return {
            "calls": len(self.attempts),
            "tokens": self.tokens,
            "peak_calls": self.peak_calls,
            "busy_seconds": self.busy.seconds(now),
            "fullness": self.capacity.fullness,
            "max_calls": self.capacity.max_calls,
            "max_tokens": self.capacity.max_tokens,
        }

    def add(self, attempt: Attempt, now: float) -> None:
        job = attempt.job
        self.attempts.add(attempt)
        self.tokens += job.tokens
        self._cost_by_key[job.key] += job.cost
        self.peak_calls = max(self.peak_calls, len(self.attempts))
        self.busy.count(1, now)
        self.long_calls.started(job, now)
        self.capacity.add(job.call, job.key, now)

    def release(self, attempt: Attempt, now: float, *, answered: bool) -> None:
        job = attempt.job
        self.attempts.remove(attempt)
        self.tokens -= job.tokens
        self._finished_cost += job.cost
        self._cost_by_key[job.key] -= job.cost
        if not self._cost_by_key[job.key]:
            del self._cost_by_key[job.key]
        self.busy.count(-1, now)
        self.long_calls.ended(job, now)
        self.capacity.release(job.call, job.key, now, answered)
        if answered:
            self.silent_seconds = 0.0
            self.late = False
