"""The wire contract that judge clients rely on."""

import json
import shutil

import pytest
from rig import ASK, STUB_FILES, bodies, decision, decisions, questions, reason

from seatgate.admission.renderer import Renderer
from seatgate.app.routes import OPEN, ROUTES
from seatgate.config import Settings


def test_decide_returns_every_field_that_judges_read(rig):
    reply = rig.post("/decide", {"state": "The checkout page is down.", **decision("team")}).json()
    native = reply["native"]
    assert (reply["id"], reply["option_ids"], reply["top"]) == ("team", ["web", "billing"], "web")
    assert reply["probabilities"] == [
        native["probabilities"]["web"],
        native["probabilities"]["billing"],
    ]
    assert (reply["confidence"], reply["calibration"]) == (native["confidence"], None)
    assert reply["call"] == {"index": 0, "field": "q", "questions": 1}
    assert reply["model"] == rig.get("/health").json()["model"]
    assert reply["input_tokens"] == reply["_admission"]["shim_accounted_total"]
    assert reply["total_seconds"] > 0
    sent = {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"web": "the checkout page", "billing": "money"},
    }
    assert bodies(rig.shim, ASK) == [
        {"state": "The checkout page is down.", "questions": {"q": sent}}
    ]


def test_shared_decisions_go_in_calls_of_sixteen_and_come_back_in_order(rig):
    reply = rig.post("/decide/shared", decisions(33)).json()
    assert [result["id"] for result in reply["results"]] == [f"d{index}" for index in range(33)]
    assert [reply["results"][index]["call"] for index in (0, 31, 32)] == [
        {"index": 0, "field": "q1", "questions": 16},
        {"index": 1, "field": "q16", "questions": 16},
        {"index": 2, "field": "q", "questions": 1},
    ]
    assert (reply["timing"]["calls"], reply["timing"]["questions_per_call"]) == (3, [16, 16, 1])
    assert reply["timing"]["input_tokens"] == [
        call["shim_accounted_total"] for call in reply["_admission"]["calls"]
    ]
    alone = rig.post(
        "/decide", {"state": decisions(1)["state"], **decisions(33)["decisions"][20]}
    ).json()
    assert reply["results"][20]["probabilities"] == alone["probabilities"]


def test_a_repeated_id_with_reversed_options_gets_its_own_result(rig):
    backward = decision() | {"options": decision()["options"][::-1]}
    results = rig.post(
        "/decide/shared", {"state": "checkout", "decisions": [decision(), backward]}
    ).json()["results"]
    assert [result["option_ids"] for result in results] == [["web", "billing"], ["billing", "web"]]
    sent = bodies(rig.shim, ASK)[0]["questions"]
    assert [list(question["criteria"]) for question in sent.values()] == [
        ["web", "billing"],
        ["billing", "web"],
    ]


@pytest.mark.parametrize("path", [ASK, "/api/alpha/decisions", ASK + "?trace=1", "/" + ASK])
def test_system_one_forwards_only_what_the_shim_needs(rig, path):
    extra = {
        "effort": "balanced",
        "attention_mode": "causal",
        "model": "jev-latest",
        "user": "u",
        "images": [],
    }
    reply = rig.post(path, questions(2) | extra).json()
    assert list(reply["answers"]) == ["q0", "q1"]
    assert reply["_admission"]["shim_accounted_total"] == reply["usage"]["input_tokens"]
    assert bodies(rig.shim, ASK) == [
        questions(2) | {"effort": "balanced", "attention_mode": "causal"}
    ]


def test_health_is_open_and_names_no_address(rig):
    response = rig.get("/health", key=None)
    health = response.json()
    assert health | {"model": None, "backend": None} == {
        "status": "ok",
        "model": None,
        "cap_tokens": 32000,
        "admission": "refuse, never trim",
        "endpoints": ["/decide", "/decide/shared", "/v1/systemone"],
        "max_decisions": 64,
        "max_questions_per_call": 16,
        "orderings": ["none"],
        "counting": "seam",
        "replicas": [{"name": "r0", "healthy": True, "trouble": None}],
        "warnings": [],
        "backend": None,
    }
    assert health["backend"]["max_state_tokens"] == 32000
    assert "127.0.0.1" not in response.text


def test_models_serve_both_kinds_of_client(rig):
    listing = rig.get("/v1/models").json()
    assert listing["data"][0]["id"] == listing["models"][0]["name"] == "seatgate/stub-lightning"
    assert set(listing["models"][0]) == {"name", "description", "release_date"}


@pytest.mark.parametrize(
    "authorization", [None, "Bearer wrong", "Basic token-of-default", "Bearer", "Bearer \xe9"]
)
def test_every_route_is_closed_unless_the_table_opens_it(rig, authorization):
    assert {path for path, route in ROUTES.items() if route.scope == OPEN} == {
        *("/health", "/health/live", "/ui", "/openapi.json")
    }
    closed = [(route.method, path) for path, route in ROUTES.items() if route.scope != OPEN]
    for method, path in [*closed, ("GET", "/nowhere"), ("GET", "/health/../stats")]:
        response = rig.request(method, path, key=None, headers={"Authorization": authorization})
        assert (response.status_code, response.json()["error"]) == (401, "unauthorized")
        assert reason(response) == "authentication_error"


def test_scopes_separate_deciding_from_monitoring(rigs):
    rig = rigs(keys={"judge": {}, "scraper": {"scopes": ("monitor",)}})
    statuses = {
        key: [rig.get(path, key=key).status_code for path in ("/v1/models", "/stats", "/metrics")]
        for key in ("judge", "scraper", "default")
    }
    assert statuses == {
        "judge": [200, 403, 403],
        "scraper": [403, 200, 200],
        "default": [200, 200, 200],
    }
    assert rig.post(ASK, questions(), key="scraper").status_code == 403


@pytest.mark.parametrize(
    "body",
    [questions(3), decisions(20), {"state": "x", **decision()}],
    ids=["systemone", "shared", "decide"],
)
def test_count_gives_the_admission_without_a_model_call(rig, body):
    counted = rig.post("/v1/count", body).json()
    assert rig.asked() == []
    path = ASK if "questions" in body else "/decide/shared" if "decisions" in body else "/decide"
    assert counted == {"admitted": True} | rig.post(path, body).json()["_admission"]


def test_count_says_no_without_an_error(rigs):
    response = rigs(cap=50).post("/v1/count", questions())
    assert (response.status_code, response.json()["admitted"], response.json()["cap"]) == (
        200,
        False,
        50,
    )


def test_the_model_is_named_from_the_config_and_fingerprinted(tmp_path):
    files = {name: tmp_path / path.name for name, path in STUB_FILES.items()}
    for name, path in files.items():
        shutil.copy(STUB_FILES[name], path)

    def model(**settings):
        return Renderer(Settings(**files, **settings)).model

    first = model()
    assert (first["name"], first["source"]) == ("stub-lightning", "seatgate/stub-lightning")
    config = json.loads(files["serve_config"].read_text())
    files["serve_config"].write_bytes(
        b"\xef\xbb\xbf" + json.dumps(config, indent=1).replace("\n", "\r\n").encode()
    )
    assert model() == first
    files["serve_config"].write_text(json.dumps(config | {"noul_floor": 0.7}))
    second = model()
    files["shim_file"].write_text(files["shim_file"].read_text() + "\nCHANGED = True\n")
    assert len({first["revision"], second["revision"], model()["revision"]}) == 3
    assert model(model_source="a/b/c", model_revision="r1") == {
        "name": "c",
        "source": "a/b/c",
        "revision": "r1",
    }
