"""The path of a decision: reserved, counted, charged, queued, answered and settled."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from seatgate.admission.model import Model
from seatgate.app.admit import Reservation, admit, count, read_body
from seatgate.app.billing import QuotaCharge
from seatgate.app.context import RequestContext
from seatgate.backend.fleet import ModelGone, no_replica
from seatgate.errors import Refusal
from seatgate.record import Record, milliseconds
from seatgate.scheduling.caller import POLL_SECONDS, TIMEOUT, Caller
from seatgate.scheduling.jobs import Submission
from seatgate.web.messages import Reply, json_reply
from seatgate.wire.json_text import Json

MAX_MODELS_TRIED = 3


@dataclass(frozen=True)
class _Accepted:
    """A request that has its place in the gateway, and whose body has been read."""

    context: RequestContext
    reservation: Reservation
    charge: QuotaCharge
    body: bytes
    started: float


def decide(context: RequestContext) -> Reply:
    with _accepted(context) as request:
        return json_reply(_with_a_model(request, _decide))


def count_only(context: RequestContext) -> Reply:
    with _accepted(context) as request:
        return json_reply(_with_a_model(request, _count))


@contextmanager
def _accepted(context: RequestContext) -> Iterator[_Accepted]:
    """A full gateway, or a key over its quota, refuses a request before its body is read."""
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
        reservation = Reservation(caller, reserve)
        body = read_body(context, reservation)
        charge.body_bytes = len(body)
        yield _Accepted(context, reservation, charge, body, now)


def _with_a_model(request: _Accepted, serve: Callable[[_Accepted, Model], Json]) -> Json:
    """A request is counted and answered by one model. If that goes away, it starts over."""
    model = _choose_model(request)
    for _ in range(MAX_MODELS_TRIED - 1):
        try:
            return serve(request, model)
        except ModelGone:
            request.charge.start_over()
            model = _choose_model(request, avoid=model)
    return serve(request, model)


def _choose_model(request: _Accepted, avoid: Model | None = None) -> Model:
    services = request.context.services
    caller = request.reservation.caller
    fleet = services.registry.state
    while not fleet.models:
        if not fleet.outage_is_short(time.monotonic()):
            raise no_replica()
        caller.check_deadline()
        caller.check_present()
        services.registry.wait_for_service(POLL_SECONDS)
        fleet = services.registry.state
    models = [fleet.models[replica] for replica in fleet.preferred(list(fleet.models))]
    if avoid:
        models = [model for model in fleet.models.values() if model != avoid] or models
    model = models[0]
    if any(other is not model for other in models):
        # During an upgrade. The body decides, so that a retry finds its first try's call.
        model = models[hash(request.body) % len(models)]
    request.context.record.model_revision = model.revision
    return model


def _count(request: _Accepted, model: Model) -> Json:
    return count(request.context, request.reservation, request.body, _for_counting(request, model))


def _decide(request: _Accepted, model: Model) -> Json:
    context = request.context
    caller = request.reservation.caller
    admitted = admit(context, request.reservation, request.body, _for_counting(request, model))
    caller.check_deadline()
    if time.monotonic() - request.started > POLL_SECONDS:
        caller.check_present()
    dispatcher = context.services.dispatcher
    submission = dispatcher.submit(admitted.calls, model, caller, request.charge)
    try:
        replies = submission.replies()
    finally:
        dispatcher.withdraw(submission)
        request.charge.sent_tokens = submission.sent_tokens
        _record_calls(context.record, submission)
    return admitted.reply(replies, time.monotonic() - request.started)


def _for_counting(request: _Accepted, model: Model) -> Model:
    """Once the audit has found a wrong count, every prompt is counted whole."""
    if request.context.services.relays.audit.trusted:
        return model
    return replace(model, joiner_id=None)


def _timeout(headers: dict[str, str]) -> float:
    seconds = headers.get("x-request-timeout")
    if seconds is None:
        return math.inf
    if not TIMEOUT.fullmatch(seconds):
        remedy = "give a number of seconds above 0, such as 2.5"
        raise Refusal("bad_request", "X-Request-Timeout has a bad value", remedy)
    return float(seconds)


def _record_calls(record: Record, submission: Submission) -> None:
    """A request is queued until its first call starts, and in the model from then on."""
    now = time.monotonic()
    record.joined_calls = submission.joined
    record.retried_calls = sum(1 for job in submission.jobs if job.failed_on and job.attempts > 1)
    if submission.refusal:
        record.reported_tokens = submission.refusal.fields.get("reported_tokens")
    starts = []
    for job in submission.jobs:
        if job.replica and job.started is not None:
            starts.append(job.started)
            record.replica = record.replica or job.replica.name
    started = max(min(starts, default=now), submission.submitted)  # a joined call may be older
    record.queue_ms = milliseconds(submission.submitted, started)
    if starts:
        record.model_ms = milliseconds(started, now)
