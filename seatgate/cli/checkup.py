"""The doctor's checks of the replicas, made with the gateway's own probes, counting and verification."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from seatgate.admission.count import JOINER, Count, TokenCounter
from seatgate.admission.renderer import Renderer
from seatgate.admission.verdict import Verdict, verify
from seatgate.app.gateway import relay_server
from seatgate.backend.health import ProbeResult, agree, cap_in_force
from seatgate.backend.replica import SAMPLE, Replica, Unfit, make_report
from seatgate.config import ReplicaConfig, Settings
from seatgate.errors import Refusal, SetupError
from seatgate.relay.proxy import Relay
from seatgate.web.client import TimedOut, TransportError
from seatgate.web.server import listen

PATIENCE_SECONDS = 120.0  # a model's first answer is slow
PROBE_TRIES = 8  # and so is a shim's first health check
_STATE = {"客户": "要求退款。", "note": SAMPLE, "items": [1, None, "ends in blanks  "]}
_QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is a refund asked for?"},
    "team": {
        "type": "choice",
        "instructions": "Is it for 财务?",
        "criteria": {"billing": "money", "web": None},
    },
}
Result = TypeVar("Result")


class Finding(NamedTuple):
    status: Literal["ok", "warning", "failure"]
    check: str
    message: str
    remedy: str | None = None


def check_replicas(settings: Settings, renderer: Renderer) -> Iterator[Finding]:
    replicas = {pair: Replica(pair, renderer.served_model) for pair in settings.replicas}
    with ExitStack() as stack:
        for pair, replica in replicas.items():
            if pair.relay_port:
                _stand_in_for_relay(stack, replica, pair.relay_port)
            yield from _probe(pair, replica)
        healths = [replica.health for replica in replicas.values()]
        if not agree(healths, None):
            return
        if (cap := cap_in_force(settings.cap, healths)) < settings.cap:
            remedy = (
                f"raise vLLM's --max-model-len or the shim's max_state_tokens, or set cap to {cap}"
            )
            yield Finding(
                "warning",
                "cap",
                f"{cap} tokens are in force, below the setting of {settings.cap}",
                remedy,
            )
        else:
            yield Finding("ok", "cap", f"{cap} tokens are in force")
        for replica in replicas.values():
            if replica.health.unlike:
                remedy = (
                    "run every replica from the same model folder, config and software versions"
                )
                yield Finding(
                    "failure", f"{replica.name}: agreement", replica.health.unlike, remedy
                )
            elif replica.health.report:
                yield from _decide(replica, replica.health.report, renderer)


def _stand_in_for_relay(stack: ExitStack, replica: Replica, port: int) -> None:
    """While the gateway is stopped, a shim that points at its relay would reach nothing."""
    with suppress(SetupError):  # the port is taken, as it is by a running gateway
        server = relay_server(Relay(replica, PATIENCE_SECONDS), listen("127.0.0.1", port))
        server.start()
        stack.callback(server.stop_accepting)


def _patiently(probe: Callable[[], Result]) -> Result:
    for _ in range(PROBE_TRIES - 1):
        with suppress(TimedOut):
            return probe()
    return probe()


def _probe(pair: ReplicaConfig, replica: Replica) -> Iterator[Finding]:
    vllm = shim = None
    try:
        vllm = _patiently(replica.probe_vllm), *replica.probe_tokenizer(JOINER)
        yield Finding(
            "ok",
            f"{pair.name}: vLLM",
            f"{pair.vllm} serves the model, with a context of {vllm[0]} tokens",
        )
    except (TransportError, Unfit) as error:
        remedy = "start vLLM without --api-key and let it load, or correct the vllm setting"
        yield Finding("failure", f"{pair.name}: vLLM", f"{pair.vllm} {error}", remedy)
    try:
        shim = _patiently(replica.probe_shim)
        yield Finding("ok", f"{pair.name}: shim", f"{pair.shim} is ready")
        yield _check_route(pair, str(shim[0].get("backend")))
    except (TransportError, Unfit) as error:
        target = f"http://127.0.0.1:{pair.relay_port}" if pair.relay_port else pair.vllm
        remedy = f"start the shim with --vllm {target} (its own /health says what it lacks), or correct the shim setting"
        yield Finding("failure", f"{pair.name}: shim", f"{pair.shim} {error}", remedy)
    if vllm and shim:
        replica.health.probed(make_report(shim, *vllm))


def _check_route(pair: ReplicaConfig, backend: str) -> Finding:
    """`backend` is the running shim's own word on where it sends its requests."""
    check, port = f"{pair.name}: relay", pair.relay_port or urlsplit(pair.vllm).port
    if backend.rstrip("/").endswith(f":{port}"):
        return Finding(
            "ok",
            check,
            "the shim goes through it" if pair.relay_port else "off; the shim asks vLLM itself",
        )
    if pair.relay_port:
        problem = f"the shim does not go through it, so prompts are tokenized three times; it reports {backend!r}"
        return Finding(
            "warning", check, problem, f"restart the shim with --vllm http://127.0.0.1:{port}"
        )
    problem = f"off, and the shim reports {backend!r}, which is not the vLLM that counts"
    return Finding(
        "warning", check, problem, f"restart the shim with --vllm {pair.vllm}, or set relay_port"
    )


def _decide(replica: Replica, report: ProbeResult, renderer: Renderer) -> Iterator[Finding]:
    """No ids are held for this call, so the shim's count is vLLM's own, even through a relay."""
    tokenize, state = (
        partial(replica.tokenize, seconds=PATIENCE_SECONDS),
        renderer.state_text(_STATE),
    )
    cap = report.room or Settings.cap  # not the setting, which may be too low for this decision

    def count(joiner_id: int | None) -> Count:
        return TokenCounter(renderer, tokenize, cap, joiner_id).count(
            state, [_QUESTIONS], lambda *_: ()
        )

    try:
        counted = count(report.joiner_id)
        yield _check_seam(f"{replica.name}: seam", counted, count(None))
        (call,) = Verdict(counted, cap, 0).admit(state, [_QUESTIONS], {})
        verify(call, replica.ask(call.body(), PATIENCE_SECONDS).json())
    except (TransportError, Refusal) as error:
        remedy = "point shim_file and serve_config at the files that this shim runs with, and read its log and vLLM's"
        yield Finding("failure", f"{replica.name}: decision", str(error).partition("; ")[0], remedy)
    else:
        yield Finding(
            "ok",
            f"{replica.name}: decision",
            f"the shim and admission both count {call.size.total} tokens",
        )


def _check_seam(check: str, by_seam: Count, whole: Count) -> Finding:
    remedy = "serve the model with its own tokenizer and chat template"
    if by_seam.prompts is None:
        return Finding(
            "warning",
            check,
            "there is none, so each prompt is tokenized whole: exact, but slow",
            remedy,
        )
    if [size[:3] for size in by_seam.sizes] != [size[:3] for size in whole.sizes]:
        return Finding("failure", check, "counting by seam and counting whole disagree", remedy)
    return Finding("ok", check, "counting in one call equals counting each prompt whole")
