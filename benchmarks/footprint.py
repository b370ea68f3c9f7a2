"""Resident memory, idle and with a full queue, and the time to a first answer."""

import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

from benchmarks.bench import Bench, Program, free_port, heading, show
from benchmarks.load import connect, raw_request
from benchmarks.workload import encode, prose, shared_body

OFFERED = 600  # more than a gateway holds
KEYS = 6
SETTLE_SECONDS = 0.2


def run(bench: Bench) -> None:
    programs = [program for program in bench.programs if program.is_seatgate]
    heading("measure", *(program.name for program in programs))
    idle, full = zip(*(_memory(bench, program) for program in programs), strict=True)
    show("memory, idle", *idle)
    show("memory, peak with the queue full", *full)
    archives = [_build(program) for program in programs]
    for command in "serve", "demo":
        seconds = [_first_answer(bench, archive, command) for archive in archives]
        show(f"from the .pyz to a first answer, {command}", *seconds)


def _memory(bench: Bench, program: Program) -> tuple[str, str]:
    tokens = [bench.add_key_for(program, f"key{index}") for index in range(KEYS)]
    url = bench.instant(hold_seconds=1, slots=2).url  # slow, but not so that it looks stuck
    settings = {"keys": bench.key_file(program), "relay_port": free_port()}
    front = bench.front([program.script], shim=url, vllm=url, **settings).ready()
    idle = _megabytes(front.status("VmRSS"))
    with ExitStack() as stack:
        for index in range(OFFERED):
            state = "🙂 " + prose(31_000)  # one such character makes Python's text four bytes wide
            body = encode(shared_body(64, state))
            front.check_alive()
            sock = stack.enter_context(connect(front.url))
            sock.sendall(raw_request("/decide/shared", body, tokens[index % KEYS]))
        stats = front.call("/stats?windows=0").json()
        while stats["tokenizer"]["in_flight"]:
            time.sleep(SETTLE_SECONDS)
            stats = front.call("/stats?windows=0").json()
        refused = stats["gateway"]["refused"]
        if not refused or refused.keys() - {"key_backlog", "seat_full"}:
            raise SystemExit(f"the queue of {program.name} did not fill: {refused}")
        full = f"{_megabytes(front.status('VmHWM'))}, {stats['gateway']['in_flight']} requests"
        front.kill()
    return idle, full


def _megabytes(kibibytes: int) -> str:
    return f"{kibibytes * 1024 / 1e6:.0f} MB"


def _build(program: Program) -> str:
    checkout = program.script.parent
    builder = checkout / "scripts/build_pyz.py"
    subprocess.run([sys.executable, builder], check=True, capture_output=True)
    return str(checkout / "dist/seatgate.pyz")


def _first_answer(bench: Bench, archive: str, command: str) -> str:
    url = bench.instant().url
    seconds = []
    for _ in range(bench.args.rounds):
        started = time.perf_counter()
        front = bench.front([archive, command], shim=url, vllm=url)
        front.ready().timed("/decide/shared", encode(shared_body(1, prose(45))))
        seconds.append(time.perf_counter() - started)
        front.kill()
    return f"{median(seconds):.2f} s"
