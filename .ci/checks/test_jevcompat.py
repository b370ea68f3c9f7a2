"""The System One conformance suite."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from rig import TOKEN, Rig


def test_every_must_passes_and_every_should_but_response_extensions(tmp_path):
    with closing(Rig(tmp_path)) as rig:
        command = [
            Path(sys.executable).with_name("jevcompat"),
            "test",
            rig.url,
            "--key",
            TOKEN,
            "--json",
            "out.json",
        ]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    print(run.stdout, run.stderr)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["summary"]["verdict"] == "conformant"
    statuses = {result["id"]: result["status"] for result in report["results"]}
    assert {name: status for name, status in statuses.items() if status != "pass"} == {
        # Callers of the gateway read `_admission` and the shim's own extra fields.
        "response.extensions": "fail",
        "auth.ignored-when-off": "skip",  # auth is never off
        # The suite provokes no error but 401 and 422, which have rules of their own.
        "errors.shape": "skip",
    }
