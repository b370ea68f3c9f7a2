"""Milliseconds that a front adds to a call to an instant shim, with a real vLLM's /tokenize."""

from functools import partial

from benchmarks.bench import Bench, Service, heading, ratio, show, side_by_side
from benchmarks.workload import Sizer, encode, questions_body, shared_body

CASES = ((1, 60), (16, 2000), (16, 25_000), (64, 25_000))


def run(bench: Bench) -> None:
    sizer, shim = Sizer(bench.args.vllm, bench.model), bench.instant()
    backend = {"shim": shim.url, "vllm": bench.args.vllm}
    fronts = {"seatgate": bench.front(**backend).ready()} | bench.other(**backend)

    def through(front: Service, count: int, tokens: int) -> float:
        # A new connection each time, or a front that leaves Nagle on would be charged 40 ms for it.
        return front.timed(
            "/decide/shared", encode(shared_body(count, sizer.state(tokens))), Connection="close"
        )

    def straight(count: int, tokens: int) -> float:
        return Service(shim.url).timed(
            "/v1/systemone", encode(questions_body(count, sizer.state(tokens)))
        )

    def bare(count: int, tokens: int) -> float:
        body = shared_body(count, sizer.state(tokens))
        lines = [body["state"]]
        for decision in body["decisions"]:
            lines += [
                decision["question"],
                *(f"{each['id']}: {each['description']}" for each in decision["options"]),
            ]
        return sizer.vllm.timed("/tokenize", sizer.tokenize_body("\n".join(lines)))

    heading(
        "questions x tokens",
        "other",
        "seatgate",
        "other / seatgate",
        "bare /tokenize",
        "1.25 x bare + 1",
    )
    for count, tokens in CASES:
        contenders = {
            name: partial(through, front, count, tokens) for name, front in fronts.items()
        }
        contenders |= {
            "straight": partial(straight, count, tokens),
            "bare": partial(bare, count, tokens),
        }
        ms = side_by_side(bench.args.rounds * (10 if tokens < 5000 else 1), contenders)
        added = {name: ms[name] - ms["straight"] for name in fronts}
        other, ours = added.get("other"), added["seatgate"]
        show(
            f"{count} x {tokens:,}",
            other,
            ours,
            ratio(other, ours),
            ms["bare"],
            1.25 * ms["bare"] + 1,
        )
