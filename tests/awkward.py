"""Seeded requests made of text that breaks careless cuts, and the plain way to count them."""

from itertools import takewhile

PIECES = [
    *(
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        ".",
        "...",
        "?!",
        ":",
        ",",
        '"',
        "\\",
        "'s",
        "'",
        "-" * 9,
    ),
    *(
        "\u0301",
        "e\u0301",
        "\u0338",
        "\u1112\u1161",
        "\u11ab",
        "नमस्ते",
        "्",
        "مَرْحَبًا",
        "记录，",
        "。",
        "🙂",
        "\U0001d1c0",
    ),
    *(
        "question:",
        "\nquestion: ",
        "options:\nA) ",
        "record: ",
        "Answer:",
        "<think>",
        "</think>",
        "<|",
        "|",
        "{content}",
    ),
    *("word", " the", " refund asked", "Order", "12345", "a", "Ⅷ"),
]


def text(rng, most=12):
    return "".join(rng.choices(PIECES, k=rng.randint(0, most)))


def request(rng, most_words=30):
    start = text(rng)
    asked = []
    for _ in range(rng.choice([1, 2, 3, 6])):
        instructions = rng.choice([start + text(rng), start, text(rng), {"rubric": start}])
        kinds = [
            {"type": "noul"},
            {"type": "score", "criteria": [text(rng), text(rng)]},
            {"type": "choice", "criteria": {"a" + text(rng, 2): text(rng), "b": None}},
        ]
        asked.append(
            rng.choice(asked)
            if asked and rng.random() < 0.2
            else rng.choice(kinds) | {"instructions": instructions}
        )
    state = text(rng, most_words)
    return {
        "state": rng.choice([state, state, {text(rng): [state]}]),
        "questions": {f"q{index}": question for index, question in enumerate(asked)},
    }


def plain_count(id_lists):
    """(largest prompt, total) from every prompt's whole ids."""
    shared = len(
        list(takewhile(lambda column: len(set(column)) == 1, zip(*id_lists, strict=False)))
    )
    return max(map(len, id_lists)), sum(map(len, id_lists)) - shared * (len(id_lists) - 1)
