"""Making one attempt: send the call, verify the answer, and name what went wrong."""

import time
from collections.abc import Callable
from dataclasses import replace

from seatgate.admission.call import Call
from seatgate.admission.replies import verify
from seatgate.backend.registry import Registry
from seatgate.backend.replica import Replica
from seatgate.errors import Refusal
from seatgate.scheduling.jobs import Answer, Attempt, NoReply
from seatgate.web.client import Cancel, Cancelled, Response, TimedOut, TransportError, Unreachable

Send = Callable[[Replica, Call, int, Cancel], Response]  # the number is the priority


class AttemptRunner:
    def __init__(self, registry: Registry, send: Send, seconds: float) -> None:
        self._registry = registry
        self._send = send
        self._seconds = seconds

    def run(self, attempt: Attempt) -> Answer | Refusal | NoReply:
        outcome = self._ask(attempt)
        if isinstance(outcome, NoReply):
            return outcome
        if attempt.cancel.cancelled and isinstance(outcome, Refusal):
            return _given_up(attempt)
        if attempt.shim_connection.broken:
            # A new shim may have replied, from other files than we counted with.
            self._gone(attempt, "the shim has stopped")
            return Refusal("upstream_error", f"replica {attempt.replica.name} stopped", "retry")
        if isinstance(outcome, dict):
            attempt.replica.health.call_answered(time.monotonic())
        return outcome

    def _ask(self, attempt: Attempt) -> Answer | Refusal | NoReply:
        replica = attempt.replica
        call = attempt.job.call
        try:
            answer = self._send(replica, call, attempt.priority, attempt.cancel).json()
            verify(call, answer)
        except Unreachable as error:
            self._gone(attempt, f"the shim {error}")
            return NoReply.UNDELIVERED
        except Cancelled:
            return _given_up(attempt)
        except TimedOut:
            cause = f"replica {replica.name} did not answer in {self._seconds:g} s"
            return Refusal("upstream_timeout", cause, "retry, or see /health")
        except TransportError as error:
            cause = f"the shim of replica {replica.name} {error}"
            return Refusal("upstream_error", cause, "retry, or see /health")
        except Refusal as raised:
            return replace(raised)  # without its traceback, which would keep the job alive
        return answer

    def _gone(self, attempt: Attempt, why: str) -> None:
        with self._registry.changing(attempt.replica) as health:
            if health.returns == attempt.returns:  # else this is old news
                health.gone(why)


def _given_up(attempt: Attempt) -> Refusal | NoReply:
    if not attempt.lost:
        return NoReply.CANCELLED
    cause = f"replica {attempt.replica.name} stopped answering"
    return Refusal("upstream_timeout", cause, "retry, or see /health")
