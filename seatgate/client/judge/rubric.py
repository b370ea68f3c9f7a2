"""The rubric: the questions that every record is asked, and what their answers mean."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from seatgate.client.remote import json_bytes
from seatgate.config import read_text
from seatgate.errors import Refusal, SetupError
from seatgate.wire import json_text
from seatgate.wire.json_text import Json
from seatgate.wire.questions import read_question

Probabilities = Sequence[float]  # one for each option, in the order asked

_REQUEST_FIELDS = ("effort", "attention_mode")  # sent with every request


@dataclass(frozen=True, eq=False)
class Prompt:
    """A question as the model reads it. Its id and threshold never reach the model."""

    question: Json
    options: tuple[str, ...]
    identity: str  # equal for prompts that can share an answer

    def probabilities(self, answer: Json) -> Probabilities:
        if self.question["type"] == "noul":
            yes = float(answer["noul"])
            return yes, round(1 - yes, 15)  # without the subtraction's noise
        return [float(answer["probabilities"][option]) for option in self.options]


class Answer(NamedTuple):
    probabilities: Probabilities
    winner: int  # an index into the options
    flipped: bool  # the two orders of the options had different winners


@dataclass(frozen=True, eq=False)
class Question:
    id: str
    prompt: Prompt
    reversed_prompt: Prompt | None  # set where a choice is asked in both orders
    threshold: float | None  # set for a yes/no question

    @cached_property
    def is_score(self) -> bool:
        return bool(self.prompt.question["type"] == "score")

    def answer(self, stored: dict[str, Probabilities]) -> Answer | None:
        """From a record's probabilities by prompt identity. None if any is missing."""
        forward = stored.get(self.prompt.identity)
        if forward is None:
            return None
        if self.threshold is not None:
            return Answer(forward, 0 if forward[0] >= self.threshold else 1, False)
        if self.reversed_prompt is None:
            return Answer(forward, _likeliest(forward), False)
        backward = stored.get(self.reversed_prompt.identity)
        if backward is None:
            return None
        backward = backward[::-1]
        mean = [(first + second) / 2 for first, second in zip(forward, backward, strict=True)]
        return Answer(mean, _likeliest(mean), _likeliest(forward) != _likeliest(backward))


def _likeliest(probabilities: Probabilities) -> int:
    return probabilities.index(max(probabilities))


class Rubric:
    def __init__(self, document: Json, *, both_orders: bool) -> None:
        """`document` must have passed the gateway's check, so that its shape can be relied on."""
        self.fields = {name: document[name] for name in _REQUEST_FIELDS if name in document}
        written = document.get("questions") or _choices(document["decisions"])
        self.questions = [
            self._question(name, question, both_orders) for name, question in written.items()
        ]
        self.prompts: dict[str, Prompt] = {}  # by identity, so that twins are asked once
        for question in self.questions:
            for prompt in (question.prompt, question.reversed_prompt):
                if prompt:
                    self.prompts[prompt.identity] = prompt

    def _question(self, name: str, written: Json, both_orders: bool) -> Question:
        try:
            asked = read_question(name, written)  # only what the model reads, in one spelling
        except Refusal as refusal:
            raise SetupError(f"the rubric is refused: {refusal.cause}", refusal.remedy) from None
        if asked["type"] == "noul":
            if not str(asked.get("instructions", "")).strip() and "criteria" not in asked:
                cause = (
                    f"the question {name!r} asks nothing, since the model does not read its name"
                )
                raise SetupError(cause, "give it instructions")
            threshold = asked.pop("threshold", 0.5)
            return Question(name, self._prompt(asked, ["yes", "no"]), None, threshold)
        criteria = asked["criteria"]
        if asked["type"] == "score":
            levels = [str(level) for level in range(len(criteria))]
            return Question(name, self._prompt(asked, levels), None, None)
        reversed_prompt = None
        if both_orders:
            backward = dict(reversed(criteria.items()))
            reversed_prompt = self._prompt(asked | {"criteria": backward}, list(backward))
        return Question(name, self._prompt(asked, list(criteria)), reversed_prompt, None)

    def _prompt(self, question: Json, options: list[str]) -> Prompt:
        # Stored answers are found by this text, so its form must never change.
        identity = json_bytes(dict(sorted((question | self.fields).items())))
        return Prompt(question, tuple(options), identity.decode())


def _choices(decisions: list[Json]) -> Json:
    """Decisions as the choice questions that the gateway would make of them."""
    questions = {}
    for decision in decisions:
        if decision["id"] in questions:
            raise SetupError(
                f"two decisions in the rubric have the id {decision['id']!r}",
                "give each its own, since it names a column",
            )
        criteria = {option["id"]: option["description"] for option in decision["options"]}
        questions[decision["id"]] = {"instructions": decision["question"], "criteria": criteria}
    return questions


def read_rubric(path: Path) -> Json:
    """The file's content, with the questions themselves still unchecked."""
    text = read_text(path, "the rubric")
    is_toml = path.suffix.lower() == ".toml"
    try:
        document = tomllib.loads(text) if is_toml else json_text.loads(text)
        json_text.dumps(document)
    except (ValueError, RecursionError) as error:
        raise SetupError(
            f"the rubric {path} is not valid {'TOML' if is_toml else 'JSON'}: {error}",
            "correct it, or check that its name ends in .json or .toml as it should",
        ) from None
    except TypeError:
        raise SetupError(f"the rubric {path} holds a date or time", "put it in quotes") from None
    if not isinstance(document, dict) or ("questions" in document) == ("decisions" in document):
        raise SetupError(
            f'the rubric {path} must have either "questions" or "decisions"',
            "write it like a request without its state",
        )
    for name in document:
        if name not in ("questions", "decisions", *_REQUEST_FIELDS):
            raise SetupError(
                f"the rubric {path} has the field {name!r}, which the model would not read",
                "remove it, or move its text into the questions",
            )
    return document
