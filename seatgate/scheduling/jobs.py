"""A call in the queue, and the requests that wait for it."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from seatgate.admission.call import Call
from seatgate.errors import Refusal
from seatgate.scheduling.caller import Caller
from seatgate.scheduling.schedule import Pin
from seatgate.web.client import Response


class Payer(Protocol):
    def hold(self, tokens: int) -> None: ...
    def release(self, tokens: int) -> None: ...


@dataclass(eq=False)
class Job:
    call: Call
    key: str
    weight: float
    tokens: int
    state_hash: int
    pin: Pin
    payer: Payer
    submissions: set["Submission"] = field(default_factory=set)
    waited: bool = False
    replica: str | None = None
    started: float | None = None
    result: Response | Refusal | None = None


@dataclass(eq=False)
class Submission:
    """One request's jobs, in the order of its calls."""

    caller: Caller
    jobs: list[Job]
    joined: int  # how many of them it did not pay for
    submitted: float
    refusal: Refusal | None = None  # of the first job that failed

    def replies(self) -> list[dict[str, Any]]:
        """Wait for every reply, or raise the first refusal."""
        self.caller.wait(self._settled, lambda: any(job.started is None for job in self.jobs))
        if self.refusal:
            raise replace(self.refusal)  # a copy, since other threads may raise it too
        return [job.result.json() for job in self.jobs if isinstance(job.result, Response)]

    def _settled(self) -> bool:
        return self.refusal is not None or all(
            isinstance(job.result, Response) for job in self.jobs
        )

    def first_start(self) -> tuple[float, str | None] | None:
        """When and where its first call started."""
        starts = [(job.started, job.replica) for job in self.jobs if job.started is not None]
        return min(starts, key=lambda start: start[0], default=None)
