"""Making long calls give way on one replica. Rules only: the time is an argument.

vLLM finishes a prompt that it has begun, whatever the priorities. So beside back-to-back long
calls, short ones get in only once for each, though they never wait in our queue. A key with many
short calls in flight can keep the engine busy by itself. So while there is such a key, another
key's next long call waits until those short calls have had as much work as its last one.
"""

from collections import Counter

from seatgate.scheduling.capacity import PROMPT_TOKENS
from seatgate.scheduling.jobs import Job

LONG_TOKENS = 8192  # more than one of vLLM's steps
MANY_CALLS = 16
CROWD_SECONDS = 1.0  # a crowd's calls end together, and the next take a moment to arrive


class LongCalls:
    def __init__(self) -> None:
        self._short_calls: Counter[str] = Counter()  # in flight, by key
        self._crowd_seen: dict[str, float] = {}
        self._lead: dict[str, float] = {}  # the work by which a key is ahead, over its weight

    def must_wait(self, job: Job, now: float) -> bool:
        return job.key in self._lead and job.cost > LONG_TOKENS and self._has_rival(job.key, now)

    def started(self, job: Job, now: float) -> None:
        if job.cost <= LONG_TOKENS:
            self._short_calls[job.key] += 1
        elif self._has_rival(job.key, now):
            self._lead[job.key] = job.cost / job.weight

    def ended(self, job: Job, now: float) -> None:
        if job.cost > LONG_TOKENS:
            return
        if self._short_calls[job.key] >= MANY_CALLS:
            self._crowd_seen[job.key] = now
        self._short_calls[job.key] -= 1
        if not self._short_calls[job.key]:
            del self._short_calls[job.key]
        for key in self._lead.keys() - {job.key}:
            self._lead[key] -= (job.cost + PROMPT_TOKENS) / job.weight
            if self._lead[key] <= 0:
                del self._lead[key]

    def _has_rival(self, key: str, now: float) -> bool:
        self._crowd_seen = {
            each: seen for each, seen in self._crowd_seen.items() if now - seen < CROWD_SECONDS
        }
        crowding = {each for each, calls in self._short_calls.items() if calls >= MANY_CALLS}
        return bool((crowding | self._crowd_seen.keys()) - {key})
