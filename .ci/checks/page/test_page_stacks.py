"""The page behind TLS, and in front of a real vLLM and shim if their addresses are given.

For the second, start a shim on its vLLM, and set SEATGATE_TEST_VLLM and SEATGATE_TEST_SHIM to their
URLs, and SEATGATE_TEST_SHIM_FILE and SEATGATE_TEST_SERVE_CONFIG to the files that the shim runs.
"""

import os
import subprocess
from pathlib import Path

import pytest
from driving import copied, decide, expect_answers_shown, hand_over, open_decide, open_tab, press
from playwright.sync_api import expect
from rig import TOKEN

from seatgate.app.gateway import Gateway
from seatgate.config import ReplicaConfig, Settings
from shim_stub.images import png


def decide_and_find(page):
    """Tries a decision, and finds it again by its copied id and in the usage."""
    response = decide(page)
    expect_answers_shown(page, response.json())
    press(page, "Copy id")
    request_id = copied(page)
    assert request_id == response.headers["x-request-id"]
    charged = f"{response.json()['_admission']['charged_tokens']:,}"
    open_tab(page, "Monitor")
    page.get_by_label("Find a request").fill(request_id)
    expect(page.locator("#requests-shown")).to_have_text("all 1")
    expect(page.locator("#requests details")).to_contain_text(f"Tokens charged{charged}")
    open_tab(page, "Usage")
    expect(page.locator("#days")).to_contain_text("Today")
    open_tab(page, "Try a decision")
    return response.json()


def test_behind_tls(rigs, visit, tmp_path):
    cert = tmp_path / "cert.pem"
    key = tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True)
    rig = rigs(tls_cert=cert, tls_key=key)
    assert rig.url.startswith("https://")
    page = visit(rig.url, ignore_https_errors=True)
    open_decide(page)
    decide_and_find(page)
    press(page, "Copy as curl")
    assert copied(page).startswith(f"curl -s '{rig.url}/v1/systemone'")


@pytest.fixture
def real_gateway():
    if "SEATGATE_TEST_SHIM" not in os.environ:
        pytest.skip("set SEATGATE_TEST_SHIM and the rest, as this file's first lines say")
    shim = os.environ["SEATGATE_TEST_SHIM"]
    settings = Settings(
        token=TOKEN,
        port=0,
        replicas=(ReplicaConfig("real", shim, os.environ["SEATGATE_TEST_VLLM"]),),
        shim_file=Path(os.environ["SEATGATE_TEST_SHIM_FILE"]),
        serve_config=Path(os.environ["SEATGATE_TEST_SERVE_CONFIG"]),
    )
    gateway = Gateway(settings)
    gateway.start()
    yield gateway
    gateway.stop()


def test_in_front_of_a_real_shim_and_vllm(real_gateway, visit):
    page = visit(real_gateway.url)
    open_decide(page)
    expect(page.locator("#health")).to_have_text("Healthy")
    page.locator("#state").fill('{"note": "客户要求退款", "amount": 3.10}')
    decide_and_find(page)
    if page.locator("#add-picture").is_visible():  # the shim's config decides
        hand_over(page, "paste", "picture.png", png(320, 200))
        expect(page.locator("#pictures img")).to_have_count(1)
        assert decide_and_find(page)["_admission"]["image_tokens"] > 0
