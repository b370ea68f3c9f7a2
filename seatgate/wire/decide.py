"""/decide and /decide/shared: decisions become `choice` questions, and answers become results."""

from functools import partial
from typing import Any, NamedTuple

from seatgate.errors import Place, Refusal
from seatgate.wire.images import ImageFinder
from seatgate.wire.json_text import Json
from seatgate.wire.request import (
    QUESTIONS_PER_CALL,
    ParsedRequest,
    read_state,
    refuse_unread,
)
from seatgate.wire.systemone import attention_mode

MIN_OPTIONS = 2
MAX_OPTIONS = 16
_DECISION_FIELDS = frozenset({"id", "question", "options"})
_OPTION_FIELDS = frozenset({"id", "description"})


class _Slot(NamedTuple):
    """Where a decision's answer will be found."""

    decision_id: str
    call: int
    field: str  # its question's id in that call
    option_ids: list[str]


def route_for(body: Json) -> str:
    """The route that takes a body of this shape."""
    if "questions" in body:
        is_openai = "input" in body and "state" not in body
        return "/v1/decisions" if is_openai else "/v1/systemone"
    if "decisions" in body:
        return "/decide/shared"
    return "/decide" if "question" in body else "/v1/systemone"


def read_decide(body: Json) -> ParsedRequest:
    groups, slots = _split([body], [()])
    images = ImageFinder(body)
    state = read_state(body, images, *_DECISION_FIELDS)
    compose = partial(_compose_one, slots)
    return ParsedRequest(state, images, groups, lambda *_: (), compose, attention_mode(body))


def read_shared(body: Json, max_decisions: int) -> ParsedRequest:
    decisions = body.get("decisions")
    if not isinstance(decisions, list) or not 1 <= len(decisions) <= max_decisions:
        cause = f"decisions must be a list of 1..{max_decisions}"
        raise Refusal("invalid_request", cause, place=("decisions",))
    places: list[Place] = [("decisions", index) for index in range(len(decisions))]
    groups, slots = _split(decisions, places)
    for decision, place in zip(decisions, places, strict=True):
        if "state" in decision and decision["state"] == body.get("state"):
            del decision["state"]  # some clients repeat the shared state in each decision
        refuse_unread(decision, _DECISION_FIELDS, place)
    place_by_field = {
        (slot.call, slot.field): place for slot, place in zip(slots, places, strict=True)
    }
    images = ImageFinder(body)
    return ParsedRequest(
        read_state(body, images, "decisions"),
        images,
        groups,
        lambda call, field: place_by_field[call, field],
        partial(_compose_shared, slots),
        attention_mode(body),
    )


def _split(decisions: list[Any], places: list[Place]) -> tuple[list[Json], list[_Slot]]:
    groups: list[Json] = []
    slots: list[_Slot] = []
    for index, (decision, place) in enumerate(zip(decisions, places, strict=True)):
        question = _question(decision, index, place)
        call, position = divmod(index, QUESTIONS_PER_CALL)
        if position == 0:
            groups.append({})
        alone = position == 0 and index == len(decisions) - 1
        field = "q" if alone else f"q{position + 1}"
        groups[call][field] = question
        slots.append(_Slot(decision["id"], call, field, list(question["criteria"])))
    return groups, slots


def _has_strings(value: object, first: str, second: str) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get(first), str)
        and isinstance(value.get(second), str)
    )


def _question(decision: Any, index: int, place: Place) -> Json:
    if not _has_strings(decision, "id", "question"):
        cause = f"decision {index}: needs string id and question"
        raise Refusal("invalid_request", cause, place=place)

    def refusal(field: str, problem: str, remedy: str = "") -> Refusal:
        cause = f"decision {decision['id'][:200]!r}: {problem}"
        return Refusal("invalid_request", cause, remedy, place=(*place, field))

    options = decision.get("options")
    if not isinstance(options, list) or not MIN_OPTIONS <= len(options) <= MAX_OPTIONS:
        raise refusal("options", f"options must contain {MIN_OPTIONS}-{MAX_OPTIONS} entries")
    if not all(_has_strings(option, "id", "description") for option in options):
        raise refusal("options", "every option needs string id and description")
    for number, option in enumerate(options):
        if len(option) > 2:
            refuse_unread(option, _OPTION_FIELDS, (*place, "options", number))
    criteria = {option["id"]: option["description"] for option in options}
    if len(criteria) < len(options):
        raise refusal("options", "option ids must be unique")
    if decision.get("orderings") not in (None, "none"):
        remedy = "ask in each order and combine the answers yourself"
        raise refusal("orderings", "orderings must be 'none'", remedy)
    return {"type": "choice", "instructions": decision["question"], "criteria": criteria}


def _result(slot: _Slot, reply: Json, model: Json) -> Json:
    answer = reply["answers"][slot.field]
    return {
        "id": slot.decision_id,
        "option_ids": slot.option_ids,
        "probabilities": [answer["probabilities"][option] for option in slot.option_ids],
        "top": answer["choice"],
        "confidence": answer.get("confidence"),
        "calibration": reply.get("calibration"),
        "native": answer,
        "input_tokens": reply["usage"]["input_tokens"],
        "model": model,
        "call": {"index": slot.call, "field": slot.field, "questions": len(reply["answers"])},
    }


def _compose_one(slots: list[_Slot], replies: list[Json], model: Json, seconds: float) -> Json:
    return _result(slots[0], replies[0], model) | {"total_seconds": seconds}


def _compose_shared(slots: list[_Slot], replies: list[Json], model: Json, seconds: float) -> Json:
    timing = {
        "total_seconds": seconds,
        "calls": len(replies),
        "questions_per_call": [len(reply["answers"]) for reply in replies],
        "input_tokens": [reply["usage"]["input_tokens"] for reply in replies],
    }
    results = [_result(slot, replies[slot.call], model) for slot in slots]
    return {"results": results, "timing": timing}
