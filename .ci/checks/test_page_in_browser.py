"""The operator's page in headless Chromium. Needs `playwright`, and `chromium` on PATH."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from rig import ASK, PATIENCE, Rig, bodies, eventually, questions

KEYS = {"watcher": {"scopes": ("monitor",)}, "judge": {}, "flood": {}}
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; install it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def rig(request, tmp_path):
    built = Rig(tmp_path, **{"keys": KEYS} | getattr(request, "param", {}))
    yield built
    built.close()


@pytest.fixture
def page(browser, rig):
    """Fails a test in which the page breaks its policy, logs an error or calls another host."""
    page, problems, requested = browser.new_page(), [], []
    page.clock.install()
    page.add_init_script(
        "addEventListener('securitypolicyviolation', (event) => console.error(event.blockedURI))"
    )
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: requested.append(request.url))
    page.goto(rig.url + "/ui")
    yield page
    page.close()
    # Chromium itself logs each refusal and each failed connection.
    assert [text for text in problems if not text.startswith("Failed to load resource")] == []
    assert [
        url for url in requested if not url.startswith(rig.url + "/") or "token-of" in url
    ] == []
    assert {urlsplit(url).path for url in requested} <= {
        "/ui",
        "/health",
        "/stats",
        "/v1/count",
        ASK,
    }


def sign_in(page, name="default"):
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"token-of-{name}")
    page.keyboard.press("Enter")


def open_decide(page, name="default"):
    sign_in(page, name)
    page.get_by_role("tab", name="Try a decision").click()


def next_poll(page, path="/stats"):
    with page.expect_response(re.compile(path)) as caught:
        page.clock.fast_forward(2000)
    return caught.value


def test_a_wrong_key_is_dropped_and_a_right_one_is_kept_for_the_tab_alone(page):
    sign_in(page, "nobody")
    expect(page.locator("#key-problem")).to_contain_text("refused the key")
    assert page.evaluate("sessionStorage.length") == 0
    sign_in(page)
    expect(page.locator("#refusals tbody tr")).to_have_text(
        [re.compile("no valid key.*401 authentication_error")]
    )
    page.reload()
    expect(page.locator("#capacity .headline")).to_have_text("Idle")
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    page.get_by_role("button", name="Forget key").click()
    expect(page.locator("#figures")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize("rig", [{"max_calls": 1}], indirect=True)
def test_it_shows_who_floods_the_seat_and_where_the_time_went(page, rig):
    release = rig.hold()
    replies = [
        rig.post_later(ASK, questions(state=f"state {index}"), key="flood") for index in range(5)
    ]
    rig.wait_queued(4)
    eventually(lambda: sum(1 if each["peak_queue"] else -1 for each in rig.stats()["windows"]) > 0)
    sign_in(page, "watcher")
    expect(page.locator("#capacity")).to_contain_text(
        re.compile("Short of capacity.*1 of 1queued 4")
    )
    expect(page.locator("#busiest")).to_contain_text(re.compile("flood.*5 of the 5 held"))
    expect(page.locator("#plots")).to_contain_text("p50 –p95 –")
    release.set()
    assert [reply.result().status_code for reply in replies] == [200] * 5
    assert int(next_poll(page).url.rpartition("=")[2]) < 100
    expect(
        page.locator("#slowest").get_by_role("img", name=re.compile("count .*queue .*model "))
    ).to_have_count(5)
    drawn = re.findall(r"[ML]([\d.]+) ", page.locator("#plots .line").first.get_attribute("d"))
    assert drawn
    assert list(map(float, drawn)) == sorted(set(map(float, drawn))), (
        "overlapping polls drew a second twice"
    )


@pytest.mark.parametrize(
    "rig", [{"keys": {f"key-{index}": {} for index in range(1000)}}], indirect=True
)
def test_of_a_thousand_keys_the_busiest_are_shown_and_any_can_be_found(page, rig):
    for name in "key-500", "key-777", "key-777":
        rig.post(ASK, questions(), key=name)
    sign_in(page)
    names = page.locator("#keys td b")
    expect(names).to_have_count(12)
    assert names.all_inner_texts()[:2] == ["key-777", "key-500"]
    page.get_by_label("Find a key").fill("KEY-999")
    expect(names).to_have_text(["key-999"])


def test_warnings_and_an_outage_are_shown_and_the_page_recovers(page, rig):
    sign_in(page)
    expect(page.locator("#keys table")).to_be_visible()
    (rig.folder / "keys.json").write_text("{")
    rig.gateway.reload()
    next_poll(page)
    expect(page.locator("#notices")).to_contain_text("token file is broken")
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("Unreachable")
    expect(page.locator("#notices")).to_contain_text("The figures are from")
    expect(page.locator("#keys table")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Degraded")


def test_all_three_question_types_by_keyboard(page):
    sign_in(page)
    for key in "ArrowRight", "Tab", "Tab", "Tab":
        page.keyboard.press(key)
    expect(page.locator("#state")).to_be_focused()
    with page.expect_response(re.compile(ASK)) as caught:
        page.keyboard.press("Control+Enter")
    reply = caught.value.json()
    choice, noul, score = reply["answers"].values()
    chances = [
        *choice["probabilities"].values(),
        noul["noul"],
        1 - noul["noul"],
        *score["probabilities"].values(),
    ]
    expect(page.locator(".odds .number")).to_have_text([f"{chance:.1%}" for chance in chances])
    expect(page.locator("#result")).to_contain_text(
        f"{reply['usage']['input_tokens']} of 32,000 tokens"
    )


@pytest.mark.parametrize("rig", [{"cap": 500}], indirect=True)
def test_counting_calls_no_model_and_a_refusal_shows_its_count(page, rig):
    open_decide(page)
    page.get_by_role("button", name="Count only").click()
    expect(page.locator("#result .pill")).to_have_text("Fits")
    page.locator("#state").fill("word " * 600)
    page.get_by_role("button", name="Decide").click()
    expect(page.locator("#result")).to_contain_text(
        re.compile("refused, not trimmed.*of 500 tokensOver the cap")
    )
    assert rig.asked() == []


def test_hostile_option_names_stay_text_in_order_and_within_a_phone(page, rig):
    names = [
        "<img src=x onerror=alert(1)>",
        "</script>",
        "__proto__",
        "2",
        "1",
        '"\\',
        "\u202eevil",
        "w" * 300,
    ]
    page.set_viewport_size({"width": 360, "height": 700})
    open_decide(page)
    options = page.locator("[name=criteria]").first
    options.fill("same\nsame: again")
    page.get_by_role("button", name="Decide").click()
    expect(page.locator("#result")).to_contain_text("the same name")
    options.fill("\n\n".join(names))
    page.get_by_role("button", name="Decide").click()
    expect(page.locator("#result .card").first.locator(".odds bdi")).to_have_text(names)
    assert list(bodies(rig.shim, ASK)[0]["questions"]["q1"]["criteria"]) == names
    assert not re.search("NaN|–", page.locator("#result").inner_text())
    for tab in page.get_by_role("tab").all():
        tab.click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_key_without_the_monitor_scope_decides_and_stops_asking_for_stats(page, rig):
    sign_in(page, "judge")
    page.get_by_role("button", name="Decide").click()
    expect(page.locator(".odds").first).to_be_visible()
    next_poll(page, "/health")
    page.get_by_role("tab", name="Monitor").click()
    expect(page.get_by_text("lacks the monitor scope")).to_be_visible()
    assert rig.stats()["keys"]["judge"]["refused"] == {"permission_error": 1}


def test_a_key_without_the_decide_scope_can_be_joined_by_one_that_has_it(page):
    open_decide(page, "watcher")
    page.get_by_role("button", name="Decide").click()
    expect(page.locator("#result")).to_contain_text("lacks the decide scope")
    page.keyboard.type("token-of-judge")
    page.keyboard.press("Enter")
    expect(page.locator(".odds").first).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="light and dark").click()
    assert background() == light
