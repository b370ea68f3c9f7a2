"""`doctor`: check the settings and the whole seat, and name each remedy. The gateway may be running or not."""

import argparse
import ipaddress
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from seatgate.access.keyring import Keyring
from seatgate.admission.renderer import Renderer
from seatgate.app.gateway import load_tls
from seatgate.cli.checkup import Finding, check_replicas
from seatgate.config import Settings, load_settings
from seatgate.errors import SetupError
from seatgate.web.framing import ENCODINGS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "Exits 1 if any check fails; warnings alone exit 0."


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in _examine(args.config):
        findings.append(finding)
        if not args.json:
            remedy = f"\n{'':9}Remedy: {finding.remedy}" if finding.remedy else ""
            print(f"{finding.status:8} {finding.check}: {finding.message}{remedy}", flush=True)
    failures = sum(finding.status == "failure" for finding in findings)
    if args.json:
        print(
            json.dumps(
                {"ok": not failures, "findings": [finding._asdict() for finding in findings]},
                indent=2,
            )
        )
    else:
        print(
            f"\n{failures} of {len(findings)} checks failed."
            if failures
            else "\nThe seat is sound."
        )
    return 1 if failures else 0


def _examine(config: Path | None) -> Iterator[Finding]:
    try:
        settings = load_settings(os.environ, config)
    except SetupError as error:
        yield _failure("settings", error)
        return
    yield Finding(
        "ok",
        "settings",
        f"{len(settings.replicas)} replica(s), to be served at {settings.bind} port {settings.port}",
    )
    yield from _check_keys(settings)
    yield _check_exposure(settings)
    if "zstd" in ENCODINGS:
        yield Finding("ok", "zstd", "compressed bodies of the official SDK are accepted")
    else:
        problem = "this Python has none, and the official SDK sends it by default on Python 3.14"
        yield Finding(
            "warning",
            "zstd",
            problem,
            "run seatgate on Python 3.14, or pass compression=False to SDK clients",
        )
    try:
        renderer = Renderer(settings)
    except SetupError as error:
        yield _failure("renderer", error)
        return
    yield Finding(
        "ok", "renderer", f"{renderer.model['source']}, revision {renderer.model['revision']}"
    )
    yield from check_replicas(settings, renderer)


def _failure(check: str, error: SetupError) -> Finding:
    cause, _, remedy = str(error).rpartition("; ")
    return Finding(
        "failure",
        check,
        cause or remedy,
        remedy if cause else "correct it, as docs/settings.md describes",
    )


def _check_keys(settings: Settings) -> Iterator[Finding]:
    try:
        yield Finding("ok", "keys", f"{len(Keyring(settings).keys)} key(s)")
    except SetupError as error:
        yield _failure("keys", error)
    for check, path in ("key file", settings.keys), ("token file", settings.token_file):
        if path and os.path.exists(path):
            mode = stat.S_IMODE(path.stat().st_mode)
            if mode & (stat.S_IRWXO | stat.S_IWGRP):
                yield Finding(
                    "failure",
                    check,
                    f"{path} is open to other users (mode {mode:04o})",
                    f"chmod 600 {path}",
                )
            else:
                yield Finding("ok", check, f"{path} is closed to other users")


def _check_exposure(settings: Settings) -> Finding:
    try:
        if load_tls(settings):
            return Finding("ok", "exposure", "TLS is on")
    except SetupError as error:
        return _failure("exposure", error)
    try:
        loopback = ipaddress.ip_address(settings.bind.strip("[]")).is_loopback
    except ValueError:
        loopback = settings.bind == "localhost"
    if loopback:
        return Finding("ok", "exposure", "plain HTTP, on loopback only")
    problem = f"tokens and records cross the network in plain HTTP, since bind is {settings.bind}"
    return Finding(
        "warning",
        "exposure",
        problem,
        "set tls_cert and tls_key, or bind to 127.0.0.1 behind a TLS proxy",
    )
