"""From a request's body to calls that the queue accepts: parse, count, and give the verdict."""

import time
from dataclasses import dataclass

from seatgate.admission.assess import assess
from seatgate.admission.call import Call, Overlong, Size, held_bytes
from seatgate.admission.images import count_image_tokens
from seatgate.admission.model import Model
from seatgate.admission.prepared import Prepared, prepare
from seatgate.admission.replies import join_groups, reported_tokens
from seatgate.admission.verdict import Verdict
from seatgate.app.context import RequestContext
from seatgate.backend.replica import ChatRejected
from seatgate.errors import Refusal, invalid
from seatgate.record import Record, milliseconds
from seatgate.scheduling.caller import Caller
from seatgate.web.messages import Reserve
from seatgate.wire.decode import MAX_BODY_BYTES, decode_body
from seatgate.wire.image_data import Image, broken_image
from seatgate.wire.json_text import Json
from seatgate.wire.request import Compose
from seatgate.wire.wording import restore

BODIES_IN_THE_BOUND = 4  # a waiting request holds its body and all that was made from it


@dataclass
class Reservation:
    """A request's place in the gateway, held from before its body is read until its end."""

    caller: Caller
    reserve: Reserve  # takes bytes from the bound on what the gateway holds
    held: int = 0  # reserved beside the body

    def hold(self, size: int) -> None:
        """Make sure that `size` bytes are reserved for what was made from the body."""
        if size > self.held:
            self.reserve(size - self.held)
            self.held = size


@dataclass(frozen=True)
class Admitted:
    """Only what must be held while the request waits: the parsed body is let go."""

    calls: list[Call]
    group_sizes: list[Size]
    originals: dict[tuple[int, str], dict[str, str]]
    compose: Compose
    report: Json  # the reply's `_admission`
    model: Model
    record: Record

    def reply(self, replies: list[Json], seconds: float) -> Json:
        """The caller's reply, from each call's. Those may be shared, so none is changed."""
        replies = join_groups(self.calls, replies, self.group_sizes)
        self.record.reported_tokens = sum(reported_tokens(reply) or 0 for reply in replies)
        for (group, name), originals in self.originals.items():
            answers = replies[group]["answers"]
            answers = answers | {name: restore(answers[name], originals)}
            replies[group] = replies[group] | {"answers": answers}
        return self.compose(replies, self.model.label, seconds) | {"_admission": self.report}


def read_body(context: RequestContext, reservation: Reservation) -> bytes:
    limit = min(MAX_BODY_BYTES, _memory_bound(context) // BODIES_IN_THE_BOUND)
    return context.request.read_body(limit, reservation.reserve)


def admit(context: RequestContext, reservation: Reservation, body: bytes, model: Model) -> Admitted:
    """Raises a Refusal unless the model can read the whole request."""
    request, verdict = _Admission(context, reservation, model).run(body)
    calls = verdict.admit(request.state, request.groups, request.forwarded)
    held = held_bytes(calls)
    if len(body) + held > _memory_bound(context) * 3 // 4:  # a key's share: no retry would help
        cause = "the request needs more memory than the gateway gives to one key"
        raise Refusal("body_too_large", cause, "ask fewer questions at once")
    reservation.hold(held)
    return Admitted(
        calls,
        verdict.count.sizes,
        request.originals,
        request.compose,
        verdict.report(),
        model,
        context.record,
    )


def count(context: RequestContext, reservation: Reservation, body: bytes, model: Model) -> Json:
    _, verdict = _Admission(context, reservation, model).run(body)
    return {"admitted": verdict.admitted} | verdict.report()


def _memory_bound(context: RequestContext) -> int:
    return context.services.settings.max_buffered_mib << 20


class _Admission:
    """Parses and counts one request for one model. Keys take turns at each step."""

    def __init__(self, context: RequestContext, reservation: Reservation, model: Model) -> None:
        self._context = context
        self._services = context.services
        self._reservation = reservation
        self._caller = reservation.caller
        self._model = model
        self._started = time.monotonic()

    def run(self, body: bytes) -> tuple[Prepared, Verdict]:
        with self._services.count_limiter.permit(self._caller, len(body)):
            request = self._parse(body)
            if not request.images:
                return request, self._verdict(request, image_tokens=0)
            text_bytes = request.text_bytes()
            self._reservation.hold(text_bytes + sum(len(image.uri) for image in request.images))
        # Decoding an image can take vLLM a second, so images wait in a line of their own.
        image_tokens = count_image_tokens(
            request.images, self._model, self._tokenize, self._tokenize_image
        )
        self._context.record.image_tokens = image_tokens
        with self._services.count_limiter.permit(self._caller, text_bytes):
            return request, self._verdict(request, image_tokens)

    def _parse(self, body: bytes) -> Prepared:
        reader = self._context.route.reader
        assert reader is not None
        content_type = self._context.request.headers.get("content-type", "")
        parsed = reader(decode_body(body, content_type), self._services.settings)
        self._context.record.questions = sum(map(len, parsed.groups))
        return prepare(parsed, self._model, len(body))

    def _verdict(self, request: Prepared, image_tokens: int) -> Verdict:
        verdict = assess(request, self._model, self._tokenize, image_tokens)
        counted = verdict.count
        record = self._context.record
        record.calls = len(counted.call_sizes) or None
        record.max_prompt_tokens = max(size.largest for size in counted.sizes)
        record.total_tokens = sum(size.total for size in counted.sizes)
        record.shared_head_tokens = sum(size.shared for size in counted.sizes)
        return verdict

    def _tokenize(self, prompt: str | Json) -> list[int]:
        try:
            return self._services.tokenizers.tokenize(self._model, prompt, self._caller.deadline)
        finally:
            self._context.record.count_ms = milliseconds(self._started, time.monotonic())

    def _tokenize_image(self, image: Image, chat: Json) -> list[int]:
        weight = max(image.pixels, len(image.uri))
        with self._services.image_limiter.permit(self._caller, weight):
            try:
                return self._tokenize(chat)
            except ChatRejected:
                raise broken_image(image.place) from None
            except Overlong:
                problem = "the image alone is longer than the model's context"
                raise invalid(image.place, problem, "scale it down") from None
