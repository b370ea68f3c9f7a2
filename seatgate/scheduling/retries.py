"""Where a job may still go, and when to give up on it. Rules only.

A decision has no side effects, so a failed call can be sent again. But the request itself may be
what breaks replicas, or all of them may be overloaded. So a call has few attempts, and a key
whose retries keep failing loses them until its calls succeed again.
"""

from seatgate.backend.fleet import FleetState, ModelGone, no_replica
from seatgate.backend.replica import Replica
from seatgate.errors import Refusal
from seatgate.scheduling.jobs import Job

MAX_ATTEMPTS = 3
FAILED_RETRIES_ALLOWED = 10
ANSWERS_PER_RETRY = 10
_MOST_OWED = FAILED_RETRIES_ALLOWED * ANSWERS_PER_RETRY
# A replica that dies fails its calls like this. Such a call is worth a wait for its return.
_SIGNS_OF_AN_OUTAGE = ("upstream_error", "upstream_unavailable")


class RetryBudget:
    def __init__(self) -> None:
        self._answers_owed: dict[str, int] = {}  # by key

    def allows(self, key: str) -> bool:
        return self._answers_owed.get(key, 0) + ANSWERS_PER_RETRY <= _MOST_OWED

    def retry_failed(self, key: str) -> None:
        owed = self._answers_owed.get(key, 0) + ANSWERS_PER_RETRY
        self._answers_owed[key] = min(owed, _MOST_OWED)

    def answered(self, key: str) -> None:
        owed = self._answers_owed.pop(key, 0) - 1
        if owed > 0:
            self._answers_owed[key] = owed


def candidates(job: Job, fleet: FleetState) -> list[Replica]:
    """Replicas of its model, but none that it failed on, unless that has been out since."""
    serving = fleet.serving(job.model)
    if job.failed_on:
        serving = [each for each in serving if job.failed_on.get(each) != each.health.returns]
    return fleet.preferred(serving)


def reason_to_give_up(job: Job, fleet: FleetState, now: float) -> Refusal | None:
    """For a waiting job. None while a replica could still answer it."""
    if candidates(job, fleet):
        return None
    failure = job.failure
    if any(model != job.model for model in fleet.models.values()):
        return ModelGone(**vars(failure)) if failure else no_replica()
    if failure and failure.reason not in _SIGNS_OF_AN_OUTAGE:
        return failure
    if fleet.outage_is_short(now):
        return None
    if not fleet.models:
        return no_replica()
    # It failed on every replica in service. Their test calls will show whose fault that was.
    return None if fleet.suspects else failure
