"""The path of a decision: reserved, counted, charged, queued, forwarded and verified."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from seatgate.admission.verdict import reported_tokens, verify
from seatgate.app.admit import Reservation, admit, count, read_body
from seatgate.app.billing import QuotaCharge
from seatgate.app.context import RequestContext
from seatgate.errors import Refusal
from seatgate.record import Record, milliseconds
from seatgate.scheduling.caller import POLL_SECONDS, TIMEOUT, Caller
from seatgate.scheduling.jobs import Submission
from seatgate.web.messages import Reply, json_reply


def decide(context: RequestContext) -> Reply:
    services = context.services
    record = context.record
    started = time.monotonic()
    with _reserved(context) as (reservation, charge):
        caller = reservation.caller
        admitted = admit(context, reservation, read_body(context, reservation))
        caller.check_deadline()
        if (record.count_ms or 0) > POLL_SECONDS * 1000:
            caller.check_present()
        with services.dispatcher.submit(admitted.calls, caller, charge) as submission:
            try:
                replies = submission.replies()
            finally:
                _record_calls(record, submission)
    reported = [reported_tokens(reply) for reply in replies]
    if None not in reported:
        record.reported_tokens = sum(filter(None, reported))
    for call, reply in zip(admitted.calls, replies, strict=True):
        verify(call, reply)
    if services.relays:
        services.audit.offer(admitted.calls[0].prompts)
    answer = admitted.compose(replies, services.registry.renderer.model, time.monotonic() - started)
    return json_reply(answer | {"_admission": admitted.report})


def count_only(context: RequestContext) -> Reply:
    with _reserved(context) as (reservation, _):
        _, _, verdict = count(context, reservation, read_body(context, reservation))
    return json_reply({"admitted": verdict.admitted} | verdict.report())


@contextmanager
def _reserved(context: RequestContext) -> Iterator[tuple[Reservation, QuotaCharge]]:
    """What can refuse a request before its body is read: a full gateway, and its key's quota."""
    services = context.services
    key = context.key
    assert key is not None
    now = time.monotonic()
    caller = Caller(
        key.name,
        key.weight,
        deadline=now + _timeout(context.request.headers),
        queue_deadline=now + services.settings.queue_seconds,
        gone=context.request.gone,
    )
    with (
        services.in_flight.enter(key.name) as reserve,
        QuotaCharge(services.quotas, key, context.record) as charge,
    ):
        yield Reservation(caller, reserve), charge


def _timeout(headers: dict[str, str]) -> float:
    seconds = headers.get("x-request-timeout")
    if seconds is None:
        return math.inf
    if not TIMEOUT.fullmatch(seconds):
        cause = "X-Request-Timeout must be a number of seconds above 0, such as 2.5"
        raise Refusal("bad_request", cause)
    return float(seconds)


def _record_calls(record: Record, submission: Submission) -> None:
    """A request is queued until its first call starts, and in the model from then on."""
    now = time.monotonic()
    record.joined_calls = submission.joined
    first = submission.first_start()
    if first is None:
        record.queue_ms = milliseconds(submission.submitted, now)
        return
    started, record.replica = first
    started = max(started, submission.submitted)  # a call that it joined may be older
    record.queue_ms = milliseconds(submission.submitted, started)
    record.model_ms = milliseconds(started, now)
