"""The manual, held against the product."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import fields

import pytest
from rig import ASK, ROOT, TOKEN, front, questions

from seatgate.app.routes import ROUTES
from seatgate.config import ReplicaConfig, Settings, load_settings, setting_parsers
from seatgate.errors import REASONS

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def text(page):
    return PAGES[page].read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def rows(page, first_cell):
    lines = [line for line in text(page).splitlines() if re.match(rf"\| {first_cell}", line)]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def named(page):
    return set(re.findall(r"`([a-z_0-9]+)`", text(page)))


def test_the_settings_table_has_every_setting_with_its_default():
    defaults, parsers = vars(Settings()) | vars(ReplicaConfig()), setting_parsers()
    table = {
        name.removeprefix("FRONT_").lower(): default
        for name, default, _ in rows("settings.md", "`FRONT_")
    }
    assert {
        name: parsers[name](default) if default else None for name, default in table.items()
    } == {name: defaults[name] for name in parsers}


def test_every_variable_that_is_mentioned_exists():
    known = {
        f"FRONT_{each.name.upper()}" for each in (*fields(Settings), *fields(ReplicaConfig))
    } | {"FRONT_CONFIG"}
    assert {name for page in PAGES for name in re.findall(r"FRONT_[A-Z_]+", text(page))} <= known


def test_the_api_page_has_every_route_and_reason():
    assert [row[:2] for row in rows("api.md", "`(GET|POST) ")] == [
        [f"{route.method} {path}", route.scope] for path, route in ROUTES.items()
    ]
    assert {why: int(status) for status, why, _ in rows("api.md", r"\d{3} ")} == {
        why: status for why, (status, _) in REASONS.items()
    }


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_api_pages_examples_are_answered(rig):
    environ = {"PATH": os.environ["PATH"], "URL": rig.url, "TOKEN": TOKEN}
    shared, answers, count = (
        json.loads(subprocess.check_output(["sh", "-c", block], env=environ))
        for block in blocks("api.md", "sh")
    )
    assert (
        shared["results"][0]["top"] == "personal" and answers["answers"]["team"]["choice"] == "web"
    )
    assert {*shared["results"][0], *count} <= named("api.md")
    (shown,) = map(json.loads, blocks("api.md", "json"))
    refusal = rig.post(ASK, questions(1, " word" * 40_000)).json()
    assert shown.keys() <= refusal.keys() and re.sub(r"\d", "", shown["error"]) == re.sub(
        r"\d", "", refusal["error"]
    )


def test_the_monitoring_page_names_every_field_and_metric(rig):
    rig.post(ASK, questions())
    metrics = set(re.findall(r"# TYPE seatgate_(\w+)", rig.get("/metrics").text))
    assert {*rig.logged()[0], *rig.stats()["tokenizer"], *metrics} - {"audit"} <= named(
        "monitoring.md"
    )


def test_the_keys_pages_commands_run(tmp_path):
    for line in blocks("keys.md", "sh")[0].splitlines():
        result = front(*shlex.split(line)[1:], FRONT_KEYS=str(tmp_path / "keys.json"))
        assert result.returncode == 0, result.stderr


def test_every_command_and_flag_that_is_shown_exists():
    shown = {
        (" ".join(words.split()[: 2 if words.startswith("keys") else 1]), flag)
        for page in PAGES
        for words, rest in re.findall(
            r"(?m)(?:^|`|\$ )(?:seatgate|python3 front\.py) ([a-z][a-z ]*)([^`#\n]*)", text(page)
        )
        for flag in ["--help", *re.findall(r"--[a-z-]+", rest)]
        if not words.startswith(("is ", "reports "))
    }
    helps = {
        command: front(*command.split(), "--help") for command in {command for command, _ in shown}
    }
    assert len(shown) > 15
    assert [(command, flag) for command, flag in shown if flag not in helps[command].stdout] == []


def test_every_toml_example_loads(tmp_path):
    examples = [block for page in PAGES.keys() - {"judge.md"} for block in blocks(page, "toml")]
    assert examples
    for example in examples:
        (tmp_path / "example.toml").write_text(example)
        assert load_settings({}, tmp_path / "example.toml") != Settings()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]
