"""The token relay: the model reads the very ids that it would have read."""

import gc
import random
import weakref

import awkward
import pytest
import requests
from rig import ASK, bodies, decisions, eventually, questions

from seatgate.backend import registry
from seatgate.relay import audit
from shim_stub.shim import Shim
from shim_stub.tokenizer import encode
from shim_stub.vllm import Vllm

MODEL = "seatgate/stub-lightning"


@pytest.fixture
def no_audit(monkeypatch):
    monkeypatch.setattr(audit.Audit, "offer", lambda *_: None)


def prompts(rig, path="/v1/completions"):
    return [body["prompt"] for body in bodies(rig.vllm, path)]


def to_relay(rig, path, body=None):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(
            "POST" if body else "GET", f"http://127.0.0.1:{rig.relay_ports[0]}{path}", json=body
        )


def test_vllm_gets_the_ids_of_the_text_that_it_gets_without_the_relay(rigs, no_audit):
    relayed, direct, rng = rigs(relay=True), rigs(), random.Random(4)
    for _ in range(100):
        body = awkward.request(rng)
        relayed.vllm.seen.clear(), direct.vllm.seen.clear()
        ours, theirs = relayed.post(ASK, body).json(), direct.post(ASK, body).json()
        assert (ours["answers"], ours["_admission"]) == (theirs["answers"], theirs["_admission"])
        assert sorted(prompts(relayed)) == sorted(map(encode, prompts(direct)))
        assert len(prompts(relayed, "/tokenize")) == 1


@pytest.mark.parametrize("count", [1, 64])
def test_a_long_state_is_tokenized_once_in_all(rigs, no_audit, count):
    rig, state = rigs(relay=True), "The checkout page returns an error. " * 1500
    assert rig.post("/decide/shared", decisions(count, state)).ok
    assert len(state) < sum(map(len, prompts(rig, "/tokenize"))) < 1.5 * len(state)


def test_only_the_exact_prompt_of_a_call_in_flight_is_touched(rigs, no_audit):
    rig = rigs(relay=True)
    release, body = rig.hold(), questions(2)
    future = rig.post_later(ASK, body)
    eventually(rig.asked)
    held = weakref.ref(next(iter(rig.services.sender.prompts_in_flight())))
    text = rig.services.registry.renderer.prompt(body["state"], body["questions"]["q1"])
    exact = {"model": MODEL, "prompt": text, "add_special_tokens": False}

    def reaches_vllm_unchanged(path, sent):
        rig.vllm.seen.clear()
        to_relay(rig, path, sent)
        return bodies(rig.vllm, path) == [sent]

    assert (
        to_relay(rig, "/tokenize", exact).json()
        == requests.post(rig.vllm.url + "/tokenize", json=exact).json()
    )
    for path, own in (
        ("/tokenize", {"return_token_strs": True}),
        ("/v1/completions", {"echo": True}),
    ):
        assert not reaches_vllm_unchanged(path, exact)
        for change in (
            {"prompt": text + " "},
            {"prompt": " " + text},
            {"add_special_tokens": True},
            {"model": "x"},
            own,
        ):
            assert reaches_vllm_unchanged(path, exact | change)
    release.set()
    assert future.result().ok and reaches_vllm_unchanged("/tokenize", exact)
    gc.disable()  # the ids must go when the request does, not at some later collection
    try:
        eventually(lambda: held() is None)
    finally:
        gc.enable()


def test_errors_and_other_routes_pass_unchanged(rigs):
    rig = rigs(relay=True)
    rig.vllm.script("/v1/completions", status=429, body={"error": {"message": "busy"}})
    refused = to_relay(rig, "/v1/completions", {"prompt": "x"})
    assert (refused.status_code, refused.json()) == (429, {"error": {"message": "busy"}})
    assert to_relay(rig, "/metrics").headers["Content-Type"].startswith("text/plain")
    assert to_relay(rig, "/nowhere").status_code == 404
    rig.vllm.stop()
    assert to_relay(rig, "/v1/models").status_code == 502


def test_the_relay_is_on_loopback_and_apart_from_callers_limits(rigs):
    rig = rigs(relay=True, bind="127.0.0.2")
    assert rig.gateway._relays[0].socket.getsockname()[0] == "127.0.0.1"
    rig.gateway.server._max_connections = 0
    assert to_relay(rig, "/health").ok


def test_a_shim_that_starts_cold_passes_its_check_through_the_relay_of_an_unhealthy_seat(
    rigs, monkeypatch
):
    monkeypatch.setattr(registry, "PROBE_INTERVAL_SECONDS", 0.1)
    rig = rigs(relay=True)
    rig.shim.stop(), rig.vllm.stop()
    eventually(lambda: rig.get("/health").status_code == 503)
    with (
        Shim(f"http://127.0.0.1:{rig.relay_ports[0]}", port=rig.shim.port),
        Vllm(port=rig.vllm.port),
    ):
        eventually(lambda: rig.post(ASK, questions(2)).ok)


def test_a_failed_audit_ends_reuse_and_counting_by_seam(rigs, monkeypatch):
    monkeypatch.setattr(audit, "INTERVAL_SECONDS", 0)
    rig = rigs(relay=True)
    assert rig.post(ASK, questions(2)).ok
    eventually(lambda: rig.services.audit.checked == 1)
    assert rig.services.audit.trusted
    rig.vllm.script(
        "/tokenize", edit=lambda reply: reply | {"tokens": reply["tokens"][:1] + reply["tokens"]}
    )
    assert rig.post(ASK, questions(2)).ok  # the shim's bill only echoes the wrong count
    assert rig.logged(1, "audit_failed")[0]["level"] == "error"
    health = rig.get("/health").json()
    assert health["counting"] == "whole" and "audit" in health["warnings"][0]
    assert "seatgate_audit_trusted 0" in rig.get("/metrics").text
    rig.vllm.seen.clear()
    assert rig.post("/decide/shared", decisions(2)).ok and rig.post(ASK, questions(1)).ok
    assert all(isinstance(prompt, str) for prompt in prompts(rig))
    assert not any("<|endoftext|>" in prompt for prompt in prompts(rig, "/tokenize"))
