"""Running admitted calls: queue them, send them from worker threads, and share those that are identical.

A call is a `Job`, apart from the requests that wait for it. The shim never cancels, so a job that was sent holds its
place until the shim answers, whoever has left meanwhile; a job that was not is dropped when its last caller leaves.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from seatgate.admission.call import Call
from seatgate.backend.registry import Registry, no_replica
from seatgate.backend.replica import Replica
from seatgate.config import Settings
from seatgate.errors import Refusal, caller_left
from seatgate.record import Notify, internal_error
from seatgate.scheduling.caller import Caller
from seatgate.scheduling.jobs import Job, Payer, Submission
from seatgate.scheduling.schedule import Pin, Schedule
from seatgate.web.client import Response, TimedOut, TransportError, Unreachable
from seatgate.web.threads import Threads

Send = Callable[[Replica, Call], Response]


def _identity(key: str, call: Call) -> tuple[str, bytes, bytes]:
    return key, call.state_json, call.rest_json


class Dispatcher:
    def __init__(self, registry: Registry, send: Send, settings: Settings, notify: Notify) -> None:
        self._registry = registry
        self._send_call = send
        self._seconds = settings.upstream_seconds
        self._notify = notify
        self._replicas = {replica.name: replica for replica in registry.replicas}
        self._schedule: Schedule[Job] = Schedule(
            list(self._replicas), settings.max_calls or 16, settings.max_tokens_in_flight or 131072
        )
        self._lock = threading.Lock()
        self._jobs: dict[tuple[str, bytes, bytes], Job] = {}
        self._threads = Threads("call")
        self._peak_queue = 0

    @contextmanager
    def submit(self, calls: list[Call], caller: Caller, payer: Payer) -> Iterator[Submission]:
        """Pay for the calls and queue them, all or none. Leaving the block gives up whatever is still unsent."""
        identities, submitted = [_identity(caller.key, call) for call in calls], time.monotonic()
        with self._lock:
            fresh = {
                each: call
                for each, call in zip(identities, calls, strict=True)
                if each not in self._jobs
            }
            payer.hold(sum(call.size.total for call in fresh.values()))
            pin = next((self._jobs[each].pin for each in identities if each in self._jobs), Pin())
            for each, call in fresh.items():
                job = Job(
                    call,
                    caller.key,
                    caller.weight,
                    call.size.work,
                    hash(call.state_json),
                    pin,
                    payer,
                )
                self._jobs[each] = job
                self._schedule.add(job)
            submission = Submission(
                caller,
                [self._jobs[each] for each in identities],
                len(calls) - len(fresh),
                submitted,
            )
            for job in submission.jobs:
                job.submissions.add(submission)
            self._dispatch_locked()
            for job in submission.jobs:
                job.waited |= job.started is None
        try:
            yield submission
        finally:
            with self._lock:
                self._withdraw_locked(submission)
                self._dispatch_locked()

    def start(self) -> None:
        threading.Thread(target=self._follow_health, name="dispatch", daemon=True).start()

    def abort(self) -> None:
        """Answer every waiting request now, because the process is about to end."""
        refusal = Refusal(
            "shutting_down", "the gateway stopped before this request finished; send it again"
        )
        with self._lock:
            for job in list(self._jobs.values()):
                self._finish_locked(job, refusal)

    def snapshot(self, *, reset_peaks: bool = False) -> dict[str, Any]:
        with self._lock:
            now, schedule = time.monotonic(), self._schedule
            snapshot = {
                "clock": now,
                "queued": len(schedule.queue),
                "queued_by_key": schedule.queue.depths(),
                "queued_tokens": schedule.queued_tokens,
                "peak_queue": self._peak_queue,
                "busy_seconds": schedule.whole.busy_seconds(now),
                "replicas": {
                    name: {
                        "trouble": self._replicas[name].health.trouble,
                        "calls": load.calls,
                        "tokens": load.tokens,
                        "peak_calls": load.peak_calls,
                        "busy_seconds": load.busy_seconds(now),
                    }
                    for name, load in schedule.loads.items()
                },
            }
            if reset_peaks:
                self._peak_queue = len(schedule.queue)
                for load in schedule.loads.values():
                    load.peak_calls = load.calls
            return snapshot

    def _follow_health(self) -> None:
        while self._registry.changed.wait():
            self._registry.changed.clear()
            with self._lock:
                self._dispatch_locked()

    def _dispatch_locked(self) -> None:
        """Runs after each arrival, release, departure and change of health."""
        schedule = self._schedule
        if not schedule.queue:
            return
        serving, now = [replica.name for replica in self._registry.state.serving], time.monotonic()
        if not serving:
            for job in [job for job in self._jobs.values() if job.started is None]:
                self._finish_locked(job, no_replica())
        for job, replica in schedule.grants(serving, now):
            job.replica, job.started = replica, now
            try:
                self._threads.run(partial(self._run, job))
            except RuntimeError:
                schedule.release(job, replica, now)
                self._finish_locked(
                    job, Refusal("seat_full", "the gateway is out of threads; retry later")
                )
        self._peak_queue = max(self._peak_queue, len(schedule.queue))

    def _withdraw_locked(self, submission: Submission) -> None:
        for job in submission.jobs:
            job.submissions.discard(submission)
            if not job.submissions and job.started is None:
                self._finish_locked(job, caller_left())

    def _finish_locked(self, job: Job, result: Response | Refusal) -> None:
        if job.result is not None:
            return
        del self._jobs[_identity(job.key, job.call)]
        job.result = result
        if job.started is None:
            self._schedule.remove(job)
            job.payer.release(job.call.size.total)
        for submission in list(job.submissions):
            if isinstance(
                result, Refusal
            ):  # the request has failed, so its other calls need not be sent
                submission.refusal = submission.refusal or result
                self._withdraw_locked(submission)
            submission.caller.wake()

    def _run(self, job: Job) -> None:
        assert job.replica is not None
        left = self._all_departed(job) if job.waited else None
        try:
            result = self._send(job, self._replicas[job.replica]) if left is None else None
        except Exception as bug:
            result = internal_error(bug, self._notify)
        with self._lock:
            self._schedule.release(job, job.replica, time.monotonic())
            if result is not None:
                self._finish_locked(job, result)
            elif job.result is None:  # nothing was delivered, so it is a waiting job again
                job.replica, job.started, job.waited = None, None, True
                self._schedule.add(job, first=True)
                if job.submissions <= (left or set()):
                    self._finish_locked(job, caller_left())
            self._dispatch_locked()

    def _all_departed(self, job: Job) -> set[Submission] | None:
        """The job's submissions, if every one's caller has hung up since it last looked."""
        with self._lock:
            submissions = set(job.submissions)
        return submissions if all(submission.caller.gone() for submission in submissions) else None

    def _send(self, job: Job, replica: Replica) -> Response | Refusal | None:
        """None if no connection could be made: only then may the call go elsewhere."""
        try:
            response = self._send_call(replica, job.call)
        except Unreachable as error:
            with self._registry.changing(replica) as health:
                health.unreachable(f"the shim {error}")
            return None
        except TimedOut:
            refusal = Refusal(
                "upstream_timeout", f"replica {replica.name} did not answer in {self._seconds:g} s"
            )
        except TransportError as error:
            refusal = Refusal(
                "upstream_error",
                f"the shim of replica {replica.name} {error}; retry, or see /health",
            )
        except Refusal as raised:
            refusal = replace(
                raised
            )  # without its traceback, which would keep the job alive in a cycle
        else:
            replica.health.call_answered()
            return response
        # A replica that fails at once is always the least busy, and would draw every call. The last one stays, though:
        # its errors cost callers no time, and may be one request's alone.
        if refusal.outcome == "timed_out" or (
            refusal.outcome == "failed" and len(self._registry.state.serving) > 1
        ):
            with self._registry.changing(replica) as health:
                health.call_failed(time.monotonic())
        return refusal
