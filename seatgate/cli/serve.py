"""`serve`: run the gateway until told to stop."""

import argparse
import os
import resource
import signal
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from seatgate.app.gateway import Gateway
from seatgate.cli import systemd
from seatgate.config import load_settings
from seatgate.record import internal_error

PULSE_SECONDS = 0.5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Settings come from FRONT_* variables and the --config file; docs/settings.md lists them."
    )


def run(args: argparse.Namespace) -> int:
    signals = catch_signals()
    gateway = Gateway(load_settings(os.environ, args.config), systemd.inherited_listener())
    gateway.start()
    return supervise(gateway, signals)


def catch_signals() -> SimpleQueue[int]:
    """A handler only queues its signal, and the main thread acts on it."""
    signals: SimpleQueue[int] = SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda caught, _: signals.put(caught))
    return signals


def supervise(gateway: Gateway, signals: SimpleQueue[int]) -> int:
    """Serve until SIGTERM or SIGINT, then drain. A second SIGINT ends the process at once."""

    def thread_died(failure: threading.ExceptHookArgs) -> None:
        """Without its probes or its key reloads the gateway would only seem well, so it stops to be restarted."""
        internal_error(failure.exc_value or Exception(), gateway.services.log.notify)
        signals.put(signal.SIGABRT)

    threading.excepthook = thread_died
    with suppress(
        ValueError, OSError
    ):  # the usual soft limit of 1,024 files is below our cap on connections
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    systemd.notify("READY=1", _status(gateway))
    while (caught := _next(signals)) in (None, signal.SIGHUP):
        if caught == signal.SIGHUP:
            systemd.notify("RELOADING=1")
            gateway.reload()
            systemd.notify("READY=1")
        # The status takes the dispatcher's lock, so a deadlock there silences the watchdog.
        systemd.notify("WATCHDOG=1", _status(gateway))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    systemd.notify("STOPPING=1", "STATUS=Finishing the requests that were accepted")
    stopping = threading.Thread(target=gateway.stop, name="stop")
    stopping.start()
    while stopping.is_alive():
        systemd.notify("WATCHDOG=1")
        stopping.join(PULSE_SECONDS)
    return 1 if caught == signal.SIGABRT else 0


def _next(signals: SimpleQueue[int]) -> int | None:
    try:
        return signals.get(timeout=PULSE_SECONDS)
    except Empty:
        return None


def _status(gateway: Gateway) -> str:
    load = gateway.services.dispatcher.snapshot()
    registry = gateway.services.registry
    running = sum(replica["calls"] for replica in load["replicas"].values())
    return (
        f"STATUS={len(registry.state.serving)} of {len(registry.replicas)} replicas in service, "
        f"{running} calls running, {load['queued']} queued"
    )
