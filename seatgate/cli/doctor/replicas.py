"""Checks of the replicas, made with the gateway's own probe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from seatgate.admission.renderer import Renderer
from seatgate.backend.health import agree, cap_in_force
from seatgate.backend.probe import Probe, probe
from seatgate.backend.replica import Replica
from seatgate.cli.doctor.decision import DECISION_SECONDS, check_decision
from seatgate.cli.doctor.finding import Finding, failure, ok, warning
from seatgate.config import ReplicaConfig, Settings
from seatgate.errors import SetupError
from seatgate.relay.proxy import Relay
from seatgate.relay.server import relay_server
from seatgate.web.server import listen

PROBE_SECONDS = 12.0  # a shim's first health check tokenizes every label


def check_replicas(settings: Settings, renderer: Renderer) -> Iterator[Finding]:
    replicas = [Replica(config, renderer.served_model) for config in settings.replicas]
    with ExitStack() as relays:
        for replica in replicas:
            relays.enter_context(_relay_running(replica))
            probed = probe(replica, seconds=PROBE_SECONDS)
            yield _check_vllm(replica.config, probed)
            yield from _check_shim(replica.config, probed)
            if probed.result:
                replica.health.probed(probed.result)
        healths = [replica.health for replica in replicas]
        if not agree(healths, None):
            return
        yield _check_cap(settings.cap, cap_in_force(settings.cap, healths))
        for replica in replicas:
            if replica.health.unlike:
                remedy = "run every replica with the same model folder, config and software"
                yield failure(f"{replica.name}: agreement", replica.health.unlike, remedy)
            elif replica.health.report:
                yield from check_decision(replica, replica.health.report, renderer)


@contextmanager
def _relay_running(replica: Replica) -> Iterator[None]:
    """Run the relay unless the gateway does. A shim that points at it would reach nothing."""
    port = replica.config.relay_port
    try:
        listener = listen("127.0.0.1", port) if port else None
    except SetupError:  # the port is taken, as it is by a running gateway
        listener = None
    if listener is None:
        yield
        return
    server = relay_server(Relay(replica, DECISION_SECONDS), listener)
    server.start()
    try:
        yield
    finally:
        server.stop_accepting()


def _check_vllm(config: ReplicaConfig, probed: Probe) -> Finding:
    check = f"{config.name}: vLLM"
    if isinstance(probed.vllm, Exception):
        remedy = "start vLLM without --api-key and let it load, or correct the vllm setting"
        return failure(check, f"{config.vllm} {probed.vllm}", remedy)
    context = probed.vllm.context
    return ok(check, f"{config.vllm} serves the model, with a context of {context} tokens")


def _check_shim(config: ReplicaConfig, probed: Probe) -> Iterator[Finding]:
    check = f"{config.name}: shim"
    target = f"http://127.0.0.1:{config.relay_port}" if config.relay_port else config.vllm
    if isinstance(probed.shim, Exception):
        yield failure(
            check,
            f"{config.shim} {probed.shim}",
            f"start the shim with --vllm {target} (its own /health says what it lacks), "
            "or correct the shim setting",
        )
        return
    yield ok(check, f"{config.shim} is ready")
    yield _check_relay(config, target, str(probed.shim.health.get("backend")))


def _check_relay(config: ReplicaConfig, target: str, backend: str) -> Finding:
    """`target` is where the shim should send its requests, `backend` where it says it does."""
    check = f"{config.name}: relay"
    on_target = backend.rstrip("/").endswith(f":{urlsplit(target).port}")
    remedy = f"restart the shim with --vllm {target}"
    if config.relay_port:
        if on_target:
            return ok(check, "the shim goes through it")
        problem = f"the shim does not go through it, which is slower; it reports {backend!r}"
        return warning(check, problem, remedy)
    if on_target:
        return ok(check, "off; the shim asks vLLM itself")
    problem = f"off, and the shim reports {backend!r}, which is not the vLLM that counts"
    return warning(check, problem, f"{remedy}, or set relay_port")


def _check_cap(setting: int, in_force: int) -> Finding:
    if in_force < setting:
        return warning(
            "cap",
            f"{in_force} tokens are in force, below the setting of {setting}",
            "raise vLLM's --max-model-len or the shim's max_state_tokens, "
            f"or set cap to {in_force}",
        )
    return ok("cap", f"{in_force} tokens are in force")
