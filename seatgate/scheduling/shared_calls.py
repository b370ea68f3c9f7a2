"""Which jobs a new request can join. Rules only: no lock, and the time is an argument.

Identical calls of one key to one model are one job. A job also lingers a little after its last
caller has left, since clients time out and try again: the retry then takes over its place in the
queue, its call in flight, or the answer that has arrived meanwhile.
"""

from collections.abc import Hashable

from seatgate.admission.call import Call
from seatgate.admission.model import Model
from seatgate.errors import Refusal
from seatgate.scheduling.jobs import Job

GRACE_SECONDS = 3.0  # for an unfinished job; the official SDK is back within about a second
KEEP_SECONDS = 10.0  # for a result, which costs the model nothing to keep
MAX_LINGERING_BYTES = 32 << 20
JOB_BYTES = 16 << 10  # what even the smallest job takes, with its answer


class SharedCalls:
    def __init__(self) -> None:
        self._jobs: dict[Hashable, Job] = {}
        self._lingering: dict[Job, float] = {}  # until when; the oldest first
        self._lingering_bytes = 0

    def find(self, key: str, model: Model, call: Call) -> Job | None:
        return self._jobs.get((key, model, call.identity))

    def add(self, job: Job) -> None:
        self._jobs[job.key, job.model, job.call.identity] = job

    def remove(self, job: Job) -> None:
        if self.find(job.key, job.model, job.call) is job:
            del self._jobs[job.key, job.model, job.call.identity]
        self._stop_lingering(job)

    def joined(self, job: Job) -> None:
        """A refusal keeps its expiry, or steady retries would keep it for ever."""
        if not isinstance(job.result, Refusal):
            self._stop_lingering(job)

    def linger(self, job: Job, now: float) -> None:
        """Call it when a job's last caller leaves, and when a job without callers finishes."""
        if job in self._lingering or self.find(job.key, job.model, job.call) is not job:
            return
        seconds = GRACE_SECONDS if job.result is None else KEEP_SECONDS
        self._lingering[job] = now + seconds
        self._lingering_bytes += _size(job)

    def finished(self, job: Job, now: float) -> None:
        self._stop_lingering(job)
        if not job.submissions:
            self.linger(job, now)

    def take_expired(self, now: float) -> list[Job]:
        """The jobs that nobody came back for. They linger no more, but can still be found."""
        expired = [job for job, until in self._lingering.items() if now >= until]
        for job in expired:
            self._stop_lingering(job)
        return expired + self.take_excess()

    def take_excess(self) -> list[Job]:
        """The same for the oldest jobs, as far as the bound on memory demands."""
        excess = []
        while self._lingering_bytes > MAX_LINGERING_BYTES:
            excess.append(next(iter(self._lingering)))
            self._stop_lingering(excess[-1])
        return excess

    def lingers(self, job: Job) -> bool:
        return job in self._lingering

    def _stop_lingering(self, job: Job) -> None:
        if self._lingering.pop(job, None) is not None:
            self._lingering_bytes -= _size(job)


def _size(job: Job) -> int:
    return JOB_BYTES + job.call.nbytes
