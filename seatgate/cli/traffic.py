"""Load for `demo --traffic`: a steady judge, a caller over its quota, and a batch in waves."""

import json
import random
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seatgate.access.keyfile import Key, digest_of, editing_keys
from seatgate.web.client import Client, TransportError

WAVE_SECONDS, CYCLE_SECONDS = 20, 45
_WORDS = (
    *("the", "order", "invoice", "refund", "login", "error", "page", "is", "late", "and"),
    *("customer", "asked", "about", "a", "payment", "outage", "today"),
)
_OPTIONS = [
    {"id": "billing", "description": "invoice or refund"},
    {"id": "web", "description": "login or outage"},
]


@dataclass(frozen=True)
class _Persona:
    name: str
    threads: int
    words: int
    decisions: int
    pause: float
    rpm: int | None = None
    weight: float = 1.0
    in_waves: bool = False


_PERSONAS = (
    _Persona("judge", threads=2, words=200, decisions=2, pause=0.4, weight=2),
    _Persona("notebook", threads=1, words=600, decisions=1, pause=0.5, rpm=20),
    _Persona("nightly-batch", threads=40, words=2000, decisions=4, pause=0.2, in_waves=True),
)


def add_keys(path: Path) -> dict[str, str]:
    """A token for each persona."""
    tokens = {persona.name: secrets.token_urlsafe(32) for persona in _PERSONAS}
    with editing_keys(path) as keys:
        for persona in _PERSONAS:
            digest = digest_of(tokens[persona.name])
            keys[persona.name] = Key(persona.name, digest, rpm=persona.rpm, weight=persona.weight)
    return tokens


def start(url: str, tokens: dict[str, str], stopped: Callable[[], bool]) -> None:
    client, started = Client(url), time.monotonic()

    def act(persona: _Persona, rank: float) -> None:
        headers = {"Authorization": f"Bearer {tokens[persona.name]}"}
        while not stopped():
            phase = (time.monotonic() - started) % CYCLE_SECONDS / WAVE_SECONDS
            if (
                not persona.in_waves or rank / 4 < phase < 1 - rank / 4
            ):  # threads join and leave one by one
                with suppress(TransportError):
                    client.request("POST", "/decide/shared", _body(persona), 30, headers)
            time.sleep(random.uniform(0.5, 1.5) * persona.pause)

    for persona in _PERSONAS:
        for index in range(persona.threads):
            threading.Thread(
                target=act, args=(persona, index / persona.threads), daemon=True
            ).start()


def _body(persona: _Persona) -> bytes:
    words = (
        40_000 if random.random() < 0.01 else int(persona.words * random.uniform(0.3, 1.7))
    )  # a few over the cap
    decisions = [
        {"id": f"d{index}", "question": f"Which team takes point {index}?", "options": _OPTIONS}
        for index in range(persona.decisions)
    ]
    return json.dumps(
        {"state": " ".join(random.choices(_WORDS, k=words)), "decisions": decisions}
    ).encode()
