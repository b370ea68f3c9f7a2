"""/decide and /decide/shared: decisions become `choice` questions, and answers become results."""

from functools import partial
from typing import Any, NamedTuple

from seatgate.errors import Place, Refusal
from seatgate.wire.markers import refuse_markers
from seatgate.wire.systemone import Json, ParsedRequest, read_state

QUESTIONS_PER_CALL = 16
MIN_OPTIONS = 2
MAX_OPTIONS = 16


class _Slot(NamedTuple):
    """Where a decision's answer will be found."""

    decision_id: str
    call: int
    field: str  # its question's id in that call
    option_ids: list[str]


def route_for(body: Json) -> str:
    """The route that takes a body of this shape."""
    if "questions" in body:
        return "/v1/systemone"
    if "decisions" in body:
        return "/decide/shared"
    return "/decide" if "question" in body else "/v1/systemone"


def read_decide(body: Json) -> ParsedRequest:
    calls, slots = _split([body], [()])

    def compose(replies: list[Json], model: Json, seconds: float) -> Json:
        return _results(slots, replies, model)[0] | {"total_seconds": seconds}

    return ParsedRequest(read_state(body), calls, {}, lambda *_: (), compose)


def read_shared(body: Json, max_decisions: int) -> ParsedRequest:
    decisions = body.get("decisions")
    if not isinstance(decisions, list) or not 1 <= len(decisions) <= max_decisions:
        raise Refusal(
            "invalid_request",
            f"decisions must be a list of 1..{max_decisions}",
            place=("decisions",),
        )
    calls, slots = _split(decisions, [("decisions", index) for index in range(len(decisions))])

    def place_of(call: int, field: str) -> Place:
        return ("decisions", call * QUESTIONS_PER_CALL + list(calls[call]).index(field))

    return ParsedRequest(
        read_state(body),
        calls,
        {},
        place_of,
        partial(_compose_shared, slots, [len(call) for call in calls]),
    )


def _split(decisions: list[Any], places: list[Place]) -> tuple[list[Json], list[_Slot]]:
    calls: list[Json] = []
    slots: list[_Slot] = []
    for index, (decision, place) in enumerate(zip(decisions, places, strict=True)):
        question = _question(decision, index, place)
        call, position = divmod(index, QUESTIONS_PER_CALL)
        if position == 0:
            calls.append({})
        alone = position == 0 and index == len(decisions) - 1
        field = "q" if alone else f"q{position + 1}"
        calls[call][field] = question
        slots.append(_Slot(decision["id"], call, field, list(question["criteria"])))
    return calls, slots


def _has_strings(value: object, first: str, second: str) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get(first), str)
        and isinstance(value.get(second), str)
    )


def _question(decision: Any, index: int, place: Place) -> Json:
    if not _has_strings(decision, "id", "question"):
        raise Refusal(
            "invalid_request", f"decision {index}: needs string id and question", place=place
        )

    def refusal(field: str, problem: str, remedy: str = "") -> Refusal:
        return Refusal(
            "invalid_request",
            f"decision {decision['id'][:200]!r}: {problem}",
            remedy,
            place=(*place, field),
        )

    options = decision.get("options")
    if not isinstance(options, list) or not MIN_OPTIONS <= len(options) <= MAX_OPTIONS:
        raise refusal("options", f"options must contain {MIN_OPTIONS}-{MAX_OPTIONS} entries")
    if not all(_has_strings(option, "id", "description") for option in options):
        raise refusal("options", "every option needs string id and description")
    criteria = {option["id"]: option["description"] for option in options}
    if len(criteria) < len(options):
        raise refusal("options", "option ids must be unique")
    if decision.get("orderings") not in (None, "none"):
        raise refusal(
            "orderings",
            "orderings must be 'none'",
            "ask in each order and combine the answers yourself",
        )
    refuse_markers(decision["question"], (*place, "question"))
    refuse_markers(options, (*place, "options"))
    return {"type": "choice", "instructions": decision["question"], "criteria": criteria}


def _results(slots: list[_Slot], replies: list[Json], model: Json) -> list[Json]:
    results = []
    for decision_id, call, field, option_ids in slots:
        reply = replies[call]
        answer = reply["answers"][field]
        try:
            probabilities = [answer["probabilities"][option] for option in option_ids]
        except (KeyError, TypeError):
            raise Refusal(
                "answer_withheld", f"the shim's answer to {field} lacks an option", "run `doctor`"
            ) from None
        results.append(
            {
                "id": decision_id,
                "option_ids": option_ids,
                "probabilities": probabilities,
                "top": answer.get("choice"),
                "confidence": answer.get("confidence"),
                "calibration": reply.get("calibration"),
                "native": answer,
                "input_tokens": reply["usage"]["input_tokens"],
                "model": model,
                "call": {"index": call, "field": field, "questions": len(reply["answers"])},
            }
        )
    return results


def _compose_shared(
    slots: list[_Slot], sizes: list[int], replies: list[Json], model: Json, seconds: float
) -> Json:
    timing = {
        "total_seconds": seconds,
        "calls": len(replies),
        "questions_per_call": sizes,
        "input_tokens": [reply["usage"]["input_tokens"] for reply in replies],
    }
    return {"results": _results(slots, replies, model), "timing": timing}
