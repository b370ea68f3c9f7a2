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
from seatgate.errors import Refusal
from seatgate.record import Notify, internal_error
from seatgate.scheduling.attempts import AttemptRunner, Send
from seatgate.scheduling.caller import Caller
from seatgate.scheduling.job_tracker import JobTracker
from seatgate.scheduling.jobs import Answer, Attempt, NoReply, Payer, Submission
from seatgate.scheduling.outliers import Outliers, lost_attempts, time_answer, time_silence
from seatgate.scheduling.schedule import Schedule
from seatgate.web.threads import Threads

TICK_SECONDS = 0.1
MAX_TICK_SECONDS = 1.0  # a longer one was the gateway's own pause, and no replica's silence


class Dispatcher:
    def __init__(self, registry: Registry, send: Send, settings: Settings, notify: Notify) -> None:
        self._registry = registry
        self._notify = notify
        self._runner = AttemptRunner(registry, send, settings.upstream_seconds)
        self._outliers = Outliers(registry)
        self._threads = Threads("call")
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._schedule = Schedule(settings)
        self._jobs = JobTracker(self._schedule)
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
            self._jobs.refuse_all(refusal, time.monotonic())

    def submit(self, calls: list[Call], model: Model, caller: Caller, payer: Payer) -> Submission:
        """Hold the calls' tokens and queue them, all or none. A `withdraw` must follow."""
        with self._lock:
            if self._stopped.is_set():
                raise Refusal("shutting_down", "the gateway is stopping", "send it again")
            submission = self._jobs.submit(calls, model, caller, payer, time.monotonic())
            self._waiting_requests += 1
            self._dispatch_locked()
        return submission

    def withdraw(self, submission: Submission) -> None:
        """The request has ended, with or without its answers."""
        with self._lock:
            self._waiting_requests -= 1
            self._jobs.withdraw(submission, time.monotonic())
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

    def _dispatch_locked(self) -> None:
        if not self._schedule.queue:
            return
        fleet = self._registry.state
        now = time.monotonic()
        for attempt in self._schedule.grants(fleet, now):
            try:
                self._threads.run(partial(self._run, attempt))
            except RuntimeError:
                refusal = Refusal("seat_full", "the gateway is out of threads", "retry later")
                self._jobs.unanswered(attempt, refusal, fleet, now)
        self._peak_queue = max(self._peak_queue, len(self._schedule.queue))

    def _run(self, attempt: Attempt) -> None:
        try:
            outcome = self._runner.run(attempt)
        except Exception as bug:
            outcome = internal_error(bug, self._notify)
        if isinstance(outcome, dict):
            self._answered(attempt, outcome)
        else:
            self._unanswered(attempt, outcome)

    def _answered(self, attempt: Attempt, answer: Answer) -> None:
        with self._lock:
            now = time.monotonic()
            load = self._schedule.load(attempt.replica)
            slow = time_answer(attempt, load, self._registry.state, now)
            self._jobs.answered(attempt, answer, now)
            self._dispatch_locked()
        if slow:
            self._outliers.slow(attempt.replica)
        self._outliers.answered_elsewhere(attempt.job)

    def _unanswered(self, attempt: Attempt, outcome: Refusal | NoReply) -> None:
        failed = isinstance(outcome, Refusal)
        if failed:
            key_trusted = self._jobs.retry_budget.allows(attempt.job.key)
            self._outliers.failed(attempt.replica, key_trusted=key_trusted)
        with self._lock:
            if failed:
                attempt.replica.health.failed_calls += 1
            self._jobs.unanswered(attempt, outcome, self._registry.state, time.monotonic())
            self._dispatch_locked()

    def _tick_forever(self) -> None:
        last = time.monotonic()
        while not self._stopped.is_set():
            self._registry.changed.wait(TICK_SECONDS)
            self._registry.changed.clear()
            now = time.monotonic()
            self._tick(min(now - last, MAX_TICK_SECONDS))
            last = now

    def _tick(self, seconds: float) -> None:
        """Act on what only time brings, and on changes of health."""
        stuck = []
        with self._lock:
            fleet = self._registry.state
            now = time.monotonic()
            self._jobs.sweep(fleet, now)
            self._schedule.keep_only(fleet.replicas)
            for replica, load in self._schedule.loads.items():
                if time_silence(replica, load, fleet, seconds):
                    stuck.append(replica)
                for attempt in lost_attempts(replica, load, fleet, now):
                    attempt.lost = True
            unwanted = list(filter(self._is_unwanted_locked, self._schedule.attempts()))
            self._dispatch_locked()
        for replica in stuck:
            self._outliers.stuck(replica)
        for attempt in unwanted:
            attempt.cancel.cancel()

    def _is_unwanted_locked(self, attempt: Attempt) -> bool:
        if attempt.cancel.cancelled:
            return False
        # Without the relay vLLM would work on regardless, so an abandoned call keeps its place.
        can_stop = attempt.replica.config.relay_port is not None
        return attempt.lost or (can_stop and self._jobs.is_abandoned(attempt.job))
