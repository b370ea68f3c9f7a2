"""Milliseconds end to end. Each front has a shim of its own, and only seatgate's relay stands between any and vLLM."""

from functools import partial
from statistics import geometric_mean

from benchmarks.bench import Bench, Service, free_port, heading, local, ratio, show, side_by_side
from benchmarks.workload import Sizer, encode, shared_body

CASES = ((1, 60), (16, 2000), (16, 8000), (16, 25_000), (64, 25_000))


def run(bench: Bench) -> None:
    vllm, relay_port = bench.args.vllm, free_port()
    sizer = Sizer(vllm, bench.model)
    fronts = {
        "relay": bench.front(shim=bench.shim(local(relay_port)).url, vllm=vllm, relay_port=relay_port).ready(),
        "no relay": bench.front(shim=bench.shim(vllm).url, vllm=vllm).ready(),
        **bench.other(shim=bench.shim(vllm).url, vllm=vllm),
    }

    def through(front: Service, count: int, tokens: int) -> float:
        return front.timed("/decide/shared", encode(shared_body(count, sizer.state(tokens))), Connection="close")

    heading("questions x tokens", "other", "seatgate, no relay", "seatgate", "other / seatgate")
    gains = []
    for count, tokens in CASES:
        contenders = {name: partial(through, front, count, tokens) for name, front in fronts.items()}
        ms = side_by_side(bench.args.rounds * (10 if count == 1 else 1), contenders)
        show(f"{count} x {tokens:,}", ms.get("other"), ms["no relay"], ms["relay"], ratio(ms.get("other"), ms["relay"]))
        if count > 1 and "other" in ms:
            gains.append(ms["other"] / ms["relay"])
    if gains:
        print(f"\nGeometric mean of the many-question rows: {geometric_mean(gains):.2f}x")
