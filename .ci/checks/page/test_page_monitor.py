"""The Monitor and Usage views, and the key."""

import re

import pytest
from driving import copied, open_tab, poll_now, press, sign_in
from playwright.sync_api import expect
from rig import ASK, eventually, questions

LONG_ID = "trace-" + "0123456789" * 6


def with_rig(**settings):
    return pytest.mark.parametrize("rig", [settings], indirect=True)


def wait_for_windows(rig, requests):
    """Until that many requests are in closed windows, which the verdicts are made of."""

    def in_windows():
        return sum(sum(window["outcomes"].values()) for window in rig.stats()["windows"])

    eventually(lambda: in_windows() >= requests)


def headline(page, card):
    return page.locator(f"#{card} .headline")


def test_a_wrong_key_is_dropped_and_a_right_one_is_kept_for_the_tab_alone(page):
    for wrong in "nobody", "é":
        sign_in(page, wrong)
        expect(page.locator("#key-problem")).to_contain_text("mistyped, expired or revoked")
        assert page.evaluate("sessionStorage.length") == 0
    sign_in(page)
    expect(page.locator("#requests summary")).to_have_text([re.compile("no valid key401")])
    page.reload()
    expect(headline(page, "capacity")).to_have_text("Idle")
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    press(page, "Forget key")
    expect(page.locator("#figures")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0


@with_rig(max_calls=1)
def test_a_queue_shows_who_fills_it_and_where_the_time_went(page, rig):
    release = rig.hold()
    replies = [rig.post_later(ASK, questions(1, str(index)), key="flood") for index in range(5)]
    rig.wait_queued(4)

    def is_mostly_queued():
        windows = rig.stats()["windows"]
        queued = sum(window["seconds"] for window in windows if window["peak_queue"])
        return queued > sum(window["seconds"] for window in windows) / 2

    eventually(is_mostly_queued)
    sign_in(page, "watcher")
    expect(page.locator("#capacity")).to_contain_text(re.compile("Short of capacity.*4 calls"))
    expect(page.locator("#busiest")).to_contain_text(re.compile("flood.*5 held now"))
    expect(page.locator("#plots")).to_contain_text("p50 –p95 –")
    release.set()
    assert all(reply.result().ok for reply in replies)
    wait_for_windows(rig, 5)
    poll_now(page)
    expect(page.locator("#delay")).to_contain_text(re.compile("in the queue.*of 5 admitted"))
    line = page.locator("#plots .line").first.get_attribute("d")
    drawn = [float(x) for x in re.findall(r"[ML]([\d.]+) ", line)]
    assert drawn
    assert drawn == sorted(set(drawn)), "overlapping polls drew a second twice"


def test_the_busiest_key_has_the_most_tokens_unless_another_floods_in_vain(page, rig):
    rig.post(ASK, questions(1, "word " * 5000), key="judge")
    for index in range(3):
        rig.post(ASK, questions(1, str(index)), key="flood")
    rig.hold()
    rig.post_later(ASK, questions(), key="flood")
    rig.wait_held(1)
    wait_for_windows(rig, 4)
    sign_in(page, "watcher")
    expect(headline(page, "busiest")).to_have_text("judge")
    expect(page.locator("#busiest")).to_contain_text(re.compile(r"judge 9\d% of tokens"))
    for _ in range(12):
        rig.post(ASK, {}, key="stranger")
    wait_for_windows(rig, 16)
    poll_now(page)
    expect(headline(page, "busiest")).to_have_text("no valid key")
    expect(page.locator("#busiest")).to_contain_text(re.compile("12 not answered.*75% of requests"))


def test_timeouts_decide_the_capacity_verdict_for_as_long_as_they_are_in_the_range(page, rig):
    rig.post(ASK, questions())
    rig.hold()
    for index in range(3):
        rig.post(ASK, questions(1, str(index)), headers={"X-Request-Timeout": "0.05"})
    wait_for_windows(rig, 4)
    stats = rig.stats()
    for window in stats["windows"]:
        window["end"] -= 120
    stats["windows"].append(stats["windows"][-1] | {"end": stats["time"]})
    stats["windows"][-1] |= {"outcomes": {"finished": 7}, "reasons": {}}
    page.route(re.compile(r"/stats\?"), lambda route: route.fulfill(json=stats))
    sign_in(page)
    expect(headline(page, "capacity")).to_have_text("Not keeping up")
    expect(page.locator("#capacity .legend")).to_have_text("answered 8timed out or left 3")
    page.locator("#range").select_option("60")
    expect(headline(page, "capacity")).to_have_text("Keeping up")
    expect(page.locator("#capacity .legend")).to_have_text("answered 7")


@with_rig(replicas=2)
def test_a_replica_that_is_out_is_in_the_verdict_and_lends_no_idle_time(page, rig):
    rig.shims[1].stop()
    eventually(lambda: not rig.stats()["replicas"]["r1"]["healthy"])
    rig.hold()
    rig.post_later(ASK, questions())

    def stats_of_a_busy_second():
        stats = rig.get("/stats?windows=1").json()
        is_busy = any(window["idle_seconds"] < 0.001 for window in stats["windows"])
        return is_busy and stats

    stats = eventually(stats_of_a_busy_second)
    page.route(re.compile(r"/stats\?"), lambda route: route.fulfill(json=stats))
    sign_in(page)
    expect(headline(page, "capacity")).to_have_text("1 of 2 replicas out")
    expect(page.locator("#capacity")).to_contain_text(re.compile("Busy (100|>99)%"))
    expect(page.locator("#notices")).to_contain_text("Replica r1 is out of service")


@with_rig(keys={f"key-{index}": {} for index in range(1000)})
def test_of_a_thousand_keys_the_busiest_are_shown_and_any_can_be_found(page, rig):
    for name in "key-500", "key-777", "key-777":
        rig.post(ASK, questions(), key=name)
    wait_for_windows(rig, 3)
    sign_in(page)
    names = page.locator("#keys .name")
    expect(names).to_have_count(12)
    assert names.all_inner_texts()[:2] == ["key-777", "key-500"]
    page.get_by_label("Find a key", exact=True).fill("KEY-999")
    expect(names).to_have_text(["key-999"])


def test_under_a_flood_a_request_is_found_and_its_id_copied_by_keyboard(page, rig):
    rig.post(ASK, questions(), key="judge", headers={"X-Request-Id": LONG_ID})
    for _ in range(60):
        rig.post(ASK, {}, key="flood")
    sign_in(page)
    rows = page.locator("#requests summary")
    expect(rows.last).to_contain_text(LONG_ID)
    press(page, "flood")
    expect(page.locator("#requests-shown")).to_contain_text("50 of 60")
    page.get_by_label("Find a request").fill(LONG_ID)
    expect(rows).to_have_text([re.compile(f"judge200 answered.*{LONG_ID}")])
    assert page.locator("#requests").evaluate("(list) => list.scrollWidth <= list.clientWidth")
    rows.focus()
    for key in "Enter", "Tab", "Enter":
        page.keyboard.press(key)
    assert copied(page) == LONG_ID
    page.get_by_label("Find a request").fill("no-such-id")
    expect(page.locator("#requests")).to_contain_text("No match among the 61 requests kept")


def test_a_selected_id_stays_while_requests_arrive(page, rig):
    rig.post(ASK, questions(), headers={"X-Request-Id": "first"})
    sign_in(page)
    page.locator("#requests summary").click()
    page.locator("#requests .id").click()
    rig.post(ASK, questions())
    poll_now(page)
    expect(page.locator("#totals")).to_contain_text("2 answered")
    expect(page.locator("#requests-shown")).to_contain_text("held still")
    assert page.evaluate("getSelection().toString()").strip() == "first"
    press(page, "Update")
    expect(page.locator("#requests summary")).to_have_count(2)


def test_a_phone_reaches_everything_by_touch(phone, rig):
    rig.post(ASK, questions(), headers={"X-Request-Id": LONG_ID})
    wait_for_windows(rig, 1)
    sign_in(phone)
    phone.locator("#requests summary").tap()
    expect(phone.locator("#requests details")).to_contain_text(re.compile("count .*queue .*model "))
    # As over plain HTTP from another machine.
    phone.evaluate("navigator.clipboard.writeText = undefined")
    phone.get_by_role("button", name="Copy id").tap()
    assert copied(phone) == LONG_ID

    press(phone, "Pause")
    plot = phone.locator(".plot").first
    axis = plot.locator(".x-axis").inner_text()
    plot.tap(position={"x": 5, "y": 50})
    expect(plot.locator(".cursor")).to_have_attribute("d", re.compile("V100"))
    assert plot.locator(".x-axis").inner_text() == axis
    assert axis.endswith("UTC")

    name = phone.locator("#keys .name").first
    left = name.bounding_box()["x"]
    assert phone.locator("#keys").evaluate(
        "(keys) => { keys.scrollBy(200, 0); return keys.scrollLeft }"
    )
    assert name.bounding_box()["x"] == left
    assert phone.locator("[title]").count() == 0
    for view, content in ("Monitor", "#keys table"), ("Usage", "#days table"):
        open_tab(phone, view)
        expect(phone.locator(content)).to_be_visible()
        assert phone.evaluate("document.documentElement.scrollWidth") == 360


def test_paused_and_old_figures_say_so(page, rig):
    sign_in(page)
    as_of = page.locator("#as-of")
    expect(as_of).to_have_text("Live")
    press(page, "Pause")
    rig.post(ASK, questions())
    (rig.folder / "keys.json").write_text("{")
    rig.gateway.reload()
    poll_now(page)
    expect(page.locator("#notices")).to_contain_text("key or token file")
    expect(as_of).to_have_text(re.compile(r"Paused: these figures are from [\d :-]+ UTC"))
    expect(page.locator("#totals")).to_contain_text("0 answered")
    press(page, "Pause")
    expect(page.locator("#totals")).to_contain_text("1 answered")

    page.context.set_offline(True)
    poll_now(page)
    expect(page.locator("#health")).to_have_text("Unreachable")
    expect(as_of).to_contain_text("Not current")
    expect(page.locator("#keys table")).to_be_visible()
    page.context.set_offline(False)
    poll_now(page)
    expect(page.locator("#health")).to_have_text("Degraded")
    expect(as_of).to_have_text("Live")


@with_rig(keys={"team": {"tokens_per_month": 2000}, "free": {}})
def test_usage_is_shown_by_key_and_day_against_budgets(page, rig):
    rig.post(ASK, questions(3, "word " * 900), key="team")
    rig.post(ASK, questions(), key="free")
    charged = {line["key"]: line["charged_tokens"] for line in rig.logged(2)}
    sign_in(page)
    open_tab(page, "Usage")
    team = page.locator("#budgets tbody tr").first
    expect(team).to_contain_text(re.compile(rf"team.*{charged['team']:,} of 2,000\d\d%"))
    expect(page.locator("#usage-not-stored")).to_be_hidden()
    cells = page.locator("#days tbody td")
    expect(cells).to_have_text(["Today", f"{sum(charged.values()):,}", "", "2", "4", "0"])
    team.get_by_role("button").click()
    expect(cells).to_have_text(["Today", f"{charged['team']:,}", "", "1", "3", "0"])


@with_rig(usage=None)
def test_usage_that_is_not_saved_says_so(page):
    sign_in(page)
    open_tab(page, "Usage")
    expect(page.locator("#usage-not-stored")).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="light and dark").click()
    assert background() == light
