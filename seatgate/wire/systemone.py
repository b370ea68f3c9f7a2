"""/v1/systemone: a state and named questions, which is also the shim's own shape."""

from seatgate.errors import Place, invalid
from seatgate.wire.images import ImageFinder
from seatgate.wire.json_text import Json
from seatgate.wire.questions import indentation, read_question
from seatgate.wire.request import ParsedRequest, read_state

MAX_QUESTIONS = 1024
MAX_INDENTATION = 1_000_000  # spaces, over all structured instructions
EFFORT_TIERS = ("fast", "balanced", "thorough")
ATTENTION_MODES = {
    **dict.fromkeys(("causal", "one-way", "one_way", "oneway"), "causal"),
    **dict.fromkeys(("bidirectional", "two-way", "two_way", "twoway"), "bidirectional"),
}


def read_systemone(body: Json) -> ParsedRequest:
    given = body.get("questions")
    if not isinstance(given, dict) or not given:
        raise invalid(("questions",), "must be an object with at least one question")
    check_question_count(len(given))
    # What is cheap to check comes first, so that a mistake costs little to refuse.
    questions = {name: read_question(name, question) for name, question in given.items()}
    forwarded = _effort(body) | attention_mode(body)
    spaces = sum(indentation(question, ("questions", name)) for name, question in questions.items())
    if spaces > MAX_INDENTATION:
        problem = f"the depths of the JSON values in instructions add up to over {MAX_INDENTATION}"
        raise invalid(("questions",), problem, "send strings")
    images = ImageFinder(body)
    return ParsedRequest(
        read_state(body, images, "questions"), images, [questions], _place_of, _compose, forwarded
    )


def check_question_count(count: int) -> None:
    if count > MAX_QUESTIONS:
        problem = f"{count} is over the limit of {MAX_QUESTIONS}"
        raise invalid(("questions",), problem, "split the request")


def attention_mode(body: Json) -> Json:
    """The field to forward, from `attention_mode` or `kwargs.attention_mode`."""
    kwargs = body.get("kwargs")
    if kwargs is None:
        kwargs = {}
    if not isinstance(kwargs, dict) or kwargs.keys() - {"attention_mode"}:
        problem = "may hold only attention_mode, since other settings could cut the state"
        raise invalid(("kwargs",), problem, "remove the rest", reason="unsupported_input")
    forwarded: Json = {}
    for holder, place in (body, ("attention_mode",)), (kwargs, ("kwargs", "attention_mode")):
        asked = holder.get("attention_mode")
        if asked is None:
            continue
        mode = ATTENTION_MODES.get(str(asked).strip().lower())
        if mode is None:
            raise invalid(place, "must be causal (one-way) or bidirectional (two-way)")
        if forwarded.setdefault("attention_mode", mode) != mode:
            raise invalid(place, "differs from the top-level attention_mode", "keep one")
    return forwarded


def _effort(body: Json) -> Json:
    """Only the tier is forwarded, since a later shim might read more of the object, uncounted."""
    effort = body.get("effort")
    tier = effort.get("tier") if isinstance(effort, dict) else effort
    if tier is None:
        return {}
    if tier not in EFFORT_TIERS:
        raise invalid(("effort",), f"must be one of {', '.join(EFFORT_TIERS)}")
    return {"effort": tier}


def _place_of(_group: int, name: str) -> Place:
    return ("questions", name)


def _compose(replies: list[Json], _model: Json, _seconds: float) -> Json:
    return replies[0]
