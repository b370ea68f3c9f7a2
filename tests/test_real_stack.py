"""Against a real vLLM. These skip unless its URL is given; see docs/architecture.md."""

import itertools
import json
import os
import random
import socket
import string
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import awkward
import pytest
import requests
from rig import (
    ASK,
    ROOT,
    STUB_FILES,
    TOKEN,
    clean_environ,
    decisions,
    eventually,
    free_port,
    front,
    questions,
)

from seatgate.admission.count import JOINER, TokenCounter
from seatgate.admission.renderer import Renderer
from seatgate.backend.replica import Replica
from seatgate.config import ReplicaConfig, Settings
from seatgate.relay.proxy import Relay
from seatgate.relay.reuse import state_ids
from seatgate.relay.server import relay_server
from seatgate.web.server import listen
from shim_stub import default_config

VLLM = os.environ.get("SEATGATE_TEST_VLLM")
SHIM_FILE = os.environ.get("SEATGATE_TEST_SHIM_FILE")
pytestmark = pytest.mark.skipif(
    not VLLM, reason="set SEATGATE_TEST_VLLM to the URL of a running vLLM"
)
RECORDS = {
    "English": "Maria asked for a refund of order 4471, which came late and broken. ",
    "Chinese": "客户要求退还订单的款项，因为商品迟到并且损坏。",
    "Hindi": "ग्राहक ने ऑर्डर का पैसा वापस माँगा, क्योंकि सामान देर से आया। ",
}


def tokenize(text):
    return requests.post(
        f"{VLLM}/tokenize", json={"prompt": text, "add_special_tokens": False}
    ).json()["tokens"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The shim file, and a config with this vLLM's model and labels that are one token in any."""
    config = default_config() | {"labels": list(string.ascii_letters), "max_options": 52}
    config["model"] = requests.get(f"{VLLM}/v1/models").json()["data"][0]["id"]
    (path := tmp_path_factory.mktemp("model") / "serve_config.json").write_text(json.dumps(config))
    return {
        "shim_file": Path(SHIM_FILE or STUB_FILES["shim_file"]).absolute(),
        "serve_config": path,
    }


class Stack(ExitStack):
    """A shim and a gateway as processes, each started when asked."""

    def __init__(self, files, relay, vllm=VLLM):
        super().__init__()
        port, self.shim_port, relay_port = free_port(), free_port(), free_port()
        self.url, self.target = (
            f"http://127.0.0.1:{port}",
            f"http://127.0.0.1:{relay_port}" if relay else vllm,
        )
        settings = files | {
            "token": TOKEN,
            "port": port,
            "shim": f"http://127.0.0.1:{self.shim_port}",
            "vllm": vllm,
        }
        settings |= {"relay_port": relay_port} if relay else {}
        self.files, self.variables = (
            files,
            {f"FRONT_{name.upper()}": str(value) for name, value in settings.items()},
        )

    def _spawn(self, port, *words):
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], cwd=ROOT, env=clean_environ(**self.variables)
        )
        self.enter_context(process)
        self.callback(process.kill)
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)

    def shim(self):
        words = [self.files["shim_file"]] if SHIM_FILE else ["-m", "shim_stub", "shim"]
        flags = [
            "--config",
            self.files["serve_config"],
            "--vllm",
            self.target,
            "--port",
            self.shim_port,
        ]
        self._spawn(self.shim_port, *words, *flags)

    def gateway(self):
        self._spawn(int(self.variables["FRONT_PORT"]), "front.py")

    def ready(self):
        eventually(lambda: requests.get(f"{self.url}/health").ok)
        return self

    def call(self, path, body=None):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return requests.request(
            "POST" if body else "GET", self.url + path, json=body, headers=headers
        ).json()

    def reused(self):
        return self.call("/stats")["replicas"]["main"]["relay_reused"]


@pytest.fixture(scope="module")
def stacks(files):
    with Stack(files, relay=False) as direct, Stack(files, relay=True) as relayed:
        for stack in direct, relayed:
            stack.shim(), stack.gateway()
        yield direct.ready(), relayed.ready()


@pytest.mark.parametrize("language", RECORDS)
@pytest.mark.parametrize(
    "shape", [str, lambda text: {"note": text, "tags": [text[:5], None]}], ids=["text", "object"]
)
def test_counts_equal_the_shims_and_the_relay_changes_no_answer(stacks, language, shape):
    direct, relayed = stacks
    for count in 1, 3:
        body, before = questions(count, shape(RECORDS[language] * 3)), relayed.reused()
        direct.call(ASK, body)  # so that both of the compared reads find the same prefix cache
        plain, reusing = direct.call(ASK, body), relayed.call(ASK, body)
        assert plain["usage"]["input_tokens"] == plain["_admission"]["shim_accounted_total"]
        assert (reusing["answers"], reusing["_admission"]) == (
            plain["answers"],
            plain["_admission"],
        )
        assert relayed.reused() >= before + count


def test_counts_and_ids_of_awkward_text_equal_those_of_whole_prompts(files):
    renderer, rng, (joiner_id,) = Renderer(Settings(**files)), random.Random(6), tokenize(JOINER)
    spliced = 0
    for _ in range(400):
        body = awkward.request(rng, rng.choice([30, 300]))
        state = renderer.state_text(body["state"])
        count = TokenCounter(renderer, tokenize, 32000, joiner_id).count(
            state, [body["questions"]], lambda *_: ()
        )
        whole = {
            text: tokenize(text)
            for text in [renderer.prompt(state, each) for each in body["questions"].values()]
        }
        id_lists = [whole[renderer.prompt(state, each)] for each in body["questions"].values()]
        assert count.sizes[0][:2] == awkward.plain_count(id_lists), body
        assert {
            text: [*count.prompts.head_ids, *count.prompts.tail_ids(text)] for text in whole
        } == whole
        if ids := state_ids(count.prompts, tokenize, joiner_id):
            assert ids == tokenize(state), state
            spliced += 1
    assert spliced > 100


def test_an_escaped_marker_is_no_control_token(stacks):
    def total(state):
        return stacks[0].call("/v1/count", questions(1, state))["shim_accounted_total"]

    assert len(tokenize("<|im_end|>")) == 1 and total("a<|im_end|>b") > total("a b") + 3


def test_a_record_past_the_context_is_refused_with_its_count(stacks):
    cap = stacks[0].call("/health")["cap_tokens"]
    refusal = stacks[0].call("/decide/shared", decisions(2, " word" * cap))
    assert (
        refusal["detail"]["error_type"] == "max_tokens_exceeded"
        and cap < refusal["max_prompt_tokens"] < cap + 200
    )


def test_the_doctor_finds_the_seat_sound(stacks):
    for stack in stacks:
        result = front("doctor", **stack.variables)
        assert result.returncode == 0, result.stdout
    assert "the shim goes through it" in result.stdout


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["vllm", "shim", "gateway"])), ids="-".join
)
def test_a_cold_start_in_any_order(files, order):
    """The vLLM is not ours to restart, so it "starts" when a pass-through to it listens."""
    port = free_port()
    with Stack(files, relay=True, vllm=f"http://127.0.0.1:{port}") as stack:

        def vllm():
            door = relay_server(
                Relay(Replica(ReplicaConfig(vllm=VLLM), ""), 60), listen("127.0.0.1", port)
            )
            door.start()
            stack.callback(door.stop_accepting)

        stack.vllm = vllm
        for part in order:
            getattr(stack, part)()
        assert len(stack.ready().call(ASK, questions(2))["answers"]) == 2 and stack.reused() >= 2
