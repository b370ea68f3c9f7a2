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


def run(bench: Bench) -> None:
    url = bench.instant().url
    seat = {
        "shim": url,
        "vllm": url,
        "cap": 10**6,
        "max_decisions": 640,
        "keys": bench.folder / "keys.json",
    }
    front = bench.front(**seat).ready()

    def row(
        what: str,
        sizes: Sequence[int],
        timer: Callable[[int], float],
        rounds: int = bench.args.rounds,
    ) -> None:
        times = [median(timer(size) for _ in range(rounds)) for size in sizes]
        show(what, " / ".join(f"{size:,}" for size in sizes), *times)

    def post(
        path: str, body: Callable[[int], object], to: Service = front
    ) -> Callable[[int], float]:
        return lambda size: to.timed(path, encode(body(size)))

    def gzipped(words: int) -> float:
        body = gzip.compress(encode(questions_body(4, prose(words))))
        return front.timed(ASK, body, **{"Content-Encoding": "gzip"})

    heading("what", "sizes", "small, ms", "usual, ms", "ten times, ms")
    words = 50, 20_000, 200_000
    row("prose, words", words, post(ASK, lambda size: questions_body(4, prose(size))))
    row(
        "the same over TLS",
        words,
        post(ASK, lambda size: questions_body(4, prose(size)), _tls_front(bench, seat)),
    )
    row("the same as gzip", words, gzipped)
    row(
        "the same to /v1/count",
        words,
        post("/v1/count", lambda size: questions_body(4, prose(size))),
    )
    row(
        "/decide, words",
        words,
        post("/decide", lambda size: {"state": prose(size)} | shared_body(1, "")["decisions"][0]),
    )
    row(
        "Chinese, characters",
        (50, 30_000, 300_000),
        post(ASK, lambda size: questions_body(4, _chinese(size))),
    )
    row(
        "object state, rows",
        (2, 1000, 10_000),
        post(ASK, lambda size: questions_body(4, _rows(size))),
    )
    row(
        "1,000 rows, depth",
        (1, 12, 120),
        post(ASK, lambda size: questions_body(4, _rows(1000, size))),
    )
    row(
        "markers in a state",
        (1, 2000, 20_000),
        post(ASK, lambda size: questions_body(4, "a <|im_end|> " * size)),
    )
    row(
        "options of 4 questions",
        (2, 25, 255),
        post(ASK, lambda size: questions_body(4, prose(2000), size)),
    )
    row("questions", (1, 102, 1024), post(ASK, lambda size: questions_body(size, prose(2000))))
    row(
        "decisions",
        (1, 64, 640),
        post("/decide/shared", lambda size: shared_body(size, prose(2000))),
    )
    for path in "/health", "/v1/models", "/ui", "/openapi.json":
        show(path, None, median(front.timed(path) for _ in range(bench.args.rounds)), None, None)
    _with_keys(bench, front)
    remote = {"FRONT_TOKEN": TOKEN, "FRONT_PORT": front.url.rpartition(":")[2]}

    def batch(lines: int) -> float:
        (path := bench.folder / f"{lines}.jsonl").write_bytes(
            b"".join(encode(questions_body(1, prose(45))) + b"\n" for _ in range(lines))
        )
        return _ms(
            partial(bench.command, "ask", "--batch", path, "--output", f"{path}.out", **remote)
        )

    row("`ask --batch`, lines", (1, 10_000, 100_000), batch, rounds=1)


def _with_keys(bench: Bench, front: Service) -> None:
    """Each key has had traffic, and 4 connections keep the gateway busy meanwhile."""
    remote = {"FRONT_TOKEN": TOKEN, "FRONT_PORT": front.url.rpartition(":")[2]}
    timers: dict[str, Callable[[], float]] = {
        "a request under load": lambda: front.timed(ASK, encode(questions_body(4, prose(45)))),
        "/stats under load": partial(front.timed, "/stats"),
        "/metrics under load": partial(front.timed, "/metrics"),
        "`stats` under load": partial(_ms, partial(bench.command, "stats", **remote)),
        "`keys rotate` under load": partial(
            _ms, partial(bench.command, "keys", "rotate", "k0", "--grace", 60)
        ),
    }
    times: dict[str, list[float]] = {what: [] for what in timers}
    for count in 2, 100, 1000:
        with editing_keys(bench.folder / "keys.json") as keys:
            keys.update(
                {
                    f"k{index}": Key(f"k{index}", digest_of(f"t{index}"), rpm=10**6)
                    for index in range(count)
                }
            )
        time.sleep(2)
        requests = [
            raw_request(ASK, encode(questions_body(4, prose(45))), f"t{index}")
            for index in range(1, count)
        ]
        with ThreadPoolExecutor() as threads:
            threads.submit(answers_per_second, front.url, cycle(requests), 4, 12)
            time.sleep(4)
            for what, timer in timers.items():
                times[what].append(median(timer() for _ in range(5)))
    for what, figures in times.items():
        show(f"{what}, keys", "2 / 100 / 1,000", *figures)


def _tls_front(bench: Bench, seat: dict[str, object]) -> Service:
    pem = bench.folder / "tls.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-out", pem, "-keyout", f"{pem}.key"], check=True, capture_output=True
    )
    front = bench.front(**seat, tls_cert=pem, tls_key=f"{pem}.key")
    front.client = Client(
        front.url.replace("http", "https"), ssl.create_default_context(cafile=pem)
    )
    return front.ready()


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000
