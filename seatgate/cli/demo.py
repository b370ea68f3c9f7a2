"""`demo`: the real gateway in front of `shim_stub`, all in this process and on loopback."""

import argparse
import json
import os
import secrets
import shlex
import tempfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from seatgate.app.gateway import Gateway
from seatgate.cli import traffic
from seatgate.cli.serve import catch_signals, supervise
from seatgate.config import ReplicaConfig, Settings, load_settings
from seatgate.web.server import listen
from shim_stub.shim import Shim
from shim_stub.vllm import Vllm

_HONOURED = (
    *("FRONT_PORT", "FRONT_TOKEN", "FRONT_TOKEN_FILE", "FRONT_KEYS", "FRONT_USAGE"),
    *("FRONT_CAP", "FRONT_MAX_CALLS"),
)
_EXAMPLE = {
    "state": "I was charged twice for my March invoice. Please refund the second payment.",
    "id": "team",
    "question": "Which team should take this ticket?",
    "options": [
        {"id": "billing", "description": "invoice, payment and refund problems"},
        {"id": "technical", "description": "bugs and outages"},
    ],
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--traffic",
        action="store_true",
        help="send waves of mixed load, to give the page some data",
    )
    parser.epilog = f"Of the settings it honours only {', '.join(_HONOURED)}."


def run(args: argparse.Namespace) -> int:
    signals = catch_signals()
    given = load_settings({name: os.environ[name] for name in _HONOURED if name in os.environ})
    token = given.default_token() or f"demo-{secrets.token_urlsafe(12)}"
    with listen("127.0.0.1", 0) as placeholder:
        relay_port = placeholder.getsockname()[1]
        vllm = Vllm(capacity=8, seconds_per_token=5e-5) if args.traffic else Vllm()
        shim = Shim(f"http://127.0.0.1:{relay_port}")
    with vllm, shim, tempfile.TemporaryDirectory(prefix="seatgate-demo-") as folder:
        settings = _with_stub_files(given, Path(folder))
        settings = replace(
            settings, token=token, replicas=(ReplicaConfig("stub", shim.url, vllm.url, relay_port),)
        )
        if args.traffic:
            settings = replace(settings, keys=Path(folder, "keys.json"), drain_seconds=5)
            tokens = traffic.add_keys(Path(folder, "keys.json"))
        gateway = Gateway(settings)
        gateway.start()
        if args.traffic:
            traffic.start(gateway.url, tokens, lambda: gateway.server.draining)
        print(_welcome(gateway.url, token, vllm.url), flush=True)
        return supervise(gateway, signals)


def _with_stub_files(settings: Settings, folder: Path) -> Settings:
    """Copied out, since inside a .pyz they have no path."""
    for name in "renderer.py", "serve_config.json":
        (folder / name).write_bytes(files("shim_stub").joinpath(name).read_bytes())
    return replace(
        settings, shim_file=folder / "renderer.py", serve_config=folder / "serve_config.json"
    )


def _welcome(url: str, token: str, vllm_url: str) -> str:
    curl = [
        "curl",
        "-s",
        f"{url}/decide",
        "-H",
        f"Authorization: Bearer {token}",
        "-d",
        json.dumps(_EXAMPLE),
    ]
    return (
        f"seatgate is serving a stub model at {url}. Its answers come from word overlap.\n\n"
        f"{shlex.join(curl)}\n\n"
        f"Page:       {url}/ui\n"
        f"Key:        {token}\n"
        f"Stub vLLM:  {vllm_url}\n"
        "Ctrl-C stops it."
    )
