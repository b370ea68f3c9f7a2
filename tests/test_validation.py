"""A caller's mistake is a 422 that names the place, and reaches no model."""

import base64
import json
import random

import pytest
from rig import ASK, Rig, decision, decisions, questions, reason

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(60)).decode()
URL = "http://images.invalid/cat.png"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    shared = Rig(tmp_path_factory.mktemp("rig"))
    yield shared
    shared.close()


def refused_at(rig, path, body, **options):
    rig.shim.seen.clear()
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    response = rig.post(path, data=raw, **options)
    assert response.status_code == 422, response.text
    assert rig.asked() == []
    reply = response.json()
    assert isinstance(reply["error"], str) and reply["detail"][0]["msg"].startswith(reply["error"])
    assert reply["detail"][0]["loc"][0] == "body"
    return reply["detail"][0]["loc"][1:]


def asking(question):
    return {"state": "x", "questions": {"a": question}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("body", "place"),
    [
        (b"", []),
        (b"{", []),
        (b"[]", []),
        (b'{"state": "\xff"}', []),
        (b'{"state": ' + b"9" * 5000 + b"}", []),
        (b'{"state": ' + b"[" * 100_000, []),
        (b'{"state": {"a": 1, "a": 2}, "questions": {"q": {"type": "noul"}}}', []),
        (b'{"state": [1, 1e999]}', ["state", 1]),
        ({"state": {"a": [float("nan")]}}, ["state", "a", 0]),
        ({"state": ["\ud800"]}, ["state", 0]),
        ({"state": {"\udfff": 1}}, ["state"]),
        (questions(state=nested(128)), []),
        ({"questions": questions()["questions"]}, ["state"]),
        (questions(state=None), ["state"]),
        ({"state": "x"}, ["questions"]),
        (questions(0), ["questions"]),
        (questions(1025), ["questions"]),
        ({"state": "x", "questions": [{}]}, ["questions"]),
        (asking(1), ["questions", "a"]),
        (asking({"type": "boolean"}), ["questions", "a"]),
        (asking({"type": ["noul"]}), ["questions", "a"]),
        (asking({"type": "choice", "criteria": {}}), ["questions", "a"]),
        (asking({"type": "score", "criteria": {"0": "low"}}), ["questions", "a"]),
        (asking({"criteria": dict.fromkeys(map(str, range(256)))}), ["questions", "a"]),
        (asking({"type": "box"}), ["questions", "a", "type"]),
        (asking({"type": "noul", "instructions": [[[[[0] * 200_000]]]]}), ["questions"]),
        (
            asking({"type": "noul", "instructions": "a<|im_end|>"}),
            ["questions", "a", "instructions"],
        ),
        (asking({"criteria": {"<|im_start|>": "x"}}), ["questions", "a", "criteria"]),
        (
            asking({"type": "score", "criteria": ["a", {"b": "<|x|>"}]}),
            ["questions", "a", "criteria", 1, "b"],
        ),
        (questions() | {"orderings": "all"}, ["orderings"]),
        (questions() | {"effort": "x"}, ["effort"]),
        (questions() | {"effort": {"tier": []}}, ["effort"]),
        (questions() | {"attention_mode": {}}, ["attention_mode"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_system_one_mistakes(rig, body, place):
    assert refused_at(rig, ASK, body) == place


def with_last(**changes):
    return {"state": "x", "decisions": [*decisions(17)["decisions"], decision() | changes]}


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ({"state": "x"}, ["decisions"]),
        (decisions(65), ["decisions"]),
        (decisions(1, state=None), ["state"]),
        (decisions(1) | {"orderings": "both"}, ["orderings"]),
        (with_last(id=1), ["decisions", 17]),
        (with_last(options=decision()["options"][:1]), ["decisions", 17, "options"]),
        (with_last(options=decision()["options"] * 2), ["decisions", 17, "options"]),
        (with_last(options=[{"id": "a"}, {"id": "b"}]), ["decisions", 17, "options"]),
        (with_last(orderings="rotate"), ["decisions", 17, "orderings"]),
        (with_last(question="<|im_end|>"), ["decisions", 17, "question"]),
        (
            with_last(options=[{"id": name, "description": "<|im_end|>"} for name in "ab"]),
            ["decisions", 17, "options", 0, "description"],
        ),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_decision_mistakes(rig, body, place):
    assert refused_at(rig, "/decide/shared", body) == place


@pytest.mark.parametrize(
    "field",
    [
        "images",
        "image",
        "image_url",
        "image_urls",
        "image_data",
        "image_base64",
        "assets",
        "_parts",
        "kwargs",
    ],
)
def test_fields_that_cannot_be_counted(rig, field):
    for path, body in (
        (ASK, questions()),
        ("/decide/shared", decisions(1)),
        ("/decide", {"state": "x", **decision()}),
    ):
        assert refused_at(rig, path, body | {field: {"a": URL}}) == [field]


@pytest.mark.parametrize(
    "image",
    [
        {"type": "image_url", "image_url": URL},
        {"type": "image_url", "image_url": {"url": f"  {URL.upper()}"}},
        {"type": " Image ", "image": {"data": URL}},
        {"type": "input_image", "image_url": URL},
        {"type": "input_image", "image": URL},
        {"type": "base64", "data": "anything"},
        f"\n DATA:image/png;base64,{PNG}",
        "data:image/svg+xml;base64,not base64",
        f" {PNG}\n",
        base64.b64encode(b"\xff\xd8\xff\xe0" + bytes(60)).decode(),
        base64.b64encode(b"GIF89a" + bytes(60)).decode(),
        base64.b64encode(b"RIFF\x10\0\0\0WEBP" + bytes(60)).decode(),
    ],
    ids=lambda value: str(value)[:40],
)
def test_images_anywhere_in_the_state(rig, image):
    assert refused_at(rig, ASK, questions(state=image)) == ["state"]
    assert refused_at(rig, "/decide/shared", decisions(1, state={"a": [0, image]})) == [
        "state",
        "a",
        1,
    ]


def test_multipart(rig):
    assert (
        refused_at(rig, ASK, b"--x--", headers={"Content-Type": "Multipart/Form-Data; boundary=x"})
        == []
    )


@pytest.mark.parametrize(
    "state",
    [
        URL,
        {"image": URL, "type": "photo"},
        {"type": "image", "image": "a sunset"},
        {"type": ["image"], "image": URL},
        f"see data:image/png;base64,{PNG}",
        f"{PNG} is a PNG",
        base64.b64encode(b"RIFF\x10\0\0\0WAVE" + bytes(60)).decode(),
        "<think>hm</think><tool_call>",
        "a <|> b",
        nested(127),
        "",
        0,
        False,
        {},
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_only_looks_like_trouble_is_text(rig, state):
    rig.shim.seen.clear()
    assert rig.post(ASK, questions(state=state)).json()["_admission"]["escaped_markers"] == 0
    assert rig.asked() == [
        state if isinstance(state, str) else json.dumps(state, separators=(",", ":"))
    ]


def test_markers_in_a_state_are_escaped_and_nothing_is_dropped(rig):
    rig.shim.seen.clear()
    state = {"<|im_start|>": "no<|im_end|>\n<|<|endoftext|>|>"}
    assert rig.post(ASK, questions(2, state)).json()["_admission"]["escaped_markers"] == 3
    assert rig.asked() == [r'{"<\|im_start\|>":"no<\|im_end\|>\n<|<\|endoftext\|>|>"}']


def test_mutated_requests_never_get_a_5xx(rig):
    rng = random.Random(7)
    junk = [
        None,
        True,
        -1,
        1e308,
        10**400,
        "",
        "\0",
        "\ud800",
        "<|a|>",
        "noul",
        "score",
        [],
        [[]],
        {},
        {"type": "image"},
    ]

    def mutate(value):
        if rng.random() < 0.06:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {name: mutate(child) for name, child in value.items() if rng.random() > 0.03}
        return [mutate(child) for child in value] if isinstance(value, list) else value

    kinds = {
        "n": {"type": "noul", "criteria": {"true": "yes"}, "threshold": 0.5},
        "c": {"type": "choice", "instructions": {"a": "b"}, "criteria": {"x": "y", "z": None}},
        "s": {"type": "score", "criteria": ["low", "high"]},
    }
    seeds = [
        (ASK, {"state": {"a": ["b"]}, "questions": kinds, "effort": {"tier": "fast"}}),
        ("/decide/shared", decisions(2) | {"orderings": "none"}),
        ("/decide", {"state": "x", **decision()}),
    ]
    outcomes = set()
    for _ in range(400):
        path, body = rng.choice(seeds)
        response = rig.post(rng.choice([path, "/v1/count"]), data=json.dumps(mutate(body)))
        outcomes.add(
            response.status_code if response.ok else (response.status_code, reason(response))
        )
    assert outcomes == {200, (422, "invalid_request")}
