"""The official SDK's retries against a slow or failing replica. Needs the typesafe-sdk package.

The SDK hangs up after 10 s and tries again, twice. The gateway keeps a request's place and work
for a short grace after its caller has left, which must outlast the SDK's pause between tries.
"""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import typesafe_sdk as sdk

from benchmarks.bench import ROOT, TOKEN, Bench, Service, free_port, heading, local, show
from benchmarks.faulty import underbill
from benchmarks.load import answers_per_second, raw_request
from benchmarks.workload import encode, prose, questions_body
from shim_stub.shim import Shim
from shim_stub.vllm import Vllm

STATE = "The state that the SDK asks about."


class Case(NamedTuple):
    name: str
    model_seconds: float = 0.0
    others: int = 0  # callers of the same key, who keep the queue full
    withheld: bool = False


CASES = (
    Case("15 s in the queue", model_seconds=0.5, others=30),
    Case("25 s in the queue", model_seconds=0.5, others=50),
    Case("the answer comes between two tries", model_seconds=10.15),
    Case("15 s in the model", model_seconds=15),
    Case("25 s in the model", model_seconds=25),
    Case("the answer is withheld", withheld=True),
)


def run(bench: Bench) -> None:
    heading("case", "the SDK got", "after, s", "tries", "longest pause, s", "runs of the model")
    results = [_measure(bench, case) for case in CASES]
    if not all(results):
        raise SystemExit("A request was not served, or the model ran twice for it.")


def _measure(bench: Bench, case: Case) -> bool:
    with _stack(bench, case) as (gateway, shim), ThreadPoolExecutor(1) as thread:
        if case.others:
            seconds = case.others * case.model_seconds
            thread.submit(answers_per_second, gateway.url, _other_requests(), case.others, seconds)
            time.sleep(1)
        started = time.monotonic()
        got = _ask(gateway)
        elapsed = time.monotonic() - started
        time.sleep(1)  # for the log
        runs = len([body for _, body in list(shim.seen) if body["state"] == STATE])
        tries = _tries(gateway)
    pauses = [later[0] - earlier[1] for earlier, later in pairwise(tries)]
    show(case.name, got, elapsed, len(tries), max(pauses, default=None), runs)
    return runs == 1 and (got == "an answer") != case.withheld


@contextmanager
def _stack(bench: Bench, case: Case) -> Iterator[tuple[Service, Shim]]:
    relay_port = free_port()
    with Vllm() as vllm, Shim(local(relay_port), record=True) as shim:
        gateway = bench.front(
            shim=shim.url,
            vllm=vllm.url,
            relay_port=relay_port,
            max_calls=1,
            shim_file=ROOT / "shim_stub/renderer.py",
            serve_config=ROOT / "shim_stub/serve_config.json",
        ).ready()
        vllm.prefill_seconds = case.model_seconds
        if case.withheld:
            shim.script("/v1/systemone", edit=underbill)
        try:
            yield gateway, shim
        finally:
            gateway.kill()


def _ask(gateway: Service) -> str:
    questions = {"q": sdk.Noul(instructions="Is it so?")}
    with sdk.TypeSafeClient(base_url=gateway.url, api_key=TOKEN) as client:
        try:
            client.system_one(state=STATE, questions=questions)
        except sdk.TypeSafeError as error:
            return type(error).__name__
    return "an answer"


def _other_requests() -> Iterator[bytes]:
    """On another route than the SDK's, which tells them apart in the log."""
    while True:
        yield raw_request("/api/alpha/decisions", encode(questions_body(1, prose(20))), TOKEN)


def _tries(gateway: Service) -> list[tuple[float, float]]:
    """When each of the SDK's tries began and ended, as the gateway saw it."""
    assert gateway.log
    lines: list[dict[str, Any]] = list(map(json.loads, gateway.log.read_text().splitlines()))
    tries = []
    for line in lines:
        if line.get("route") == "/v1/systemone":
            ended = datetime.fromisoformat(line["time"]).timestamp()
            tries.append((ended - line["total_ms"] / 1000, ended))
    return tries
