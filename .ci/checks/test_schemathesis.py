"""/openapi.json is valid, and requests generated from it get only the replies that it describes."""

import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator
from rig import TOKEN, Rig

from seatgate.app.routes import ROUTES

# Not negative_data_rejection: the gateway takes more shapes of question than the document promises.
CHECKS = (
    "status_code_conformance,content_type_conformance,response_headers_conformance,"
    "response_schema_conformance,unsupported_method,allow_header_conformance,ignored_auth"
)


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path)) as built:
        yield built


def test_the_document_is_valid(rig):
    OpenAPIV31SpecValidator(rig.get("/openapi.json", key=None).json()).validate()


def test_generated_requests_get_only_documented_replies(rig, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{rig.url}/openapi.json",
        "--checks",
        CHECKS,
    ]
    command += [
        "--header",
        f"Authorization: Bearer {TOKEN}",
        "--phases",
        "examples,coverage,fuzzing",
    ]
    command += [
        "--seed",
        "1",
        "--max-examples",
        "30",
        "--generation-database",
        "none",
        "--no-shrink",
    ]
    command += ["--suppress-health-check", "too_slow"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    lines = rig.logged()
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    # A generated X-Request-Timeout may be a microsecond, which asks for its 504.
    assert {line["reason"] for line in lines if line["status"] >= 500} <= {"deadline_exceeded"}
    statuses = Counter((line["route"], line["status"]) for line in lines)
    for path in [path for path, route in ROUTES.items() if route.takes]:
        assert statuses[path, 200] >= 20, statuses
