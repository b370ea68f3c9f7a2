"""Read whole or refused with the count, through the stub's shim and vLLM."""

import json

import pytest
from rig import ASK, bodies, decision, decisions, questions, reason

from shim_stub import default_config


def config_with(**prompt):
    config = default_config()
    config["prompt"] |= prompt
    return config


def test_exactly_the_cap_passes_and_one_more_token_is_refused(rigs):
    body = questions(3, " word" * 200)
    counts = rigs().post(ASK, body).json()["_admission"]
    total = counts["shim_accounted_total"]
    assert rigs(cap=total).post(ASK, body).status_code == 200
    tight = rigs(cap=total - 1)
    response = tight.post(ASK, body)
    refusal = response.json()
    assert (response.status_code, reason(response), tight.asked()) == (
        422,
        "max_tokens_exceeded",
        [],
    )
    assert refusal.items() >= (counts | {"cap": total - 1}).items()
    assert refusal["error"] == (
        f"admission: {counts['max_prompt_tokens']} max-prompt / {total} total tokens "
        f"against the {total - 1}-token seat limit; refused, not trimmed"
    )


def test_the_cap_applies_to_each_call_and_all_are_admitted_before_any_is_sent(rigs):
    rig, body = rigs(cap=1500), decisions(64, " word" * 500)
    assert sum(rig.post("/decide/shared", body).json()["timing"]["input_tokens"]) > 1500
    rig.shim.seen.clear()
    body["decisions"][63] = decision(question=" long" * 900)
    assert (rig.post("/decide/shared", body).status_code, rig.asked()) == (422, [])


def test_sixty_four_decisions_take_one_tokenize_call_with_the_state_once(rig):
    assert rig.post("/v1/count", decisions(64, "A singular record.")).json()["admitted"]
    (sent,) = bodies(rig.vllm, "/tokenize")
    assert sent["prompt"].count("A singular record.") == 1 and sent["add_special_tokens"] is False


def test_an_object_state_is_counted_and_sent_as_the_model_reads_it(rig):
    state = {"记录": "客户要求退款。" * 2000, "a": [1, None]}
    as_text = json.dumps(state, ensure_ascii=False, separators=(",", ":"))
    reply = rig.post(ASK, questions(2, state)).json()
    assert rig.asked() == [as_text]
    assert reply["_admission"] == rig.post(ASK, questions(2, as_text)).json()["_admission"]


def test_a_lower_bound_is_marked(rig):
    refusal = rig.post(ASK, questions(2, " word" * 800_000)).json()
    assert refusal["lower_bound"] is True and "at least" in refusal["error"]
    assert 32000 < refusal["max_prompt_tokens"] < 800_000


def test_a_vllm_that_limits_tokenize_causes_a_422(rigs):
    rig = rigs(vllm={"max_tokenize_tokens": 9000}, cap=4000)
    response = rig.post(ASK, questions(2, " word" * 10_000))
    assert (response.status_code, reason(response), response.json()["lower_bound"]) == (
        422,
        "max_tokens_exceeded",
        True,
    )


@pytest.mark.parametrize(
    ("options", "cap"),
    [
        ({"cap": 900}, 900),
        ({"configs": [config_with(max_state_tokens=700)]}, 700),
        ({"vllm": {"max_model_len": 5000}}, 4999),
    ],
)
def test_the_cap_in_force_is_the_lowest_limit(rigs, options, cap):
    rig = rigs(**options)
    assert rig.get("/health").json()["cap_tokens"] == cap
    room = cap - rig.post("/v1/count", questions(1, "word")).json()["max_prompt_tokens"]
    assert (
        rig.post(ASK, questions(1, "word" + " word" * room)).json()["usage"]["input_tokens"] == cap
    )
    assert rig.post(ASK, questions(1, "word" + " word" * (room + 1))).json()["cap"] == cap


def billed(change, **effort):
    def edit(reply):
        reply["usage"]["input_tokens"] += change
        reply["effort_used"] |= effort
        return reply

    return edit


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (billed(-1), "input tokens"),
        (billed(1), "input tokens"),
        (billed(-1, reread=True), "input tokens"),
        (billed(0, state_selection="bm25"), "state_selection"),
        (lambda reply: reply | {"usage": None}, "usage.input_tokens"),
        (lambda reply: reply | {"answers": {}}, "unanswered"),
        (
            lambda reply: reply | {"answers": {"q": {"probabilities": {"web": 1}}}},
            "lacks an option",
        ),
        (lambda reply: [reply], "usage.input_tokens"),
    ],
)
def test_an_answer_that_cannot_be_verified_is_withheld(rig, edit, why):
    rig.shim.script(ASK, edit=edit)
    response = rig.post("/decide", {"state": "x", **decision()})
    assert (response.status_code, reason(response)) == (502, "answer_withheld")
    assert why in response.json()["error"] and "probabilities" not in response.text


def test_a_second_read_explains_a_higher_bill(rig):
    rig.shim.script(ASK, edit=billed(50, reread=True))
    assert rig.post(ASK, questions()).status_code == 200


@pytest.mark.parametrize("relay", [False, True])
def test_a_shim_with_another_prompt_has_its_answers_withheld(rigs, relay):
    rig = rigs(configs=[config_with(system="Another system text.")], relay=relay)
    assert reason(rig.post(ASK, questions(2))) == "answer_withheld"


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 500, "body": {}},
        {"status": 200, "body": {"count": 3}},
        {"status": 401, "body": {}},
        {"drop": True},
    ],
)
def test_no_tokenizer_no_answer(rig, fault):
    rig.vllm.script("/tokenize", times=None, **fault)
    response = rig.post(ASK, questions())
    assert (response.status_code, reason(response), rig.asked()) == (502, "tokenizer_error", [])


@pytest.mark.parametrize(
    ("upstream", "ours"),
    [
        (400, 422),
        (422, 422),
        (401, 502),
        (403, 502),
        (500, 502),
        (302, 502),
        (429, 503),
        (503, 503),
    ],
)
def test_the_shims_errors_keep_their_blame_and_lose_their_addresses(rig, upstream, ours):
    rig.shim.script(ASK, status=upstream, body={"detail": "vLLM at http://127.0.0.1:9 said no"})
    response = rig.post(ASK, questions())
    assert response.status_code == ours and response.json()["error"]
    assert "127.0.0.1" not in response.text


def test_a_shim_that_drops_the_connection_causes_a_json_502(rig):
    rig.shim.script(ASK, times=None, drop=True)
    assert reason(rig.post(ASK, questions())) == "upstream_error"
