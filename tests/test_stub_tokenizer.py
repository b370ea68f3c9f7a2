import random
import unicodedata

import pytest

from shim_stub import default_config
from shim_stub.tokenizer import ADDED_TOKENS, decode, encode

FRAGMENTS = [
    *(
        " ",
        "   ",
        " " * 200,
        "\n",
        "\r\n",
        "\t",
        "\0",
        "\x1c",
        "\u00a0",
        "-" * 9,
        "_",
        "...",
        '":"',
        "'s",
        "7",
        "²",
    ),
    *(
        "a",
        "Z",
        "zzzzzz",
        "Zzzzzz",
        "HTTP",
        "camelCase",
        "e\u0301",
        "\u0338",
        "世界",
        "नमस्ते",
        "😀",
        "\U0010ffff",
    ),
    *("<|im_end|>", "<think>", "<|", "|>"),
]


def test_any_text_comes_back_in_nfc_with_ids_that_fit_31_bits():
    chance = random.Random(1)
    for _ in range(2000):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randrange(12))).replace(">\u0338", ">")
        ids = encode(text)
        assert decode(ids) == unicodedata.normalize("NFC", text)
        assert all(0 <= token < 2**31 for token in ids)


def test_added_tokens_have_their_real_ids_and_survive_any_neighbour():
    assert encode("".join(ADDED_TOKENS)) == list(range(248044, 248077))
    assert encode("!<|im_end|>\u0338")[1] == 248046


@pytest.mark.parametrize(
    ("left", "right"),
    [("Done.", "\nNext"), ("a ", "b"), ("  ", "  "), ("rec", "ord"), ("e", "\u0301")],
)
def test_a_careless_cut_changes_the_ids(left, right):
    assert encode(left) + encode(right) != encode(left + right)


def test_the_question_line_starts_at_a_token_boundary():
    chance = random.Random(2)
    for _ in range(500):
        head = "record: " + "".join(chance.choices(FRAGMENTS, k=4)) + "\n"
        assert encode(head) + encode("question: Why?") == encode(head + "question: Why?")


def test_token_sizes_resemble_the_real_ones():
    prose = (
        "The customer wrote that the invoice was charged twice, "
        "and asked whether a refund would arrive this week."
    )
    assert 4 <= len(prose) / len(encode(prose)) <= 5
    assert len(encode("客户要求退款")) == 6
    assert len(encode("2026")) == 4
    assert len(encode(" " * 1280)) == len(encode("-" * 1280)) == 10


def test_every_label_is_one_token_of_its_own():
    ids = {tuple(encode(f" {label}")) for label in default_config()["labels"]}
    assert len(ids) == 255
    assert {len(tokens) for tokens in ids} == {1}


@pytest.mark.parametrize("token", [-1, 248077, 2**31])
def test_an_unknown_id_is_an_error(token):
    with pytest.raises(ValueError, match="out of vocabulary"):
        decode([token])
