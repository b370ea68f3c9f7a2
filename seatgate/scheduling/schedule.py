"""Which waiting call goes to which replica next. Rules only: no socket, no lock, and the time is an argument."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from seatgate.scheduling.fair_queue import FairQueue

REMEMBERED_STATES = 4096


@dataclass
class Pin:
    """Keeps the calls of one request on one replica, whose prefix cache then holds their state."""

    replica: str | None = None


class Work(Protocol):
    key: str
    weight: float
    tokens: int
    state_hash: int
    pin: Pin


Job = TypeVar("Job", bound=Work)


@dataclass
class Load:
    calls: int = 0
    tokens: int = 0
    peak_calls: int = 0  # since the peaks were last reset
    _busy_before: float = 0.0
    _busy_since: float = 0.0

    def add(self, calls: int, tokens: int, now: float) -> None:
        self._busy_before, self._busy_since = self.busy_seconds(now), now
        self.calls += calls
        self.tokens += tokens
        self.peak_calls = max(self.peak_calls, self.calls)

    def busy_seconds(self, now: float) -> float:
        """How long, in all, at least one call was in flight."""
        return self._busy_before + (now - self._busy_since if self.calls else 0.0)


class Schedule(Generic[Job]):
    def __init__(self, replicas: Sequence[str], max_calls: int, max_tokens: int) -> None:
        self.queue: FairQueue[Job] = FairQueue()
        self.queued_tokens = 0
        self.loads = {name: Load() for name in replicas}
        self.whole = Load()
        self._max_calls, self._max_tokens = max_calls, max_tokens
        self._last_reader: OrderedDict[int, str] = OrderedDict()

    def add(self, job: Job, *, first: bool = False) -> None:
        self.queue.push(job.key, job, first=first)
        self.queued_tokens += job.tokens

    def remove(self, job: Job) -> None:
        self.queue.remove(job.key, job)
        self.queued_tokens -= job.tokens

    def release(self, job: Job, replica: str, now: float) -> None:
        for load in self.loads[replica], self.whole:
            load.add(-1, -job.tokens, now)

    def grants(self, serving: Sequence[str], now: float) -> Iterator[tuple[Job, str]]:
        """Start every job that may start."""
        while self.queue and (grant := self._next(serving)):
            job, replica = grant
            self.queue.serve(job.key, job.tokens / job.weight)
            self.queued_tokens -= job.tokens
            for load in self.loads[replica], self.whole:
                load.add(1, job.tokens, now)
            job.pin.replica = replica
            if len(self.loads) > 1:
                self._last_reader[job.state_hash] = replica
                self._last_reader.move_to_end(job.state_hash)
                if len(self._last_reader) > REMEMBERED_STATES:
                    self._last_reader.popitem(last=False)
            yield grant

    def _next(self, serving: Sequence[str]) -> tuple[Job, str] | None:
        available = [name for name in serving if self.loads[name].calls < self._max_calls]
        for job in self.queue.heads() if available else ():
            wanted = [
                name
                for name in available
                if job.pin.replica not in serving or job.pin.replica == name
            ]
            if fitting := [name for name in wanted if self._fits(job, self.loads[name])]:
                return job, self._choose(job, fitting)
            # Nobody overtakes it on a replica that it waits for, or small calls would starve a large one.
            available = [name for name in available if name not in wanted]
            if not available:
                break
        return None

    def _fits(self, job: Job, load: Load) -> bool:
        """A call above the whole budget runs alone, not never."""
        return load.calls == 0 or load.tokens + job.tokens <= self._max_tokens

    def _choose(self, job: Job, fitting: list[str]) -> str:
        def busyness(name: str) -> float:
            return max(
                self.loads[name].calls / self._max_calls, self.loads[name].tokens / self._max_tokens
            )

        idlest, warm = min(fitting, key=busyness), self._last_reader.get(job.state_hash)
        return warm if warm in fitting and busyness(warm) - busyness(idlest) <= 0.25 else idlest
