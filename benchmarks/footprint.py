"""Resident memory, idle and with a full queue, and the time to a first answer."""

import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

from benchmarks.bench import ROOT, TOKEN, Bench, free_port, heading, show
from benchmarks.load import connect, raw_request
from benchmarks.workload import encode, prose, shared_body

OFFERED = 600  # more than the seat holds


def run(bench: Bench) -> None:
    tokens = [TOKEN, *(bench.add_key(f"key{index}") for index in range(5))]
    url = bench.instant(hold_seconds=600).url
    front = bench.front(
        shim=url, vllm=url, keys=bench.folder / "keys.json", relay_port=free_port()
    ).ready()
    heading("measure", "figure")
    show("memory, idle", f"{front.status('VmRSS') * 1.024 / 1000:.0f} MB")
    with ExitStack() as stack:
        for index in range(OFFERED):
            state = "🙂 " + prose(31_000)  # one such character makes Python's text four bytes wide
            request = raw_request(
                "/decide/shared", encode(shared_body(64, state)), tokens[index % len(tokens)]
            )
            stack.enter_context(connect(front.url)).sendall(request)
        while (stats := front.call("/stats?windows=0").json())["tokenizer"]["in_flight"]:
            time.sleep(0.2)
        held, refused = stats["gateway"]["in_flight"], stats["gateway"]["refused"]
        assert refused and refused.keys() <= {"key_backlog", "seat_full"}, (
            f"the queue did not fill: {refused}"
        )
        show(
            f"memory, peak with the queue full ({held} requests)",
            f"{front.status('VmHWM') * 1.024 / 1000:.0f} MB",
        )
    subprocess.run([sys.executable, ROOT / "scripts/build_pyz.py"], check=True, capture_output=True)
    url = bench.instant().url
    for name in "serve", "demo":
        seconds = []
        for _ in range(bench.args.rounds):
            started = time.perf_counter()
            front = bench.front([str(ROOT / "dist/seatgate.pyz"), name], shim=url, vllm=url)
            front.ready().timed("/decide/shared", encode(shared_body(1, prose(45))))
            seconds.append(time.perf_counter() - started)
            front.kill()
        show(f"start to first answer from the .pyz, {name}", f"{median(seconds):.2f} s")
