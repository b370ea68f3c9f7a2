"""The path of one request: authenticated, validated, counted, charged, queued, forwarded, verified and recorded.

`handle` is the first and the last step, which every route shares. `decide` is the steps between.
"""

import math
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from seatgate.access.keyfile import Key
from seatgate.access.quota import QuotaCharge
from seatgate.admission.call import Call
from seatgate.admission.count import TokenCounter
from seatgate.admission.verdict import Verdict, reported_tokens, verify
from seatgate.app.services import Services
from seatgate.errors import Refusal
from seatgate.record import Record, internal_error, milliseconds
from seatgate.scheduling.caller import POLL_SECONDS, TIMEOUT, Caller
from seatgate.scheduling.dispatcher import Submission
from seatgate.web.messages import Reply, Request, Reserve, json_reply, refusal_reply
from seatgate.wire.decode import MAX_BODY_BYTES, decode_body
from seatgate.wire.markers import escape_markers
from seatgate.wire.systemone import Compose, Json, ParsedRequest

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


@dataclass
class RequestContext:
    """One request, as a route's handler gets it."""

    seat: Services
    request: Request
    record: Record
    key: Key | None = None

    def authorize(self, scope: str | None) -> None:
        """Any valid key passes a scope of None."""
        self.key = self.seat.keyring.authenticate(
            self.request.headers.get("authorization", ""), time.time()
        )
        self.record.key = self.key.name
        if scope and scope not in self.key.scopes:
            raise Refusal(
                "permission_error",
                f"key {self.key.name} lacks the {scope} scope; use a key that has it",
            )


class Reservation(NamedTuple):
    """What a request holds from before its body is read until its calls have ended."""

    caller: Caller
    reserve: Reserve
    charge: QuotaCharge


def handle(
    seat: Services, request_id: str, serve: Callable[[Record], Reply], *, routine: bool = False
) -> Reply:
    """Whatever `serve` does, one reply leaves and one record is published. A routine success is not worth a record."""
    started = time.monotonic()
    record = Record(
        request_id if _REQUEST_ID.fullmatch(request_id) else f"req_{random.getrandbits(96):024x}"
    )
    refusal = None
    try:
        reply = serve(record)
    except Refusal as raised:
        refusal = raised.with_traceback(None)
    except Exception as bug:
        refusal = internal_error(bug, seat.observer.notify)
    if refusal:
        record.outcome, record.reason, reply = (
            refusal.outcome,
            refusal.reason,
            refusal_reply(refusal),
        )
    record.status, record.total_ms, record.time = (
        reply.status,
        milliseconds(started, time.monotonic()),
        time.time(),
    )
    if refusal or not routine:
        seat.observer.publish(record)
    reply.headers["X-Request-Id"] = reply.headers["x-typesafe-request-id"] = record.id
    if phases := record.phases():
        reply.headers["Server-Timing"] = ", ".join(
            [f"{phase};dur={ms}" for phase, ms in phases.items()]
        )
    return reply


def decide(visit: RequestContext, read: Callable[[Json], ParsedRequest]) -> Reply:
    seat, record, started = visit.seat, visit.record, time.monotonic()
    with _entered(visit) as entry:
        calls, compose, admission = _admit(visit, read, entry)  # validated and counted
        with (
            seat.pool.submit(calls, entry.caller, entry.charge) as ticket,  # charged and queued
            _timing_calls(record, ticket, entry.charge),
        ):
            replies = ticket.replies()  # forwarded
    reported = [reported_tokens(reply) for reply in replies]
    record.reported_tokens = None if None in reported else sum(filter(None, reported))
    for call, reply in zip(calls, replies, strict=True):
        verify(call, reply)
    if seat.relays:
        seat.audit.offer(calls[0].prompts)
    return json_reply(
        compose(replies, seat.renderer.model, time.monotonic() - started)
        | {"_admission": admission}
    )


def count_only(visit: RequestContext, read: Callable[[Json], ParsedRequest]) -> Reply:
    with _entered(visit) as entry:
        _, _, verdict = _count(visit, read, entry)
        entry.charge.kept = True
    return json_reply({"admitted": verdict.admitted} | verdict.report())


@contextmanager
def _entered(visit: RequestContext) -> Iterator[Reservation]:
    """What can refuse a request before its body is read: the room, and the quota of requests."""
    seat, key, now = visit.seat, visit.key, time.monotonic()
    assert key is not None
    timeout = visit.request.headers.get("x-request-timeout")
    if timeout is not None and not TIMEOUT.fullmatch(timeout):
        raise Refusal(
            "bad_request", "X-Request-Timeout must be a number of seconds above 0, such as 2.5"
        )
    deadline = now + float(timeout or math.inf)
    caller = Caller(
        key.name, key.weight, deadline, now + seat.settings.queue_seconds, visit.request.gone
    )
    with seat.room.enter(key.name) as reserve, QuotaCharge(seat.quotas, key) as charge:
        yield Reservation(caller, reserve, charge)


def _admit(
    visit: RequestContext, read: Callable[[Json], ParsedRequest], entry: Reservation
) -> tuple[list[Call], Compose, Json]:
    """Returns only what must be held while the request waits: the body and the parsed state are let go."""
    ask, state, verdict = _count(visit, read, entry)
    entry.charge.kept = (
        not verdict.admitted
    )  # it has had the tokenizer's time, so a flood of these runs out of quota
    calls = verdict.admit(state, ask.calls, ask.forwarded)
    if prompts := calls[
        0
    ].prompts:  # rendered questions can be much larger than the body that asked them
        entry.reserve(min(prompts.tail_bytes, MAX_BODY_BYTES))
    entry.caller.check_deadline()
    if (visit.record.count_ms or 0) > POLL_SECONDS * 1000:
        entry.caller.check_present()
    return calls, ask.compose, verdict.report()


def _count(
    visit: RequestContext, read: Callable[[Json], ParsedRequest], entry: Reservation
) -> tuple[ParsedRequest, str, Verdict]:
    seat, request, record = visit.seat, visit.request, visit.record
    raw = request.read_body(MAX_BODY_BYTES, entry.reserve)
    started = time.monotonic()

    def tokenize(text: str) -> list[int]:
        try:
            return seat.fleet.tokenize(text, entry.caller.deadline)
        finally:
            record.count_ms = milliseconds(started, time.monotonic())

    with seat.gate.turn(entry.caller, len(raw)):
        ask = read(decode_body(raw, request.headers.get("content-type", "")))
        record.questions, record.calls = sum(map(len, ask.calls)), len(ask.calls)
        state, escaped = escape_markers(seat.renderer.state_text(ask.state))
        cap = seat.fleet.ready().cap
        count = TokenCounter(seat.renderer, tokenize, cap, seat.joiner_id()).count(
            state, ask.calls, ask.place_of
        )
    record.max_prompt_tokens = max(size.largest for size in count.sizes)
    record.total_tokens = sum(size.total for size in count.sizes)
    record.shared_head_tokens = sum(size.shared for size in count.sizes)
    return ask, state, Verdict(count, cap, escaped)


@contextmanager
def _timing_calls(record: Record, ticket: Submission, charge: QuotaCharge) -> Iterator[None]:
    """A request is queued until its first call starts, and in the model from then until it ends."""
    submitted = ticket.submitted
    try:
        yield
    finally:
        now = time.monotonic()
        starts = [
            (started, job.replica) for job in ticket.jobs if (started := job.started) is not None
        ]
        first, record.replica = min(starts, key=lambda start: start[0], default=(now, None))
        record.joined_calls, record.queue_ms = (
            ticket.joined,
            milliseconds(submitted, max(submitted, first)),
        )
        if starts:
            record.model_ms, charge.kept = milliseconds(max(submitted, first), now), True
