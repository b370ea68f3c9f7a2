"""From the body of a request to vLLM to token ids, with vLLM's checks and its errors."""

from typing import Any, NamedTuple

from shim_stub import images, tokenizer
from shim_stub.renderer import VISION_SLOT, render_turns
from shim_stub.replies import Json
from shim_stub.server import Reply

MAX_IMAGES = 4

(_IMAGE_PAD,) = tokenizer.encode("<|image_pad|>")


class Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, kind: str = "BadRequestError", code: int = 400
    ) -> None:
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.reply = Reply(code, {"error": error})


class Context(NamedTuple):
    """How many tokens fit (None: any number), and how many of them the reply needs."""

    length: int | None
    new_tokens: int = 0

    def check_text(self, text: str) -> None:
        """Refuses a text that no tokenizer could fit, without the work of tokenizing it."""
        if self.length and len(text) > (self.length - self.new_tokens) * tokenizer.LONGEST_TOKEN:
            raise self._refusal(f"{len(text)} characters", "input_text", len(text))

    def check_ids(self, ids: list[int]) -> None:
        if self.length and len(ids) + self.new_tokens > self.length:
            # vLLM stops counting at the first token too many.
            counted = self.length - self.new_tokens + 1
            raise self._refusal(f"at least {counted} input tokens", "input_tokens", counted)

    def _refusal(self, size: str, param: str, value: int) -> Refusal:
        # Clients know this error by its wording alone.
        return Refusal(
            f"This model's maximum context length is {self.length} tokens. However, you requested "
            f"{self.new_tokens} output tokens and your prompt contains {size}. "
            f"(parameter={param}, value={value})",
            param,
        )


class Encoded(NamedTuple):
    ids: list[int]
    tokenized: int  # how many of the ids the tokenizer had to produce
    image_urls: tuple[str, ...] = ()


def encode_text(text: Any, context: Context) -> Encoded:
    if not isinstance(text, str):
        raise invalid("body.prompt", "a string")
    text.encode()  # the real tokenizer cannot take a lone surrogate either
    context.check_text(text)
    ids = tokenizer.encode(text)
    context.check_ids(ids)
    return Encoded(ids, tokenized=len(ids))


def encode_completion(prompt: Any, context: Context) -> list[Encoded]:
    """A completion's `prompt` is a text, a list of ids, or a list of several of either."""
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    encoded = []
    for each in prompt if several else [prompt]:
        if each in ("", []):
            raise Refusal("The prompt cannot be empty.")
        if isinstance(each, list):
            context.check_ids(token_ids(each, "prompt"))
            encoded.append(Encoded(each, tokenized=0))
        else:
            encoded.append(encode_text(each, context))
    return encoded


def encode_chat(body: Json, context: Context) -> Encoded:
    messages = body.get("messages")
    if not messages or not isinstance(messages, list):
        raise invalid("body.messages", "a non-empty list")
    image_urls: list[str] = []
    turns = [_turn(message, image_urls) for message in messages]
    if len(image_urls) > MAX_IMAGES:
        raise Refusal(f"At most {MAX_IMAGES} image(s) may be provided in one prompt.", "image")
    if body.get("continue_final_message"):
        text = render_turns(turns[:-1]) + turns[-1][1]
    else:
        text = render_turns(turns)
    ids = encode_text(text, context).ids
    if not image_urls:
        return Encoded(ids, tokenized=len(ids))

    max_pixels = positive(options(body, "mm_processor_kwargs"), "max_pixels", images.MAX_PIXELS)
    image_tokens = [images.count_tokens(url, max_pixels) for url in image_urls]
    expanded = []
    for token in ids:
        if token == _IMAGE_PAD and image_tokens:
            expanded += [token] * image_tokens.pop(0)
        else:
            expanded.append(token)
    context.check_ids(expanded)
    return Encoded(expanded, len(ids), tuple(image_urls))


def _turn(message: Any, image_urls: list[str]) -> tuple[str, str]:
    """A message's role and text. Its images are added to `image_urls`."""
    match message:
        case {"role": str(role), "content": str(text)}:
            return role, text
        case {"role": str(role), "content": list(parts)}:
            return role, "".join(_part_text(part, image_urls) for part in parts)
    raise invalid("body.messages", "a list of objects with a role and a content")


def _part_text(part: Any, image_urls: list[str]) -> str:
    match part:
        case {"image_url": {"url": str(url)}}:
            image_urls.append(url)
            return VISION_SLOT
        case {"text": str(text)}:
            return text
    raise invalid("body.messages", "made of text and image_url parts")


def token_ids(ids: Any, field: str) -> list[int]:
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise invalid(f"body.{field}", "a list of integers")
    return ids


def positive(body: Json, field: str, default: int) -> int:
    value = body.get(field)
    if value is None:
        return default
    if type(value) is not int or value < 1:
        raise invalid(f"body.{field}", "a positive integer")
    return value


def options(body: Json, field: str) -> Json:
    value = body.get(field) or {}
    if not isinstance(value, dict):
        raise invalid(f"body.{field}", "an object")
    return value


def invalid(place: str, expected: str) -> Refusal:
    return Refusal(f"1 validation error: {place} should be {expected}", place, "Bad Request")
