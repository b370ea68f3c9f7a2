"""A gateway in front of stubs, in this process and on real sockets, and small helpers that the tests share."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from seatgate.access.keyfile import Key, digest_of, editing_keys
from seatgate.app.gateway import Gateway
from seatgate.config import ReplicaConfig, Settings
from shim_stub.shim import Shim
from shim_stub.vllm import Vllm

ROOT = Path(__file__).parent.parent
STUB_FILES = {
    "shim_file": ROOT / "shim_stub/renderer.py",
    "serve_config": ROOT / "shim_stub/serve_config.json",
}
TOKEN = "token-of-default"
ASK = "/v1/systemone"
PATIENCE = 20  # seconds; only ever reached by a test that is failing


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def eventually(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def clean_environ(**variables):
    return {
        name: value for name, value in os.environ.items() if not name.startswith("FRONT_")
    } | variables


def front(*args, stdin="", **variables):
    """Run a command to its end, as a user would."""
    command = [sys.executable, ROOT / "front.py", *map(str, args)]
    return subprocess.run(
        command,
        input=stdin,
        env=clean_environ(**variables),
        capture_output=True,
        encoding="utf-8",
        timeout=60,
    )


def questions(count=1, state="The checkout page returns an error."):
    asked = {
        f"q{index}": {"type": "noul", "instructions": f"Is point {index} true?"}
        for index in range(count)
    }
    return {"state": state, "questions": asked}


def decision(name="d", question="Which team?"):
    options = [
        {"id": "web", "description": "the checkout page"},
        {"id": "billing", "description": "money"},
    ]
    return {"id": name, "question": question, "options": options}


def decisions(count, state="The checkout page returns an error."):
    return {
        "state": state,
        "decisions": [decision(f"d{index}", f"Who takes point {index}?") for index in range(count)],
    }


def reason(response):
    detail = response.json()["detail"]
    return detail[0]["type"] if isinstance(detail, list) else detail["error_type"]


def bodies(server, path):
    """What a stub was sent."""
    return [body for seen_path, body in list(server.seen) if seen_path == path]


class Rig:
    """`keys` maps a name to its limits; a key's token is `token-of-NAME`. `configs` are the shims' own."""

    def __init__(
        self, folder, *, replicas=1, relay=False, keys=None, vllm=None, configs=None, **settings
    ):
        self.folder = folder
        self.vllms = [Vllm(record=True, **(vllm or {})).start() for _ in range(replicas)]
        self.relay_ports = [free_port() if relay else None for _ in self.vllms]
        self.shims = [
            Shim(
                f"http://127.0.0.1:{port}" if port else each.url, config=config, record=True
            ).start()
            for each, port, config in zip(
                self.vllms, self.relay_ports, configs or [None] * replicas, strict=True
            )
        ]
        self.vllm, self.shim = self.vllms[0], self.shims[0]
        with editing_keys(folder / "keys.json") as stored:
            for name, limits in (keys or {}).items():
                stored[name] = Key(name, digest_of(f"token-of-{name}"), **limits)
        pairs = tuple(
            ReplicaConfig(f"r{index}", shim.url, each.url, port)
            for index, (shim, each, port) in enumerate(
                zip(self.shims, self.vllms, self.relay_ports, strict=True)
            )
        )
        defaults = {
            "token": TOKEN,
            "keys": folder / "keys.json",
            "port": 0,
            "replicas": pairs,
            "drain_seconds": 0,
        }
        self._log = (folder / "log").open("wb")
        self._holds = []
        self._threads = ThreadPoolExecutor(256)
        self.gateway = Gateway(
            Settings(**STUB_FILES | defaults | settings), log_descriptor=self._log.fileno()
        )
        self.gateway.start()
        self.services, self.url = self.gateway.services, self.gateway.url
        self.port = self.gateway.server.socket.getsockname()[1]
        for each in self.vllms:
            each.seen.clear()

    def request(self, method, path, key="default", headers=None, **options):
        headers = ({"Authorization": f"Bearer token-of-{key}"} if key else {}) | (headers or {})
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, self.url + path, headers=headers, timeout=PATIENCE, **options
            )

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, json=body, **options)

    def post_later(self, path, body, **options):
        """A future of the response."""
        return self._threads.submit(self.post, path, body, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, path, body, key="default"):
        """An open socket with a request on it, for a caller that will hang up."""
        data = json.dumps(body).encode()
        sock = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer token-of-{key}\r\nContent-Length: {len(data)}\r\n\r\n"
        sock.sendall(head.encode() + data)
        return sock

    def hold(self, server=None, path=ASK, times=None):
        """Keep a stub from answering until the returned event is set."""
        self._holds.append(event := threading.Event())
        (server or self.shim).script(path, times=times, hold=event)
        return event

    def asked(self):
        """The states that the shims were sent."""
        return [body["state"] for shim in self.shims for body in bodies(shim, ASK)]

    def stats(self):
        return self.get("/stats").json()

    def snapshot(self):
        return self.services.reports.snapshot()

    def wait_queued(self, count):
        eventually(lambda: self.snapshot()["queued"] == count)

    def wait_held(self, count):
        eventually(lambda: sum(self.snapshot()["requests_by_key"].values()) == count)

    def log_text(self):
        return (self.folder / "log").read_text()

    def logged(self, count=1, event="request"):
        """The log's lines of one event, once there are at least `count`."""

        def lines():
            found = [
                line
                for line in map(json.loads, self.log_text().split("\n")[:-1])
                if line["event"] == event
            ]
            return found if len(found) >= count else None

        return eventually(lines)

    def close(self):
        for event in self._holds:
            event.set()
        if not self.gateway.server.draining:
            self.gateway.stop()
        for server in *self.shims, *self.vllms:
            server.stop()
        self._threads.shutdown()
        self._log.close()
