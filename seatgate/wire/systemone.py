"""System One requests, and the checks that every kind of request shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seatgate.errors import Place, invalid
from seatgate.wire.decode import find, levels
from seatgate.wire.images import IMAGE_FIELDS, is_image
from seatgate.wire.markers import refuse_markers

MAX_QUESTIONS = 1024
# Structured instructions are rendered with each value indented by its depth.
MAX_INDENTATION = 1_000_000
EFFORT_TIERS = ("fast", "balanced", "thorough")
UNCOUNTABLE_FIELDS = (*IMAGE_FIELDS, "assets", "_parts", "kwargs")

Json = dict[str, Any]
# (the shim's replies, the model, the seconds taken) -> our reply
Compose = Callable[[list[Json], Json, float], Json]


@dataclass(frozen=True)
class ParsedRequest:
    """A valid request of any shape, as the calls that it takes."""

    state: object
    calls: list[Json]  # each call's questions by id
    forwarded: Json  # what else the shim is sent
    place_of: Callable[[int, str], Place]  # where a call's question stands in the caller's body
    compose: Compose


def read_systemone(body: Json) -> ParsedRequest:
    state = read_state(body)
    questions = body.get("questions")
    if not isinstance(questions, dict) or not questions:
        raise invalid(("questions",), "must be an object with at least one question")
    if len(questions) > MAX_QUESTIONS:
        raise invalid(
            ("questions",),
            f"{len(questions)} is over the limit of {MAX_QUESTIONS}",
            "split the request",
        )
    indentation = 0
    for name, question in questions.items():  # the renderer checks the rest
        if not isinstance(question, dict):
            raise invalid(
                ("questions", name), "must be an object with type, instructions and criteria"
            )
        if question.get("type") == "box":
            problem = "a box question needs an image, which cannot be counted"
            remedy = "ask a choice, noul or score"
            raise invalid(("questions", name, "type"), problem, remedy, reason="unsupported_input")
        refuse_markers(question, ("questions", name))
        instructions = question.get("instructions", "")
        if not isinstance(instructions, str):
            indentation += sum(depth * count for depth, count in levels(instructions))
    if indentation > MAX_INDENTATION:
        problem = f"the depths of the JSON values in instructions add up to over {MAX_INDENTATION}"
        raise invalid(("questions",), problem, "send strings")
    return ParsedRequest(
        state,
        [questions],
        _forwarded(body),
        lambda _, name: ("questions", name),
        lambda replies, *_: replies[0],
    )


def read_state(body: Json) -> object:
    """The state, once the body is known to hold nothing that would go uncounted or unread."""
    for name in UNCOUNTABLE_FIELDS:
        value = body.get(name)
        no_images = value == [] and name in IMAGE_FIELDS
        if value is not None and not no_images:
            raise invalid(
                (name,),
                "the gateway takes only text that it can count",
                "remove the field",
                reason="unsupported_input",
            )
    if body.get("orderings") not in (None, "none"):
        raise invalid(
            ("orderings",),
            "only 'none' is served",
            "ask in each order and combine the answers yourself",
        )
    state = body.get("state")
    if state is None:
        raise invalid(
            ("state",), "is missing or null", "send the record as a string, object or array"
        )
    inner = find(state, is_image)
    if inner is not None:
        raise invalid(
            ("state", *inner),
            "an image cannot be counted",
            "remove or describe it",
            reason="unsupported_input",
        )
    return state


def _forwarded(body: Json) -> Json:
    forwarded = {
        name: body[name] for name in ("effort", "attention_mode") if body.get(name) is not None
    }
    effort = forwarded.get("effort", {})
    tier = effort.get("tier") if isinstance(effort, dict) else effort
    if tier not in (None, *EFFORT_TIERS):
        raise invalid(("effort",), f"must be one of {', '.join(EFFORT_TIERS)}")
    if effort and isinstance(effort, dict):
        forwarded["effort"] = {"tier": tier}  # a later shim might read more of it, uncounted
    if not isinstance(forwarded.get("attention_mode", ""), str):
        raise invalid(("attention_mode",), "must be the name of a mode")
    return forwarded
