"""From a request's body to calls that the queue accepts: parse, count, and give the verdict."""

import time
from dataclasses import dataclass

from seatgate.admission.call import Call
from seatgate.admission.count import TokenCounter
from seatgate.admission.model import Model
from seatgate.admission.verdict import Verdict, reported_tokens
from seatgate.app.context import RequestContext
from seatgate.record import Record, milliseconds
from seatgate.scheduling.caller import Caller
from seatgate.web.messages import Reserve
from seatgate.wire.decode import MAX_BODY_BYTES, decode_body
from seatgate.wire.markers import escape_markers
from seatgate.wire.systemone import Compose, Json, ParsedRequest


@dataclass(frozen=True)
class Reservation:
    """A request's place in the gateway, held from before its body is read until its end."""

    caller: Caller
    reserve: Reserve  # takes bytes from the bound on what the gateway holds


@dataclass(frozen=True)
class Admitted:
    """Only what must be held while the request waits: the parsed state is let go."""

    calls: list[Call]
    compose: Compose
    report: Json  # the reply's `_admission`
    model: Model
    record: Record

    def reply(self, replies: list[Json], seconds: float) -> Json:
        self.record.reported_tokens = sum(reported_tokens(reply) or 0 for reply in replies)
        return self.compose(replies, self.model.label, seconds) | {"_admission": self.report}


def read_body(context: RequestContext, reservation: Reservation) -> bytes:
    return context.request.read_body(MAX_BODY_BYTES, reservation.reserve)


def admit(context: RequestContext, reservation: Reservation, body: bytes, model: Model) -> Admitted:
    """Raises a Refusal unless the model can read the whole request."""
    parsed, state, verdict = _count(context, reservation, body, model)
    calls = verdict.admit(state, parsed.calls, parsed.forwarded)
    prompts = calls[0].prompts
    if prompts:  # rendered questions can be much larger than the body that asked them
        reservation.reserve(min(prompts.tail_bytes, MAX_BODY_BYTES))
    return Admitted(calls, parsed.compose, verdict.report(), model, context.record)


def count(context: RequestContext, reservation: Reservation, body: bytes, model: Model) -> Json:
    _, _, verdict = _count(context, reservation, body, model)
    return {"admitted": verdict.admitted} | verdict.report()


def _count(
    context: RequestContext, reservation: Reservation, body: bytes, model: Model
) -> tuple[ParsedRequest, str, Verdict]:
    """The parsed request, its state as the model will read it, and the verdict."""
    services = context.services
    record = context.record
    reader = context.route.reader
    assert reader is not None
    started = time.monotonic()

    def tokenize(text: str) -> list[int]:
        try:
            return services.tokenizers.tokenize(model, text, reservation.caller.deadline)
        finally:
            record.count_ms = milliseconds(started, time.monotonic())

    with services.count_limiter.permit(reservation.caller, len(body)):
        content_type = context.request.headers.get("content-type", "")
        parsed = reader(decode_body(body, content_type), services.settings)
        record.questions = sum(map(len, parsed.calls))
        record.calls = len(parsed.calls)
        renderer = model.renderer
        state, escaped = escape_markers(renderer.state_text(parsed.state))
        cap = model.cap
        counter = TokenCounter(renderer, tokenize, cap, model.joiner_id)
        counted = counter.count(state, parsed.calls, parsed.place_of)
    record.max_prompt_tokens = max(size.largest for size in counted.sizes)
    record.total_tokens = sum(size.total for size in counted.sizes)
    record.shared_head_tokens = sum(size.shared for size in counted.sizes)
    return parsed, state, Verdict(counted, cap, escaped)
