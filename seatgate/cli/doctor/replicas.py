"""Checks of the replicas, made with the gateway's own probe, test calls and rules."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from seatgate.backend import canary
from seatgate.backend.engine_info import read_engine
from seatgate.backend.fleet import Agreement
from seatgate.backend.identity import Identity
from seatgate.backend.model_files import ModelFiles
from seatgate.backend.probe import Probe, probe
from seatgate.backend.replica import Replica
from seatgate.cli.doctor.decision import DECISION_SECONDS, check_decisions
from seatgate.cli.doctor.finding import Finding, failure, ok, warning
from seatgate.cli.doctor.gateway import RunningGateway
from seatgate.cli.doctor.vllm import check_priority, check_tokenizer
from seatgate.config import ReplicaConfig, Settings
from seatgate.errors import SetupError
from seatgate.relay.relays import Relays
from seatgate.web.client import TransportError

PROBE_SECONDS = 30.0  # a shim's first health check tokenizes every label


def check_replicas(settings: Settings, files: ModelFiles) -> Iterator[Finding]:
    """Raises SetupError if the model's files cannot be read."""
    relays = Relays(DECISION_SECONDS, lambda *_: None)
    identities: dict[Replica, Identity] = {}
    with ExitStack() as stack:
        for config in settings.replicas:
            replica = Replica(config, files.renderer().served_model)
            # A shim that points at a relay needs one. A running gateway has taken the port.
            with suppress(SetupError):
                relays.open(replica)
                stack.callback(relays.close, replica)
            identity = yield from _check_alone(replica, settings, files)
            if identity:
                identities[replica] = identity
        models = Agreement(settings).models(identities)
        for model in set(models.values()):
            yield _check_cap(settings.cap, model.cap)
        for replica, identity in identities.items():
            if replica.health.unlike:
                remedy = "run every replica with the same model folder, flags and software"
                yield failure(f"{replica.name}: agreement", replica.health.unlike, remedy)
            else:
                yield from check_decisions(replica, identity.report, models[replica])
                yield ok(f"{replica.name}: revision", models[replica].revision)
                yield from _check_service(replica.name, settings)


def _check_alone(
    replica: Replica, settings: Settings, files: ModelFiles
) -> Generator[Finding, None, Identity | None]:
    """Returns its identity, if it works and runs the files that are on disk now."""
    probed = probe(replica, seconds=PROBE_SECONDS)
    yield _check_vllm(replica.config, probed)
    yield from _check_shim(replica.config, probed)
    if isinstance(probed.vllm, Exception):
        return None
    try:
        replica.engine = read_engine(replica.vllm, PROBE_SECONDS)
        yield from check_tokenizer(replica, settings.serve_config.parent)
        if probed.result is None:
            return None
        answers = canary.sample_answers(replica, DECISION_SECONDS)
        yield from check_priority(replica)  # after a first answer, which is slow
    except (TransportError, canary.CanaryFailed) as error:
        problem = f"vLLM {error}" if isinstance(error, TransportError) else str(error)
        yield failure(f"{replica.name}: decision", problem, "read the logs of the shim and vLLM")
        return None
    replica.health.probe_passed(probed.result)
    identity = Identity(files.renderer(), files.weights(), probed.result, answers)
    served_as = RunningGateway.ask(settings).replica(replica.name).get("revision")
    started = replica.engine.started
    if served_as and served_as != (settings.model_revision or identity.fingerprint):
        problem = f"it serves revision {served_as}, which is not that of the files on disk"
    elif started and files.changed_since(started):
        problem = "the model's files changed after its vLLM started, so it may run older ones"
    else:
        return identity
    # That is normal in the middle of an upgrade. The files on disk can tell no more about it.
    yield warning(f"{replica.name}: revision", problem, "restart its vLLM and its shim")
    yield from _check_service(replica.name, settings)
    return None


def _check_service(name: str, settings: Settings) -> Iterator[Finding]:
    """The gateway is asked anew, since the replica may have come up during the other checks."""
    trouble = RunningGateway.ask(settings).replica(name).get("trouble")
    if trouble:
        yield failure(
            f"{name}: service",
            f"the gateway does not use this replica: {trouble}",
            "wait, since it is tested again by itself, or read the gateway's log",
        )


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
        return ok(check, "off; docs/relay.md says what it would gain")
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
