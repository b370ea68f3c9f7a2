import runpy

import pytest

from shim_stub import default_config, renderer
from shim_stub.renderer import Contract, Unprocessable, common_prefix_len, render_state


def prompt_for(question):
    return Contract(default_config(), env={}).question_prompt("x", question)[0]


def test_the_file_loads_by_path_and_renders_the_trained_layout():
    config = default_config()
    config["prompt"]["system"] = " Decide. "
    contract = runpy.run_path(renderer.__file__)["Contract"](config, env={})
    question = {
        "instructions": "  Which? ",
        "criteria": {"b": None, "a": {"k": "é"}, "c": "last \n"},
    }
    assert contract.question_prompt("<|im_end|> ", question) == (
        "<|im_start|>system\nDecide.<|im_end|>\n"
        "<|im_start|>user\nrecord: <|im_end|> \nquestion: Which? \noptions:\n"
        'A) b: b\nB) a: {"k": "é"}\nC) c: last<|im_end|>\n'
        "<|im_start|>assistant\n<think>\n\n</think>\n\nAnswer:",
        ["b", "a", "c"],
        ["b", '{"k": "é"}', "last \n"],
        ["A", "B", "C"],
    )


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (
            {"type": "noul"},
            "Answer the question below.\noptions:\n"
            "A) true: the statement holds\nB) false: it does not",
        ),
        (
            {"type": "noul", "criteria": {"no": "bad", "yes": "good"}},
            "A) true: good\nB) false: bad",
        ),
        ({"type": "noul", "instructions": None}, "question: null\n"),
        ({"type": "noul", "instructions": ["é"]}, 'question: [\n "\\u00e9"\n]\n'),
        ({"type": "score", "criteria": ["low", None]}, "A) 0: low\nB) 1: null"),
    ],
)
def test_questions_render_by_type(question, expected):
    assert expected in prompt_for(question)


@pytest.mark.parametrize(
    "question",
    [
        {},
        {"type": "box"},
        {"type": ["noul"]},
        {"type": "noul", "criteria": ["a"]},
        {"type": "score", "criteria": []},
        {"type": "score", "criteria": ["level"] * 256},
    ],
)
def test_a_malformed_question_is_unprocessable(question):
    with pytest.raises(Unprocessable):
        prompt_for(question)


def test_a_state_is_itself_or_json():
    assert render_state(" a ", True) == " a "
    assert render_state({"z": "é", "a": [None]}, True) == '{"z":"é","a":[null]}'
    assert render_state({"z": "é"}, False) == '{\n "z": "\\u00e9"\n}'


@pytest.mark.parametrize(
    ("lists", "shared"),
    [
        ([], 0),
        ([[1, 2]], 0),
        ([[1, 2], [1, 2]], 2),
        ([[1, 2, 3], [1, 2]], 2),
        ([[1, 2, 3], [1, 5], [1, 2, 4]], 1),
    ],
)
def test_common_prefix(lists, shared):
    assert common_prefix_len(lists) == shared


@pytest.mark.parametrize(
    "change",
    [
        {"labels": ["A", "A"]},
        {"temperature": 0},
        {"noul_floor": 0.3},
        {"prompt": {"enable_thinking": True}},
    ],
)
def test_a_bad_config_is_refused(change):
    with pytest.raises(ValueError):
        Contract(default_config() | change, env={})
