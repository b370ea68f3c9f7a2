"""Milliseconds that a front adds to a call to an instant shim, with a real vLLM's /tokenize."""

from functools import partial

from benchmarks.bench import Bench, Service, heading, show, side_by_side
from benchmarks.workload import Sizer, encode, questions_body, shared_body

CASES = ((1, 60), (16, 2000), (16, 25_000), (64, 25_000))


def run(bench: Bench) -> None:
    sizer = Sizer(bench.args.vllm, bench.model)
    shim = bench.instant(vllm=bench.args.vllm)
    fronts = {
        program.name: bench.front([program.script], shim=shim.url, vllm=bench.args.vllm).ready()
        for program in bench.programs
    }

    def through(front: Service, count: int, tokens: int) -> float:
        body = encode(shared_body(count, sizer.state(tokens)))
        # A new connection each time, or a front that leaves Nagle on would be charged 40 ms for it.
        return front.timed("/decide/shared", body, Connection="close")

    def straight(count: int, tokens: int) -> float:
        body = encode(questions_body(count, sizer.state(tokens)))
        return Service(shim.url).timed("/v1/systemone", body)

    def bare(count: int, tokens: int) -> float:
        """One /tokenize of the caller's own words."""
        body = shared_body(count, sizer.state(tokens))
        lines = [body["state"]]
        for decision in body["decisions"]:
            lines.append(decision["question"])
            lines += [f"{each['id']}: {each['description']}" for each in decision["options"]]
        return sizer.vllm.timed("/tokenize", sizer.tokenize_body("\n".join(lines)))

    heading("questions x state tokens", *fronts, "bare /tokenize")
    for count, tokens in CASES:
        timers = {name: partial(through, front, count, tokens) for name, front in fronts.items()}
        timers["straight"] = partial(straight, count, tokens)
        timers["bare"] = partial(bare, count, tokens)
        rounds = bench.args.rounds * (10 if tokens < 5000 else 1)
        ms = side_by_side(rounds, timers)
        added = [ms[name] - ms["straight"] for name in fronts]
        show(f"{count} x {tokens:,}", *added, ms["bare"])
