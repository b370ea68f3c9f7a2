"""Small requests (4 questions) a second over 16 connections, on an instant backend."""

from functools import partial
from itertools import cycle

from benchmarks.bench import TOKEN, Bench, free_port, heading, ratio, show, side_by_side
from benchmarks.load import answers_per_second, raw_request
from benchmarks.workload import encode, prose, questions_body

SECONDS = 2.0
UNOBSERVED = (
    "from seatgate.cli.main import main; from seatgate.observe.observer import Observer; "
    "Observer.publish = lambda *_: None; main([])"
)


def run(bench: Bench) -> None:
    url, token = (
        bench.instant().url,
        bench.add_key("bench", "--rpm", "10000000", "--tpm", "10000000000"),
    )
    settings = {"shim": url, "vllm": url, "keys": bench.folder / "keys.json"}
    fronts = {
        "seatgate": bench.front(**settings, relay_port=free_port()).ready(),
        "unobserved": bench.front(["-c", UNOBSERVED], **settings, relay_port=free_port()).ready(),
        **bench.other(shim=url, vllm=url),
    }
    bodies = [encode(questions_body(4, prose(45))) for _ in range(20_000)]
    heading(
        "connections",
        "other",
        "seatgate",
        "seatgate / other",
        "with no log or figures",
        "their cost",
    )
    for keep in True, False:
        contenders = {}
        for name, front in fronts.items():
            requests = [
                raw_request("/v1/systemone", body, TOKEN if name == "other" else token, keep)
                for body in bodies
            ]
            contenders[name] = partial(
                answers_per_second, front.url, cycle(requests), 16, SECONDS, keep
            )
        rate = side_by_side(bench.args.rounds, contenders)
        ours, other = rate["seatgate"], rate.get("other")
        cost = f"{1 - ours / rate['unobserved']:.1%}"
        show(
            "kept alive" if keep else "new each time",
            other,
            ours,
            other and ratio(ours, other),
            rate["unobserved"],
            cost,
        )
