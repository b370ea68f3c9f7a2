"""The page as it is served. The checks in .ci/checks/page drive it."""

import base64
import hashlib
import re
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest
from rig import ASK, ROOT, questions

from seatgate.observe import page


def test_the_page_is_open_and_holds_no_data(rig):
    before = rig.get("/ui", key=None)
    assert rig.post(ASK, questions()).status_code == 200
    assert before.status_code == 200
    assert before.content == rig.get("/ui").content == page.load()[0]
    assert before.headers["Content-Type"] == "text/html; charset=utf-8"
    assert before.headers["X-Content-Type-Options"] == "nosniff"
    assert before.headers["Cache-Control"] == "no-store"
    assert before.headers["Referrer-Policy"] == "no-referrer"


def test_the_policy_allows_the_pages_own_script_and_style_and_nothing_else(rig):
    response = rig.get("/ui", key=None)
    policy = dict(
        part.split(" ", 1) for part in response.headers["Content-Security-Policy"].split("; ")
    )
    for tag in "script", "style":
        (source,) = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", response.text, re.DOTALL)
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        assert policy[f"{tag}-src"] == f"'sha256-{digest}'"
    assert policy["connect-src"] == "'self'"
    assert {
        policy[name] for name in ("default-src", "frame-ancestors", "base-uri", "form-action")
    } == {"'none'"}


def test_every_style_and_script_is_in_the_page():
    sources = [
        each
        for each in files("seatgate.observe.ui").iterdir()
        if each.name.endswith((".css", ".js"))
    ]
    html = page.load()[0].decode()
    assert sources
    assert [each.name for each in sources if each.read_text(encoding="utf-8") not in html] == []


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_zip_gives_the_same_page_whatever_its_line_ends(tmp_path, newline):
    """Browsers turn CRLF into LF before they hash a script, so a CRLF left in would block it."""
    copy = shutil.copytree(
        ROOT / "seatgate", tmp_path / "app/seatgate", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in (copy / "observe/ui").iterdir():
        path.write_bytes(newline.join(path.read_bytes().splitlines()) + newline)
    archive = shutil.make_archive(tmp_path / "seatgate", "zip", copy.parent)
    code = (
        f"import sys; sys.path.insert(0, {archive!r}); "
        "from seatgate.observe import page; print(ascii(page.load()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-I", "-S", "-c", code], text=True, timeout=60
    )
    assert printed.strip() == ascii(page.load())
