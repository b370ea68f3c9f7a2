"""Every route and command on small, usual and ten-times input, to find what grows badly."""

import gzip
import random
import ssl
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from statistics import median

from benchmarks.bench import TOKEN, Bench, Service, heading, show
from benchmarks.load import answers_per_second, raw_request
from benchmarks.workload import encode, prose, questions_body, shared_body
from seatgate.access.keyfile import Key, digest_of, editing_keys
from seatgate.web.client import Client

ASK = "/v1/systemone"


def _chinese(characters: int) -> str:
    return "".join(
        chr(random.randrange(0x4E00, 0x9FA5)) if index % 9 else "，" for index in range(characters)
    )


def _rows(count: int, depth: int = 0) -> object:
    state: object = [
        {"id": index, "score": random.random(), "tags": [prose(2), None]} for index in range(count)
    ]
    for _ in range(depth):
        state = {"inner": state}
    return state


def _single_decision(words: int) -> object:
    return {"state": prose(words), **shared_body(1, "")["decisions"][0]}


def _about(state: object) -> object:
    return questions_body(4, state)


WORDS = 50, 20_000, 200_000
# What varies, its three sizes, the route, and the body for a size.
REQUESTS: list[tuple[str, Sequence[int], str, Callable[[int], object]]] = [
    ("prose, words", WORDS, ASK, lambda size: _about(prose(size))),
    ("the same to /v1/count", WORDS, "/v1/count", lambda size: _about(prose(size))),
    ("the same to /decide", WORDS, "/decide", _single_decision),
    ("Chinese, characters", (50, 30_000, 300_000), ASK, lambda size: _about(_chinese(size))),
    ("object state, rows", (2, 1000, 10_000), ASK, lambda size: _about(_rows(size))),
    ("1,000 rows, depth", (1, 12, 120), ASK, lambda size: _about(_rows(1000, size))),
    ("markers in a state", (1, 2000, 20_000), ASK, lambda size: _about("a <|im_end|> " * size)),
    ("options", (2, 25, 255), ASK, lambda size: questions_body(4, prose(2000), size)),
    ("questions", (1, 102, 1024), ASK, lambda size: questions_body(size, prose(2000))),
    ("decisions", (1, 64, 640), "/decide/shared", lambda size: shared_body(size, prose(2000))),
]


def run(bench: Bench) -> None:
    url = bench.instant().url
    settings = {
        "shim": url,
        "vllm": url,
        "cap": 10**6,
        "max_decisions": 640,
        "keys": bench.folder / "keys.json",
    }
    front = bench.front(**settings).ready()
    tls_front = _tls_front(bench, settings)
    rounds = bench.args.rounds

    def post(path: str, body: Callable[[int], object], size: int) -> float:
        return front.timed(path, encode(body(size)))

    def over_tls(words: int) -> float:
        return tls_front.timed(ASK, encode(_about(prose(words))))

    def gzipped(words: int) -> float:
        body = gzip.compress(encode(_about(prose(words))))
        return front.timed(ASK, body, **{"Content-Encoding": "gzip"})

    heading("what", "sizes", "small, ms", "usual, ms", "ten times, ms")
    for what, sizes, path, body in REQUESTS:
        _row(what, sizes, partial(post, path, body), rounds)
    _row("prose over TLS", WORDS, over_tls, rounds)
    _row("prose as gzip", WORDS, gzipped, rounds)
    for path in "/health", "/v1/models", "/ui", "/openapi.json":
        show(path, None, median(front.timed(path) for _ in range(rounds)), None, None)
    _with_keys(bench, front)
    _row("`ask --batch`, lines", (1, 2000, 20_000), partial(_batch, bench, front), rounds=1)


def _row(what: str, sizes: Sequence[int], timer: Callable[[int], float], rounds: int) -> None:
    times = [median(timer(size) for _ in range(rounds)) for size in sizes]
    show(what, " / ".join(f"{size:,}" for size in sizes), *times)


def _remote(front: Service) -> dict[str, str]:
    """The variables with which a command finds this gateway."""
    return {"FRONT_TOKEN": TOKEN, "FRONT_PORT": front.url.rpartition(":")[2]}


def _batch(bench: Bench, front: Service, lines: int) -> float:
    path = bench.folder / f"{lines}.jsonl"
    path.write_bytes(b"".join(encode(questions_body(1, prose(45))) + b"\n" for _ in range(lines)))
    words = "ask", "--batch", path, "--output", f"{path}.out"
    return _ms(partial(bench.command, *words, **_remote(front)))


def _with_keys(bench: Bench, front: Service) -> None:
    """Each key has had traffic, and 4 connections keep the gateway busy meanwhile."""
    timers: dict[str, Callable[[], float]] = {
        "a request under load": lambda: front.timed(ASK, encode(questions_body(4, prose(45)))),
        "/stats under load": partial(front.timed, "/stats"),
        "/metrics under load": partial(front.timed, "/metrics"),
        "`stats` under load": partial(_ms, partial(bench.command, "stats", **_remote(front))),
        "`keys rotate` under load": partial(
            _ms, partial(bench.command, "keys", "rotate", "k0", "--grace", 60)
        ),
    }
    times: dict[str, list[float]] = {what: [] for what in timers}
    for count in 2, 100, 1000:
        with editing_keys(bench.folder / "keys.json") as keys:
            for index in range(count):
                keys[f"k{index}"] = Key(f"k{index}", digest_of(f"t{index}"), rpm=10**6)
        time.sleep(2)
        tokens = cycle(f"t{index}" for index in range(1, count))
        requests = (raw_request(ASK, encode(_about(prose(45))), token) for token in tokens)
        with ThreadPoolExecutor() as threads:
            threads.submit(answers_per_second, front.url, requests, 4, 12)
            time.sleep(4)
            for what, timer in timers.items():
                times[what].append(median(timer() for _ in range(5)))
    for what, figures in times.items():
        show(f"{what}, keys", "2 / 100 / 1,000", *figures)


def _tls_front(bench: Bench, settings: dict[str, object]) -> Service:
    pem = bench.folder / "tls.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-out", pem, "-keyout", f"{pem}.key"], check=True, capture_output=True
    )
    front = bench.front(**settings, tls_cert=pem, tls_key=f"{pem}.key")
    front.client = Client(
        front.url.replace("http", "https"), ssl.create_default_context(cafile=pem)
    )
    return front.ready()


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000
