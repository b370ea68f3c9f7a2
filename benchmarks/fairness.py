"""One key floods 16 slots at 15 times their capacity, while a quiet key asks now and then."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median

from benchmarks.bench import TOKEN, Bench, Service, heading, show
from benchmarks.load import answers_per_second, raw_request
from benchmarks.workload import encode, prose, questions_body

SLOTS, CALL_SECONDS, SECONDS = 16, 0.15, 15.0


def run(bench: Bench) -> None:
    quiet_token = bench.add_key("quiet")
    heading("front", "backend's use", "quiet call, median ms", "quiet call, worst ms")
    backend = bench.instant(CALL_SECONDS, SLOTS)
    _flood("none", backend, TOKEN)
    url = bench.instant(CALL_SECONDS, SLOTS).url
    _flood(
        "seatgate",
        bench.front(shim=url, vllm=url, keys=bench.folder / "keys.json").ready(),
        quiet_token,
    )
    print(f"\nA call alone takes {CALL_SECONDS * 1000:.0f} ms.")


def _flood(name: str, front: Service, quiet_token: str) -> None:
    requests = (
        raw_request("/v1/systemone", encode(questions_body(4, prose(200))), TOKEN) for _ in count()
    )
    with ThreadPoolExecutor() as threads:
        end, waits = time.monotonic() + SECONDS, []
        flood = threads.submit(answers_per_second, front.url, requests, 15 * SLOTS, SECONDS)
        time.sleep(1)
        while time.monotonic() < end:
            ms = front.timed("/v1/systemone", encode(questions_body(4, prose(200))), quiet_token)
            waits += [ms] * (time.monotonic() < end)
            time.sleep(0.2)
    use = (flood.result() + len(waits) / SECONDS) * CALL_SECONDS / SLOTS
    show(name, f"{use:.1%}", median(waits), max(waits))
