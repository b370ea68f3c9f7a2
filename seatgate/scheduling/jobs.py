"""A call on its way to the model, and the requests that wait for it."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Protocol

from seatgate.admission.call import Call
from seatgate.admission.model import Model
from seatgate.backend.replica import Replica
from seatgate.errors import Refusal
from seatgate.scheduling.caller import Caller
from seatgate.scheduling.capacity import PROMPT_TOKENS
from seatgate.web.client import Cancel, HeldConnection

Answer = dict[str, Any]  # the shim's verified reply


class NoReply(Enum):
    UNDELIVERED = "no shim received it"
    CANCELLED = "its callers had left"


class Payer(Protocol):
    def hold(self, tokens: int) -> None:
        """Raises a Refusal if the key cannot afford them."""

    def release(self, tokens: int) -> None:
        """Give back held tokens whose call was never sent."""


@dataclass(eq=False)
class Siblings:
    """The calls of one request. They prefer one replica, whose cache then holds their state."""

    replica: Replica | None = None


@dataclass(eq=False)
class Job:
    """One call. It lives apart from its requests, which may share it, leave it and come back."""

    call: Call
    model: Model
    key: str
    weight: float
    payer: Payer
    siblings: Siblings
    submissions: set["Submission"] = field(default_factory=set)
    attempt: "Attempt | None" = None  # None while it waits in the queue
    attempts: int = 0  # that a shim may have received
    replica: Replica | None = None  # of the latest attempt
    started: float | None = None  # of the first attempt
    paid: bool = False
    failure: Refusal | None = None  # of the latest attempt that failed
    # Where it failed, each with how often that replica had entered service by then.
    failed_on: dict[Replica, int] = field(default_factory=dict)
    result: Answer | Refusal | None = None

    @property
    def tokens(self) -> int:
        return self.call.size.work

    @property
    def cost(self) -> int:
        """Its weight when keys take turns. Many tiny prompts take longer than their tokens say."""
        return self.tokens + PROMPT_TOKENS * (len(self.call.options) - 1)


@dataclass(eq=False)
class Attempt:
    """One sending of a job to a replica."""

    job: Job
    replica: Replica
    shim_connection: HeldConnection  # to the very process that was identified
    returns: int  # how often the replica had entered service
    priority: int
    started: float
    load: int  # the tokens in flight on the replica beside it, with its own
    cached: bool  # the replica has read its long state before
    cancel: Cancel = field(default_factory=Cancel)
    lost: bool = False  # it is to be cancelled, because the replica does not answer


@dataclass(eq=False)
class Submission:
    """One request's jobs, in the order of its calls."""

    caller: Caller
    jobs: list[Job]
    joined: int  # how many of them were there before it
    submitted: float
    refusal: Refusal | None = None  # of the first job that failed
    sent_tokens: int = 0  # what it must pay for; known once it has left the dispatcher
    answered: bool = False

    def replies(self) -> list[Answer]:
        """Wait for every answer, or raise the first refusal."""
        self.caller.wait(self._settled, self._queued)
        if self.refusal:
            raise replace(self.refusal)  # a copy, since other threads may raise it too
        self.answered = True
        return [job.result for job in self.jobs if isinstance(job.result, dict)]

    def _settled(self) -> bool:
        return self.refusal is not None or all(isinstance(job.result, dict) for job in self.jobs)

    def _queued(self) -> bool:
        return any(job.started is None for job in self.jobs)
