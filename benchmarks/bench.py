"""Starting what is measured, each as a process of its own on loopback, and timing calls to it."""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

from seatgate.web.client import JSON_HEADERS, Client, Response, TransportError

ROOT = Path(__file__).parent.parent
TOKEN = os.environ.get("BENCH_TOKEN", "bench-token")
SEATGATE = (str(ROOT / "front.py"),)
Name = TypeVar("Name")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def local(port: int) -> str:
    return f"http://127.0.0.1:{port}"


@dataclass
class Service:
    url: str
    process: "subprocess.Popen[bytes] | None" = None

    def __post_init__(self) -> None:
        self.client = Client(self.url)

    def call(
        self, path: str, body: bytes | None = None, token: str = TOKEN, **headers: str
    ) -> Response:
        sent = JSON_HEADERS | {"Authorization": f"Bearer {token}"} | headers
        return self.client.request("POST" if body else "GET", path, body, 600, sent)

    def timed(
        self, path: str, body: bytes | None = None, token: str = TOKEN, **headers: str
    ) -> float:
        """Milliseconds to a 200."""
        started = time.perf_counter()
        response = self.call(path, body, token, **headers)
        elapsed = time.perf_counter() - started
        if response.status != 200:
            raise SystemExit(
                f"{self.url}{path} answered {response.status}: {response.body[:300]!r}"
            )
        return elapsed * 1000

    def ready(self) -> "Service":
        for _ in range(12_000):
            with suppress(TransportError):
                if self.call("/health").status == 200:
                    return self
            if self.process and self.process.poll() is not None:
                break
            time.sleep(0.005)
        raise SystemExit(
            f"{self.process.args if self.process else self.url!r} did not become healthy"
        )

    def status(self, field: str) -> int:
        """A figure of /proc/PID/status, such as VmRSS (in KiB) or Threads."""
        assert self.process
        found = re.search(
            rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text()
        )
        assert found
        return int(found[1])

    def kill(self) -> None:
        assert self.process
        self.process.kill()
        self.process.wait()


class Bench(ExitStack):
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        super().__init__()
        self.args, self.folder = args, folder
        self.model: str = json.loads(args.serve_config.read_text())["model"]
        self.environ = {
            name: value for name, value in os.environ.items() if not name.startswith("FRONT_")
        }

    def spawn(self, port: int, words: Sequence[object], **variables: str) -> Service:
        with (self.folder / f"{port}.log").open("ab") as log:
            command = [sys.executable, *map(str, words)]
            process = subprocess.Popen(
                command, env=self.environ | variables, cwd=ROOT, stdout=log, stderr=log
            )
        service = Service(local(port), process)
        self.callback(service.kill)
        return service

    def front(self, words: Sequence[str] = SEATGATE, /, **settings: object) -> Service:
        """Not yet waited for."""
        if words[0].startswith("http"):
            return Service(words[0])
        port = free_port()
        files = {
            "shim_file": self.args.shim_file.absolute(),
            "serve_config": self.args.serve_config.absolute(),
        }
        given = {"token": TOKEN, "port": port} | files | settings
        return self.spawn(
            port, words, **{f"FRONT_{name.upper()}": str(value) for name, value in given.items()}
        )

    def other(self, **settings: object) -> dict[str, Service]:
        """The front to compare with, if one was named."""
        if not (against := self.args.against):
            return {}
        return {
            "other": self.front(
                [against if "://" in against else os.path.abspath(against)], **settings
            ).ready()
        }

    def instant(self, hold_seconds: float = 0, slots: int = 10**6) -> Service:
        port = free_port()
        return self.spawn(
            port, ["-m", "benchmarks.instant", port, self.model, hold_seconds, slots]
        ).ready()

    def shim(self, vllm: str, port: int | None = None) -> Service:
        """The shim file, or the stub's shim if the file is its renderer. Not yet waited for."""
        file, port = self.args.shim_file.absolute(), port or free_port()
        words = ["-m", "shim_stub", "shim"] if file.parent.name == "shim_stub" else [file]
        return self.spawn(
            port,
            [*words, "--config", self.args.serve_config.absolute(), "--vllm", vllm, "--port", port],
        )

    def add_key(self, name: str, *options: str) -> str:
        return self.command(
            "keys", "add", name, *options, "--scope", "decide", "--scope", "monitor"
        ).strip()

    def command(self, *words: object, **variables: str) -> str:
        environ = self.environ | {"FRONT_KEYS": str(self.folder / "keys.json")} | variables
        command = [sys.executable, *SEATGATE, *map(str, words)]
        return subprocess.run(
            command, env=environ, check=True, capture_output=True, text=True
        ).stdout


def side_by_side(rounds: int, contenders: Mapping[Name, Callable[[], float]]) -> dict[Name, float]:
    """Medians after one warm-up. The order rotates, so that drift favours no contender."""
    results: dict[Name, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            results[name].append(contenders[name]())
    return {name: median(values[1:]) for name, values in results.items()}


def ratio(top: float | None, bottom: float) -> str | None:
    return None if top is None else f"{top / bottom:.2f}x"


def show(*cells: object) -> None:
    """One row of a Markdown table."""
    texts = [
        "-" if cell is None else f"{cell:,.1f}" if isinstance(cell, float) else str(cell)
        for cell in cells
    ]
    print(f"| {' | '.join(texts)} |", flush=True)


def heading(*cells: str) -> None:
    show(*cells)
    show(*["---"] * len(cells))
