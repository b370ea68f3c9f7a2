"""What a request of any shape is parsed into, and the checks that all shapes share."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field

from seatgate.errors import Place, invalid
from seatgate.wire.image_data import DATA_URI
from seatgate.wire.images import IMAGE_FIELDS, ImageFinder
from seatgate.wire.json_text import Json

QUESTIONS_PER_CALL = 16

# Unknown fields are ignored, as the protocols ask. These are not, in any letter case, because
# whoever wrote one meant the model to read it.
_MEANT_FOR_THE_MODEL = frozenset(
    {
        *("instructions", "instruction", "system", "system_prompt", "prompt", "criteria", "rubric"),
        *("context", "examples", "hint", "definition", "text", "attachments"),
        *("state", "question", "questions", "decisions", "options", "assets", *IMAGE_FIELDS),
    }
)
_BESIDE_THE_STATE = frozenset({"state", "assets", *IMAGE_FIELDS})

# (the shim's reply for each group, the model, the seconds taken) -> our reply
Compose = Callable[[list[Json], Json, float], Json]


@dataclass(frozen=True)
class ParsedRequest:
    state: object  # with a label in place of each image
    images: ImageFinder  # has searched the state, but not yet the questions
    groups: list[Json]  # questions by id; the cap applies to each group
    place_of: Callable[[int, str], Place]  # where a group's question stands in the caller's body
    compose: Compose  # outlives the rest, so it must hold no more than the reply needs
    forwarded: Json = field(default_factory=dict)  # what else the shim is sent


def read_state(body: Json, images: ImageFinder, *question_fields: str) -> object:
    """The state, once the body is known to hold nothing that would be passed over in silence."""
    refuse_unread(body, _BESIDE_THE_STATE.union(question_fields), ())
    if body.get("_parts") is not None:
        remedy = "send images in `images` or `assets`"
        raise invalid(("_parts",), "is the shim's own field", remedy, reason="unsupported_input")
    if body.get("orderings") not in (None, "none"):
        remedy = "ask in each order and combine the answers yourself"
        raise invalid(("orderings",), "only 'none' is served", remedy)
    state = body.get("state")
    if state is None:
        remedy = "send the record as a string, object or array"
        raise invalid(("state",), "is missing or null", remedy)
    return images.lift(state, ("state",))


def refuse_unread(members: Json, read: Set[str], place: Place) -> None:
    """`read` are the fields that are read at this place."""
    for name, value in members.items():
        if name in read or value in (None, "", [], {}):
            continue
        lowered = name.lower()
        if lowered in read:
            remedy = f"write it as `{lowered}`"
        elif lowered in IMAGE_FIELDS or _holds_an_image(value):
            remedy = "put it in `images`, beside `state`"
        elif lowered in _MEANT_FOR_THE_MODEL:
            remedy = "put it in the state or the question"
        else:
            continue
        raise invalid((*place, name), "the model would not read this field", remedy)


def _holds_an_image(value: object) -> bool:
    entries = value if isinstance(value, list) else [value]
    return any(isinstance(entry, str) and DATA_URI.match(entry) for entry in entries)
