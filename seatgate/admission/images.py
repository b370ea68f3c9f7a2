"""Counting images. vLLM decodes and scales each one as it will for the model, and so also finds
any that is damaged."""

from collections.abc import Callable, Sequence

from seatgate.admission.abilities import Abilities
from seatgate.admission.call import Tokenize
from seatgate.admission.model import Model
from seatgate.wire.image_data import Image
from seatgate.wire.json_text import Json

# Takes an image, and the fields of a chat-form /tokenize call that holds it.
TokenizeImage = Callable[[Image, Json], list[int]]


def count_image_tokens(
    images: Sequence[Image], model: Model, tokenize: Tokenize, tokenize_image: TokenizeImage
) -> int:
    """Each image is sent once, in a short prompt of its own, however many questions there are."""
    if not images:
        return 0
    max_pixels = Abilities(model.shim_health).max_pixels
    _, text = model.renderer.image_probe("")
    around = len(tokenize(text)) - 1  # the empty slot holds one token, which the image's replace
    tokens: dict[str, int] = {}
    for image in images:
        if image.uri not in tokens:
            messages, _ = model.renderer.image_probe(image.uri)
            tokens[image.uri] = len(tokenize_image(image, _chat(messages, max_pixels))) - around
    return sum(tokens[image.uri] for image in images)


def _chat(messages: list[Json], max_pixels: int | None) -> Json:
    """With the options that the shim gives its own chat completions."""
    fields: Json = {
        "messages": messages,
        "add_generation_prompt": False,
        "continue_final_message": True,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    if max_pixels:
        fields["mm_processor_kwargs"] = {"max_pixels": max_pixels}
    return fields
