"""`doctor`: check the settings and every replica, and name a remedy for each problem.

The gateway may be running or not. Each file in this folder checks one part.
"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from seatgate.admission.renderer import Renderer
from seatgate.cli.doctor.finding import Finding, ok, setup_failure
from seatgate.cli.doctor.replicas import check_replicas
from seatgate.cli.doctor.settings import check_settings
from seatgate.config import load_settings
from seatgate.errors import SetupError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "Exits 1 if any check fails; warnings alone exit 0."


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in _examine(args.config):
        findings.append(finding)
        if not args.json:
            print(finding, flush=True)  # at once, since the next check may be slow
    failures = [finding for finding in findings if finding.status == "failure"]
    if args.json:
        report = {"ok": not failures, "findings": [asdict(finding) for finding in findings]}
        print(json.dumps(report, indent=2))
    elif failures:
        print(f"\n{len(failures)} of {len(findings)} checks failed.")
    else:
        print("\nNo check failed.")
    return 1 if failures else 0


def _examine(config: Path | None) -> Iterator[Finding]:
    try:
        settings = load_settings(os.environ, config)
    except SetupError as error:
        yield setup_failure("settings", error)
        return
    yield from check_settings(settings)
    try:
        renderer = Renderer(settings)
    except SetupError as error:
        yield setup_failure("renderer", error)
        return
    yield ok("renderer", f"{renderer.model['source']}, revision {renderer.model['revision']}")
    yield from check_replicas(settings, renderer)
