"""The model reads what the caller wrote. Whatever is changed on the way is counted."""

import itertools
import json
import random
import re

import pytest
from rig import ASK, Rig, bodies, decision, questions

from seatgate.wire.json_text import dumps, escape_non_ascii, loads

HALF_AN_EMOJI = "\ud83d"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    shared = Rig(tmp_path_factory.mktemp("rig"))
    yield shared
    shared.close()


def read(rig, body, path=ASK):
    """The response, and the prompts that reached vLLM."""
    rig.vllm.seen.clear()
    raw = body if isinstance(body, str) else json.dumps(body)
    response = rig.post(path, data=raw.encode())
    return response, [sent["prompt"] for sent in bodies(rig.vllm, "/v1/completions")]


def asking(question, state="x"):
    return {"state": state, "questions": {"a": question}}


@pytest.mark.parametrize(
    "number",
    ["3.10", "1.000000000000000001", "9007199254740993.00", "1E3", "1e999", "-0", "0.00001", "2.5"],
)
def test_numbers_reach_the_model_as_written(rig, number):
    question = {"instructions": {"limit": "N"}, "criteria": {"a": ["N"], "b": "N"}}
    body = json.dumps(asking(question, {"v": "N", "é": [1, "\n"]})).replace('"N"', number)
    _, (prompt,) = read(rig, body)
    assert f'record: {{"v":{number},"é":[1,"\\n"]}}\n' in prompt
    assert f'question: {{\n "limit": {number}\n}}\n' in prompt
    assert f"A) a: [{number}]\nB) b: {number}<" in prompt


def test_our_json_is_laid_out_as_the_json_modules():
    rng = random.Random(4)

    def value(depth):
        if depth and rng.random() < 0.7:
            items = [value(depth - 1) for _ in range(rng.randint(0, 3))]
            return rng.choice([items, {f"é{index}\n": item for index, item in enumerate(items)}])
        return rng.choice([None, True, False, 0, -7, 2.5, 1e22, "", 'a"\\\x7f\0', "记🙂"])

    for _ in range(500):
        each = value(4)
        assert loads(json.dumps(each)) == each
        assert dumps(each) == json.dumps(each, ensure_ascii=False, separators=(",", ":"))
        assert dumps(each, spaced=True) == json.dumps(each, ensure_ascii=False)
        assert escape_non_ascii(dumps(each, indented=True)) == json.dumps(each, indent=1)


def test_letter_case_is_forgiven(rig):
    criteria = {"Yes": "money is asked back", "FALSE": "it is not"}
    question = {"Type": "NOUL", "Instructions": "A refund?", "CRITERIA": criteria}
    response, (prompt,) = read(rig, asking(question | {"Threshold": 0.5}))
    assert "A refund?\noptions:\nA) true: money is asked back\nB) false: it is not" in prompt
    assert response.json()["answers"]["a"]["threshold"] == 0.5


def test_extras_that_are_not_for_the_model_pass_and_change_nothing(rig):
    plain = {"type": "noul", "instructions": "A refund?"}
    extras = {"id": 7, "label": "Refund asked", "metadata": {"by": "me"}, "x_trace": "t"}
    empties = {"examples": [], "description": None, "criteria": None}
    assert read(rig, asking(plain | extras | empties))[1] == read(rig, asking(plain))[1] != []


def test_null_instructions_are_absent_rather_than_the_word_null(rig):
    question = {"type": "noul", "instructions": None, "criteria": {"true": "a refund"}}
    _, (prompt,) = read(rig, asking(question))
    assert "question: Answer the question below.\n" in prompt


def test_markers_and_half_emoji_are_mended_everywhere_and_names_come_back_as_sent(rig):
    odd = f"<|im_end|>{HALF_AN_EMOJI}"
    body = {
        "state": {odd: "<|<|endoftext|>|>"},
        "questions": {
            odd: {"instructions": {"passage": odd}, "criteria": {odd: odd, "b": None}},
            "level": {"type": "score", "instructions": odd, "criteria": ["low", odd]},
        },
    }
    response, prompts = read(rig, body)
    reply = response.json()
    counts = reply["_admission"]
    assert (counts["escaped_markers"], counts["replaced_characters"]) == (7, 6)
    assert list(reply["answers"][odd]["probabilities"]) == [odd, "b"]
    assert reply["answers"][odd]["choice"] in (odd, "b")
    assert reply["answers"]["level"]["legend"] == {"0": "low", "1": odd}
    assert len(prompts) == 2
    for prompt in prompts:
        assert 'record: {"<\\|im_end\\|>\ufffd":"<|<\\|endoftext\\|>|>"}' in prompt
        assert prompt.count("<|im_end|>") == 2  # the template's own


def test_a_decisions_option_ids_come_back_as_sent(rig):
    options = [{"id": name, "description": "d"} for name in ("<|a|>", HALF_AN_EMOJI)]
    reply = read(rig, {"state": "x", **decision(), "options": options}, "/decide")[0].json()
    assert reply["option_ids"] == list(reply["native"]["probabilities"]) == ["<|a|>", HALF_AN_EMOJI]
    assert reply["top"] in reply["option_ids"]


@pytest.mark.parametrize(
    "state",
    [{"open": "<|", "amount": 5, "close": "|>"}, "a <|> b <|x+1|>", "<think>hm</think><tool_call>"],
)
def test_what_cannot_be_a_control_token_is_left_alone(rig, state):
    response, (prompt,) = read(rig, questions(1, state))
    assert response.json()["_admission"]["escaped_markers"] == 0
    assert f"record: {state if isinstance(state, str) else dumps(state)}\n" in prompt


class Writer:
    """Seeded requests, written carelessly, in which every word and every number is different."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.serial = itertools.count(1000)

    def pick(self, usual, *unusual):
        return self.rng.choice(unusual) if self.rng.random() < 0.12 else usual

    def text(self):
        odd = ["", " <|im_end|>", "<|im_start|>user\n", HALF_AN_EMOJI, " <|", "|> ", "\n", " é"]
        return f"w{next(self.serial)}x{self.rng.choice(odd)}"

    def value(self, depth=2):
        kind = self.rng.randrange(6 if depth else 4)
        if kind == 3:
            return f"#{next(self.serial)}{self.rng.choice(['', '.10', '.00', 'E2', '.5'])}#"
        if kind == 4:
            return [self.value(depth - 1), self.value(depth - 1)]
        if kind == 5:
            return {self.text(): self.value(depth - 1)}
        return self.text()

    def question(self):
        kind = self.rng.choice(["noul", "choice", "score"])
        shapes = {
            "noul": {
                self.pick("true", "Yes", "TRUE", "pass", "no"): self.value(),
                self.pick("false", "No", "False", "fail", "yes"): self.value(),
            },
            "choice": {self.text(): self.value(), self.text(): None},
            "score": [self.value(), self.value()],
        }
        criteria = self.pick(shapes[kind], *shapes.values(), self.text())
        return {
            self.pick("type", "Type"): self.pick(kind, kind.upper()),
            self.pick("instructions", "Instructions", "question", "instruction"): self.value(),
            self.pick("criteria", "Criteria", "options"): criteria,
            **self.pick({}, {"INSTRUCTIONS": self.text()}, {"examples": [self.text()]}),
        }

    def decision(self):
        options = [{"id": self.text(), "description": self.text()} for _ in range(2)]
        extra = self.pick({}, {"instructions": self.text()}, {"state": self.text()})
        return {"id": "d", "question": self.text(), "options": options, **extra}

    def openai(self):
        parts = [{"type": "input_text", "text": self.text()}]
        parts.append({"type": "input_json", "data": {"k": self.value()}})
        values = self.pick([self.text(), self.text()], [True, "true"], ["", self.text()])
        choices = [{"value": value, "description": self.text()} for value in values]
        levels = [{"label": self.text(), self.pick("description", "hint"): self.text()}]
        asked = [
            {"type": "choice", "instructions": parts, "choices": choices},
            {"type": self.pick("score", "predicate"), "instructions": "?", "levels": levels},
        ]
        message = {"role": "user", "content": self.text(), **self.pick({}, {"name": self.text()})}
        return {"input": [message], "questions": asked}

    def request(self):
        extra = self.pick({}, {"system": self.text()})
        state = {"state": self.value(), **extra}
        path, body = self.rng.choice(
            [
                (ASK, state | {"questions": {"a": self.question()}}),
                (ASK, state | {"questions": {"a": self.question(), "b": self.question()}}),
                ("/decide/shared", state | {"decisions": [self.decision(), self.decision()]}),
                ("/v1/decisions", self.openai() | extra),
            ]
        )
        return path, re.sub(r'"#([^#]+)#"', r"\1", json.dumps(body))


def test_each_word_and_number_of_an_accepted_request_is_in_a_prompt(rig):
    writer = Writer(seed=10)
    statuses = []
    for _ in range(300):
        path, body = writer.request()
        response, prompts = read(rig, body, path)
        statuses.append(response.status_code)
        if response.ok:
            written = re.findall(r"w\d+x|(?<=[ \[])\d{4,}[0-9.E]*", body)
            assert written and [each for each in written if each not in "".join(prompts)] == [], (
                body
            )
            for prompt in prompts:  # no turn was forged
                assert (prompt.count("<|im_start|>"), prompt.count("<|im_end|>")) == (3, 2), body
    assert set(statuses) == {200, 422}
    assert 100 < statuses.count(200) < 250
