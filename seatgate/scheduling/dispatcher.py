"""Running admitted calls: queue them, send them from worker threads, and retry or cancel them.

One lock guards the queue and every job. Sending, cancelling and changing a replica's health all
happen outside it. The rules are in the files beside this one.
"""

import threading
import time
from functools import partial
from typing import Any

from seatgate.admission.call import Call
from seatgate.admission.model import Model
from seatgate.backend.registry import Registry
from seatgate.backend.replica import Replica
from seatgate.config import Settings
from seatgate.errors import Refusal, caller_left
from seatgate.record import Notify, internal_error
from seatgate.scheduling.caller import Caller
from seatgate.scheduling.courier import Courier, NoReply, Send
from seatgate.scheduling.jobs import Answer, Attempt, Job, Payer, Siblings, Submission
from seatgate.scheduling.outliers import LOST_FACTOR, Outliers, patience
from seatgate.scheduling.retries import MAX_ATTEMPTS, RetryBudget, reason_to_give_up
from seatgate.scheduling.schedule import Schedule
from seatgate.scheduling.shared_calls import SharedCalls
from seatgate.web.threads import Threads

TICK_SECONDS = 0.1
MAX_TICK_SECONDS = 1.0  # a longer one was the gateway's own pause, and no replica's silence


class Dispatcher:
    def __init__(self, registry: Registry, send: Send, settings: Settings, notify: Notify) -> None:
        self._registry = registry
        self._notify = notify
        self._courier = Courier(registry, send, settings.upstream_seconds)
        self._outliers = Outliers(registry)
        self._threads = Threads("call")
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._schedule = Schedule(settings)
        self._shared = SharedCalls()
        self._retry_budget = RetryBudget()
        self._peak_queue = 0
        self._waiting_requests = 0  # between `submit` and `withdraw`

    def start(self) -> None:
        threading.Thread(target=self._tick_forever, name="dispatch", daemon=True).start()

    def stop(self) -> None:
        """Answer every waiting request now, because the process is about to end."""
        cause = "the gateway stopped before this request finished"
        refusal = Refusal("shutting_down", cause, "send it again")
        self._stopped.set()
        with self._lock:
            running = [attempt.job for attempt in self._attempts_locked()]
            for job in [*self._schedule.queue, *running]:
                self._finish_locked(job, refusal)

    def submit(self, calls: list[Call], model: Model, caller: Caller, payer: Payer) -> Submission:
        """Hold the calls' tokens and queue them, all or none. A `withdraw` must follow."""
        with self._lock:
            if self._stopped.is_set():
                raise Refusal("shutting_down", "the gateway is stopping", "send it again")
            submission = self._queue_locked(calls, model, caller, payer)
            self._waiting_requests += 1
            self._dispatch_locked()
        return submission

    def withdraw(self, submission: Submission) -> None:
        """The request has ended, with or without its answers."""
        with self._lock:
            self._waiting_requests -= 1
            self._withdraw_locked(submission)
            self._dispatch_locked()

    def is_idle(self, replica: Replica) -> bool:
        with self._lock:
            return not self._schedule.load(replica).attempts

    def snapshot(
        self, replicas: list[Replica], *, reset_peaks: bool = False
    ) -> tuple[dict[str, Any], dict[Replica, dict[str, object]]]:
        """The queue's gauges, and those of each replica."""
        with self._lock:
            now = time.monotonic()
            schedule = self._schedule
            queue = {
                "clock": now,
                "queued": len(schedule.queue),
                "queued_by_key": schedule.queue.depths(),
                "queued_tokens": schedule.queued_tokens,
                "waiting_requests": self._waiting_requests,
                "peak_queue": self._peak_queue,
                "busy_seconds": schedule.busy.seconds(now),
            }
            loads = {replica: schedule.load(replica).gauges(now) for replica in replicas}
            if reset_peaks:
                self._peak_queue = len(schedule.queue)
                for load in schedule.loads.values():
                    load.peak_calls = len(load.attempts)
            return queue, loads

    # Requests arrive and leave.

    def _queue_locked(
        self, calls: list[Call], model: Model, caller: Caller, payer: Payer
    ) -> Submission:
        find = partial(self._shared.find, caller.key, model)
        new_calls = {call.identity: call for call in calls if find(call) is None}
        payer.hold(sum(call.size.work for call in new_calls.values()))
        siblings = Siblings()
        for call in new_calls.values():
            job = Job(call, model, caller.key, caller.weight, payer, siblings)
            self._shared.add(job)
            self._schedule.add(job)
        jobs = list(filter(None, map(find, calls)))
        submission = Submission(caller, jobs, len(calls) - len(new_calls), time.monotonic())
        for job in jobs:
            job.submissions.add(submission)
            self._shared.joined(job)
            if isinstance(job.result, Refusal):
                submission.refusal = job.result
        if submission.refusal:
            self._withdraw_locked(submission)
        return submission

    def _withdraw_locked(self, submission: Submission) -> None:
        now = time.monotonic()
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
        if not submission.answered:
            self._drop_locked(self._shared.take_excess())

    def _drop_locked(self, jobs: list[Job]) -> None:
        """Nobody came back for these. Those in flight are cancelled at the next tick."""
        for job in jobs:
            if job.waiting:
                self._finish_locked(job, caller_left())
            elif job.result is not None:
                self._shared.remove(job)

    def _finish_locked(self, job: Job, result: Answer | Refusal, *, queued: bool = True) -> None:
        if job.result is not None:
            return
        if job.waiting and queued:
            self._schedule.remove(job)
        job.result = result
        if job.started is None:
            job.payer.release(job.tokens)
        # A retry would only have its answer withheld again. After another failure it may succeed.
        if isinstance(result, Refusal) and result.reason != "answer_withheld":
            self._shared.remove(job)
        self._shared.finished(job, time.monotonic())
        for submission in list(job.submissions):
            if isinstance(result, Refusal):  # the request has failed, so its other calls can wait
                submission.refusal = submission.refusal or result
                self._withdraw_locked(submission)
            submission.caller.wake()

    # Attempts start and end.

    def _dispatch_locked(self) -> None:
        if not self._schedule.queue:
            return
        now = time.monotonic()
        for attempt in self._schedule.grants(self._registry.state, now):
            try:
                self._threads.run(partial(self._run, attempt))
            except RuntimeError:
                self._schedule.release(attempt, now, answered=False)
                refusal = Refusal("seat_full", "the gateway is out of threads", "retry later")
                self._finish_locked(attempt.job, refusal, queued=False)
        self._peak_queue = max(self._peak_queue, len(self._schedule.queue))

    def _run(self, attempt: Attempt) -> None:
        try:
            outcome = self._courier.deliver(attempt)
        except Exception as bug:
            outcome = internal_error(bug, self._notify)
        if isinstance(outcome, dict):
            self._answered(attempt, outcome)
        else:
            self._unanswered(attempt, outcome)

    def _answered(self, attempt: Attempt, answer: Answer) -> None:
        job = attempt.job
        replica = attempt.replica
        peers = [peer.pace for peer in self._registry.state.peers(replica)]
        with self._lock:
            now = time.monotonic()
            load = max(attempt.load, self._schedule.load(replica).tokens)
            slow = replica.pace.falls_behind(peers, load, attempt.started, now)
            replica.pace.learn(load, now - attempt.started)
            self._schedule.release(attempt, now, answered=True)
            self._retry_budget.answered(job.key)
            job.attempts += 1
            self._finish_locked(job, answer, queued=False)
            self._dispatch_locked()
        if slow:
            self._outliers.slow(replica)
        if job.failed_on:
            self._outliers.answered_elsewhere(job.failed_on.items())

    def _unanswered(self, attempt: Attempt, outcome: Refusal | NoReply) -> None:
        job = attempt.job
        if attempt.lost and outcome is NoReply.GIVEN_UP:
            cause = f"replica {attempt.replica.name} stopped answering"
            outcome = Refusal("upstream_timeout", cause, "retry, or see /health")
        # A key whose calls fail everywhere must not cast doubt on every replica in turn.
        if isinstance(outcome, Refusal) and self._retry_budget.allows(job.key):
            self._outliers.failed(attempt.replica)
        with self._lock:
            now = time.monotonic()
            self._schedule.release(attempt, now, answered=False)
            if outcome is not NoReply.UNDELIVERED:
                job.attempts += 1
            if isinstance(outcome, Refusal):
                self._note_failure_locked(attempt, outcome)
            refusal = self._reason_not_to_retry_locked(job, outcome, now)
            if refusal:
                self._finish_locked(job, refusal, queued=False)
            elif job.result is None:
                self._schedule.add(job, first=True)
            self._dispatch_locked()

    def _note_failure_locked(self, attempt: Attempt, failure: Refusal) -> None:
        job = attempt.job
        attempt.replica.health.failed_calls += 1
        if job.failure:
            self._retry_budget.retry_failed(job.key)
        job.failure = failure
        job.failed_on[attempt.replica] = attempt.returns

    def _reason_not_to_retry_locked(
        self, job: Job, outcome: Refusal | NoReply, now: float
    ) -> Refusal | None:
        if not job.submissions and not self._shared.lingers(job):
            return caller_left()
        if isinstance(outcome, Refusal):
            spent = job.attempts >= MAX_ATTEMPTS or not self._retry_budget.allows(job.key)
            if spent or outcome.reason == "internal_error":
                return outcome
        return reason_to_give_up(job, self._registry.state, now)

    # What only time brings.

    def _tick_forever(self) -> None:
        last = time.monotonic()
        while not self._stopped.is_set():
            self._registry.changed.wait(TICK_SECONDS)
            self._registry.changed.clear()
            now = time.monotonic()
            self._tick(min(now - last, MAX_TICK_SECONDS))
            last = now

    def _tick(self, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            self._drop_locked(self._shared.take_expired(now))
            self._fail_hopeless_locked(now)
            stuck = self._stuck_replicas_locked(seconds)
            unwanted = [each for each in self._attempts_locked() if self._give_up_locked(each, now)]
            self._schedule.keep_only(self._registry.state.replicas)
            self._dispatch_locked()
        for replica in stuck:
            self._outliers.stuck(replica)
        for attempt in unwanted:
            attempt.cancel.cancel()

    def _attempts_locked(self) -> list[Attempt]:
        return [attempt for load in self._schedule.loads.values() for attempt in load.attempts]

    def _fail_hopeless_locked(self, now: float) -> None:
        fleet = self._registry.state
        served = set(fleet.models.values())
        for job in list(self._schedule.queue):
            if job.failed_on or job.model not in served:
                refusal = reason_to_give_up(job, fleet, now)
                if refusal:
                    self._finish_locked(job, refusal)

    def _stuck_replicas_locked(self, seconds: float) -> list[Replica]:
        fleet = self._registry.state
        stuck = []
        for replica, load in self._schedule.loads.items():
            if replica.health.problem:
                load.silent_seconds = 0.0
            elif load.attempts:
                load.silent_seconds += seconds
                if load.silent_seconds > patience(replica, load, fleet):
                    load.silent_seconds = 0.0
                    stuck.append(replica)
        return stuck

    def _give_up_locked(self, attempt: Attempt, now: float) -> bool:
        """Whether to hang up on a call in flight."""
        job = attempt.job
        replica = attempt.replica
        fleet = self._registry.state
        if attempt.cancel.cancelled:
            return False
        if fleet.peers(replica):  # the call has somewhere else to go
            limit = LOST_FACTOR * patience(replica, self._schedule.load(replica), fleet)
            too_old = not job.failed_on and now - attempt.started > limit
            if replica.health.down or replica.health.ejected or too_old:
                attempt.lost = True
                return True
        abandoned = not job.submissions and not self._shared.lingers(job)
        # Without the relay vLLM would work on regardless, so the call must keep its place.
        return abandoned and replica.config.relay_port is not None
