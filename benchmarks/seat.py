"""Milliseconds end to end. Each front has a shim of its own."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean

from benchmarks.bench import Bench, Service, free_port, heading, local, ratio, show, side_by_side
from benchmarks.workload import Sizer, encode, shared_body
from seatgate.admission.renderer import Renderer
from seatgate.config import Settings
from seatgate.wire.decide import read_shared

CASES = ((1, 60), (16, 2000), (16, 8000), (16, 25_000), (64, 25_000))


def run(bench: Bench) -> None:
    vllm, relay_port = bench.args.vllm, free_port()
    sizer = Sizer(vllm, bench.model)
    fronts = {
        "relay": bench.front(
            shim=bench.shim(local(relay_port)).url, vllm=vllm, relay_port=relay_port
        ).ready(),
        "no relay": bench.front(shim=bench.shim(vllm).url, vllm=vllm).ready(),
        **bench.other(shim=bench.shim(vllm).url, vllm=vllm),
    }

    def through(front: Service, count: int, tokens: int) -> float:
        return front.timed(
            "/decide/shared", encode(shared_body(count, sizer.state(tokens))), Connection="close"
        )

    def vllm_alone(count: int, tokens: int) -> float:
        """The same prompts as ready ids, all sent at once: what no front or shim can beat."""
        state, renderer = sizer.state(tokens), Renderer(files)
        asked = read_shared(shared_body(count, state), count).calls
        prompts = [renderer.prompt(state, question) for call in asked for question in call.values()]
        fields = {"model": bench.model, "max_tokens": 1, "temperature": 0, "logprobs": 2}
        fields |= {"logprob_token_ids": [300, 301], "return_tokens_as_token_ids": True}
        bodies = [encode(fields | {"prompt": sizer.ids(prompt)}) for prompt in prompts]
        started = time.perf_counter()
        list(threads.map(partial(sizer.vllm.timed, "/v1/completions"), bodies))
        return (time.perf_counter() - started) * 1000

    files = Settings(shim_file=bench.args.shim_file, serve_config=bench.args.serve_config)
    threads = bench.enter_context(ThreadPoolExecutor(64))
    columns = (
        "other",
        "seatgate, no relay",
        "seatgate",
        "vLLM alone",
        "other / seatgate",
        "other / vLLM alone",
    )
    heading("questions x tokens", *columns)
    gains = []
    for count, tokens in CASES:
        contenders = {
            name: partial(through, front, count, tokens) for name, front in fronts.items()
        }
        contenders["vllm"] = partial(vllm_alone, count, tokens)
        ms = side_by_side(bench.args.rounds * (10 if count == 1 else 1), contenders)
        other, ours, floor = ms.get("other"), ms["relay"], ms["vllm"]
        show(
            f"{count} x {tokens:,}",
            other,
            ms["no relay"],
            ours,
            floor,
            ratio(other, ours),
            ratio(other, floor),
        )
        if count > 1 and "other" in ms:
            gains.append(ms["other"] / ms["relay"])
    if gains:
        print(f"\nGeometric mean of the many-question rows: {geometric_mean(gains):.2f}x")
