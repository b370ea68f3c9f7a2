"""A job's life: queued, sent, retried, finished and paid for. The dispatcher holds the lock."""

from seatgate.admission.call import Call
from seatgate.admission.model import Model
from seatgate.backend.fleet import FleetState
from seatgate.errors import Refusal, caller_left
from seatgate.scheduling.caller import Caller
from seatgate.scheduling.jobs import Answer, Attempt, Job, NoReply, Payer, Siblings, Submission
from seatgate.scheduling.retries import MAX_ATTEMPTS, RetryBudget, reason_to_give_up
from seatgate.scheduling.schedule import Schedule
from seatgate.scheduling.shared_calls import SharedCalls


class JobTracker:
    def __init__(self, schedule: Schedule) -> None:
        self.retry_budget = RetryBudget()
        self._schedule = schedule
        self._shared = SharedCalls()

    def submit(
        self, calls: list[Call], model: Model, caller: Caller, payer: Payer, now: float
    ) -> Submission:
        """Hold the tokens of the calls that are new and queue them, all or none."""
        found = [self._shared.find(caller.key, model, call) for call in calls]
        new_calls = {call.identity: call for call, job in zip(calls, found, strict=True) if not job}
        payer.hold(sum(call.size.work for call in new_calls.values()))
        siblings = Siblings()
        new_jobs = {}
        for identity, call in new_calls.items():
            job = new_jobs[identity] = Job(call, model, caller.key, caller.weight, payer, siblings)
            self._shared.add(job)
            self._schedule.add(job)
        jobs = [job or new_jobs[call.identity] for call, job in zip(calls, found, strict=True)]
        submission = Submission(caller, jobs, len(calls) - len(new_calls), now)
        for job in jobs:
            job.submissions.add(submission)
            self._shared.joined(job)
            if isinstance(job.result, Refusal):
                submission.refusal = job.result
        if submission.refusal:
            self.withdraw(submission, now)
        return submission

    def withdraw(self, submission: Submission, now: float) -> None:
        for job in submission.jobs:
            if submission not in job.submissions:
                continue
            job.submissions.remove(submission)
            if job.started is not None and not job.paid:  # the first to leave pays for it
                job.paid = True
                submission.sent_tokens += job.tokens
            if submission.answered:
                self._shared.remove(job)
            elif not job.submissions:
                self._shared.linger(job, now)
        self._drop(self._shared.take_excess(), now)

    def answered(self, attempt: Attempt, answer: Answer, now: float) -> None:
        job = attempt.job
        job.attempts += 1
        self.retry_budget.answered(job.key)
        self._schedule.release(attempt, now, answered=True)
        self._finish(job, answer, now)

    def unanswered(
        self, attempt: Attempt, outcome: Refusal | NoReply, fleet: FleetState, now: float
    ) -> None:
        """Put the job back at the front of its key's line, or end it."""
        job = attempt.job
        self._schedule.release(attempt, now, answered=False)
        if outcome is not NoReply.UNDELIVERED:
            job.attempts += 1
        if isinstance(outcome, Refusal):
            if job.failure:
                self.retry_budget.retry_failed(job.key)
            job.failure = outcome
            job.failed_on[attempt.replica] = attempt.returns
        if self.is_abandoned(job):
            self._finish(job, caller_left(), now)
        elif isinstance(outcome, Refusal) and not self._may_retry(job, outcome):
            self._finish(job, outcome, now)
        elif job.result is None:
            self._schedule.add(job, first=True)
            self._end_if_hopeless(job, fleet, now)

    def is_abandoned(self, job: Job) -> bool:
        """Whether its last caller has left, and the grace for a retry is over."""
        return not job.submissions and not self._shared.lingers(job)

    def sweep(self, fleet: FleetState, now: float) -> None:
        """End the jobs that nobody came back for, and those that no replica will answer."""
        self._drop(self._shared.take_expired(now), now)
        served = set(fleet.models.values())
        for job in list(self._schedule.queue):
            if job.failed_on or job.model not in served:
                self._end_if_hopeless(job, fleet, now)

    def refuse_all(self, refusal: Refusal, now: float) -> None:
        for job in list(self._schedule.queue):
            self._end_waiting(job, refusal, now)
        for attempt in self._schedule.attempts():
            self._finish(attempt.job, refusal, now)

    def _may_retry(self, job: Job, failure: Refusal) -> bool:
        if failure.reason in ("internal_error", "seat_full"):  # no replica's doing
            return False
        return job.attempts < MAX_ATTEMPTS and self.retry_budget.allows(job.key)

    def _end_if_hopeless(self, job: Job, fleet: FleetState, now: float) -> None:
        refusal = reason_to_give_up(job, fleet, now)
        if refusal:
            self._end_waiting(job, refusal, now)

    def _drop(self, jobs: list[Job], now: float) -> None:
        """These linger no more. Those in flight are left to the dispatcher, which cancels them."""
        for job in jobs:
            if job.result is not None:
                self._shared.remove(job)
            elif job.attempt is None:
                self._end_waiting(job, caller_left(), now)

    def _end_waiting(self, job: Job, refusal: Refusal, now: float) -> None:
        if job.result is None:  # ending one job can end others
            self._schedule.remove(job)
            self._finish(job, refusal, now)

    def _finish(self, job: Job, result: Answer | Refusal, now: float) -> None:
        if job.result is not None:
            return
        job.result = result
        if job.started is None:
            job.payer.release(job.tokens)
        # A retry would only have its answer withheld again. After another failure it may succeed.
        if isinstance(result, Refusal) and result.reason != "answer_withheld":
            self._shared.remove(job)
        self._shared.finished(job, now)
        for submission in list(job.submissions):
            if isinstance(result, Refusal):  # the request has failed, so its other calls can wait
                submission.refusal = submission.refusal or result
                self.withdraw(submission, now)
            submission.caller.wake()
