"""Small requests (4 questions) over 16 connections, on an instant backend, with quotas on."""

from functools import partial
from itertools import cycle
from statistics import median

from benchmarks.bench import Bench, Program, free_port, heading, show, side_by_side
from benchmarks.load import answers_per_second, raw_request
from benchmarks.workload import encode, prose, questions_body

SECONDS = 2.0
CONNECTIONS = 16
BODIES = 40_000  # so many that none comes again while its answer may be remembered


class Contender:
    def __init__(self, bench: Bench, program: Program, backend: str) -> None:
        self.name = program.name
        self._token = bench.add_key_for(program, "bench", "--rpm", "10000000", "--tpm", str(10**10))
        settings = {"keys": bench.key_file(program), "relay_port": free_port()}
        self._front = bench.front([program.script], shim=backend, vllm=backend, **settings).ready()
        self._bodies = cycle([encode(questions_body(4, prose(45))) for _ in range(BODIES)])
        self.cpu_microseconds: list[float] = []

    def answers_per_second(self, keep_alive: bool) -> float:
        requests = (
            raw_request("/v1/systemone", body, self._token, keep_alive) for body in self._bodies
        )
        before = self._front.cpu_seconds()
        rate = answers_per_second(self._front.url, requests, CONNECTIONS, SECONDS, keep_alive)
        if not rate:
            raise SystemExit(f"{self.name} answered no request with a 200")
        used = self._front.cpu_seconds() - before
        self.cpu_microseconds.append(used / (rate * SECONDS) * 1e6)
        return rate


def run(bench: Bench) -> None:
    backend = bench.instant().url
    contenders = [Contender(bench, program, backend) for program in bench.programs]
    print("Requests a second; the front's CPU time for each, in microseconds.\n")
    heading("connections", *(each.name for each in contenders))
    for label, keep_alive in ("kept alive", True), ("new each time", False):
        timers = {each: partial(each.answers_per_second, keep_alive) for each in contenders}
        cells = []
        for each, rate in side_by_side(bench.args.rounds, timers).items():
            cells.append(f"{rate:,.0f}; {median(each.cpu_microseconds):,.0f}")
            each.cpu_microseconds.clear()
        show(label, *cells)
