"""The official SDK, given only a base URL and a key. On Python 3.14 it sends zstd."""

import asyncio
import base64
import re
import subprocess
import sys
from contextlib import closing

import pytest
import typesafe_sdk as sdk
from rig import ROOT, TOKEN, Rig, bodies, clean_environ

from seatgate.web import framing
from shim_stub.images import png

STATE = {"ticket": "I was charged twice for my März invoice. Please refund the payment."}
LARGE_STATE = "The invoice was charged twice. " * 200  # the SDK compresses from 1 KiB
QUESTIONS = {
    "team": sdk.Choice(
        instructions="Which team?", criteria={"billing": "invoice, refund, payment", "web": None}
    ),
    "urgent": sdk.Noul(instructions="Is it urgent?"),
    "anger": sdk.Score(instructions="How angry?", criteria=["calm", "annoyed", "furious"]),
}
where_the_sdk_sends_zstd = pytest.mark.skipif(
    sys.version_info < (3, 14), reason="belongs to the run on Python 3.14"
)


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path, cap=4000, keys={"once": {"rpm": 1}, "paced": {"rpm": 20}})) as built:
        yield built


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Runs `use(client)` with either kind of client."""

    def call_sync(url, use, key=TOKEN):
        with sdk.TypeSafeClient(base_url=url, api_key=key) as client:
            return use(client)

    async def call_async(url, use, key=TOKEN):
        async with sdk.AsyncTypeSafeClient(base_url=url, api_key=key) as client:
            return await use(client)

    return call_sync if request.param == "sync" else lambda *args: asyncio.run(call_async(*args))


def ask(state=STATE):
    return lambda client: client.system_one(state=state, questions=QUESTIONS)


def test_all_three_question_types_are_answered_under_the_logged_id(rig, call):
    response = call(rig.url, ask())
    assert response.choices["team"].choice == "billing"
    assert 0 < response.nouls["urgent"].noul < 1
    assert 0 < response.scores["anger"].score < 2
    [line] = rig.logged()
    assert (response.request_id, response.usage.input_tokens) == (line["id"], line["total_tokens"])


def test_an_image_in_the_state_is_counted_and_read(rig, call):
    image = sdk.Image(base64.b64decode(png(640, 480).partition(",")[2]))
    assert call(rig.url, ask({"receipt": image})).answers.keys() == QUESTIONS.keys()
    (sent,) = bodies(rig.shim, "/v1/systemone")
    assert (sent["state"], sent["images"]) == ('{"receipt":"[image 1]"}', [png(640, 480)])


def test_a_wrong_base_url_is_told_the_route(rig, call):
    with pytest.raises(sdk.TypeSafeNotFoundError, match="the route is /v1/systemone"):
        call(rig.url + "/v1", ask())


def test_the_model_is_listed(rig, call):
    listing = call(rig.url, lambda client: client.models.list())
    assert [model.name for model in listing.models] == [rig.shim.contract.model]


def test_a_bad_key_is_readable(rig, call):
    with pytest.raises(sdk.TypeSafeAuthenticationError, match="401 unauthorized") as raised:
        call(rig.url, ask(), "not-a-key")
    assert raised.value.request_id == rig.logged()[0]["id"]


def test_input_over_the_cap_is_readable_and_not_retried(rig, call):
    with pytest.raises(
        sdk.TypeSafeUnprocessableEntityError,
        match=r"4000-token seat .* \d+ over: max_tokens_exceeded",
    ):
        call(rig.url, ask(LARGE_STATE * 10))
    assert len(rig.logged()) == 1
    assert not rig.asked()


def test_a_spent_quota_is_readable(rig, call):
    call(rig.url, ask(), "token-of-once")
    with pytest.raises(
        sdk.TypeSafeRateLimitError, match="key once is over its quota of 1 requests a minute"
    ) as raised:
        call(rig.url, ask(), "token-of-once")
    assert (
        30_000 < raised.value.retry_after_ms <= 60_000
    )  # past the SDK's budget for retries, so it gave up at once


def test_one_retry_after_the_stated_wait_succeeds(rig, call):
    """The quota frees a request in 3 s. The SDK's own backoff spends both retries in 1.5 s."""
    for _ in range(20):
        rig.services.quotas.take_request(rig.services.keyring.keys["paced"])
    call(rig.url, ask(), "token-of-paced")
    assert [line["status"] for line in rig.logged(2)] == [429, 200]


def test_a_large_body_is_answered_and_goes_as_zstd_from_python_3_14(rig, call, monkeypatch):
    encodings, decompress = [], framing.decompress
    monkeypatch.setattr(
        framing, "decompress", lambda *args: encodings.append(args[1]) or decompress(*args)
    )
    assert call(rig.url, ask(LARGE_STATE)).answers.keys() == QUESTIONS.keys()
    assert rig.asked() == [LARGE_STATE]
    assert encodings == (["zstd"] if sys.version_info >= (3, 14) else [])


@where_the_sdk_sends_zstd
def test_a_gateway_on_python_3_11_refuses_zstd_with_both_remedies():
    command, environ = (
        ["python3.11", ROOT / "front.py", "demo"],
        clean_environ(FRONT_PORT="0", FRONT_TOKEN=TOKEN),
    )
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(
                found[0]
                for line in demo.stdout
                if (found := re.search(r"http://127\.0\.0\.1:\d+", line))
            )
            with (
                sdk.TypeSafeClient(base_url=url, api_key=TOKEN) as client,
                pytest.raises(sdk.TypeSafeAPIError, match=r"415 .*compression=False.*Python 3\.14"),
            ):
                ask(LARGE_STATE)(client)
            with sdk.TypeSafeClient(base_url=url, api_key=TOKEN, compression=False) as client:
                assert ask(LARGE_STATE)(client).answers.keys() == QUESTIONS.keys()
        finally:
            demo.kill()
