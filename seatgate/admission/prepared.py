"""A parsed request made ready for one model: only the strings and images that it will read."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from seatgate.admission.abilities import Abilities
from seatgate.admission.model import Model
from seatgate.errors import Place
from seatgate.wire.decode import MAX_TEXT_BYTES, too_much_text
from seatgate.wire.image_data import Image
from seatgate.wire.json_text import Json, dumps
from seatgate.wire.request import Compose, ParsedRequest
from seatgate.wire.wording import Wording


@dataclass
class Prepared:
    state: str
    groups: list[Json]
    images: list[Image]
    forwarded: Json
    two_way: bool
    escaped_markers: int
    replaced_characters: int
    originals: dict[tuple[int, str], dict[str, str]]  # by group and question: what to change back
    place_of: Callable[[int, str], Place]
    compose: Compose

    def text_bytes(self) -> int:
        """What the text takes in memory."""
        return sys.getsizeof(self.state) + sys.getsizeof(dumps(self.groups))


def prepare(parsed: ParsedRequest, model: Model, body_bytes: int) -> Prepared:
    abilities = Abilities(model.shim_health)
    two_way = abilities.reads_two_way(parsed.forwarded.get("attention_mode"))
    wording = Wording(parsed.images)
    groups: list[Json] = []
    originals = {}
    for index, questions in enumerate(parsed.groups):
        groups.append({})
        for name, question in questions.items():
            groups[index][name], changed = wording.question(question, parsed.place_of(index, name))
            if changed:
                originals[index, name] = changed
    images = parsed.images.finish(abilities.max_images)
    if body_bytes - parsed.images.encoded_bytes > MAX_TEXT_BYTES:
        raise too_much_text()
    state = wording.clean(model.renderer.state_text(parsed.state))
    if abilities.max_images:
        state = wording.unlike_an_image(state)
    return Prepared(
        state,
        groups,
        images,
        parsed.forwarded,
        two_way,
        wording.escaped_markers,
        wording.replaced_characters,
        originals,
        parsed.place_of,
        parsed.compose,
    )
