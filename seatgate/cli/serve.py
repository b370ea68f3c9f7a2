"""`serve`: run the gateway until told to stop."""

import argparse
import os
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from seatgate.app.gateway import Gateway
from seatgate.cli import systemd
from seatgate.config import Settings, load_settings
from seatgate.record import internal_error

PULSE_SECONDS = 0.5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Settings come from FRONT_* variables and the --config file; docs/settings.md lists them."
    )


def run(args: argparse.Namespace) -> int:
    signals = catch_signals()
    read_settings = partial(load_settings, os.environ, args.config)
    gateway = Gateway(read_settings(), systemd.inherited_listener())
    gateway.start()
    return supervise(gateway, signals, read_settings)


def catch_signals() -> SimpleQueue[int]:
    """A handler only queues its signal, and the main thread acts on it."""
    signals: SimpleQueue[int] = SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda caught, _: signals.put(caught))
    return signals


def supervise(
    gateway: Gateway, signals: SimpleQueue[int], read_settings: Callable[[], Settings] | None = None
) -> int:
    """Serve until SIGTERM or SIGINT, then drain. A second SIGINT ends the process at once."""

    def thread_died(failure: threading.ExceptHookArgs) -> None:
        """Without one of its threads the gateway would only seem well, so it stops."""
        internal_error(failure.exc_value or Exception(), gateway.services.log.notify)
        signals.put(signal.SIGABRT)

    threading.excepthook = thread_died
    with suppress(ValueError, OSError):  # the usual 1,024 files are fewer than our connections
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    systemd.notify("READY=1", _status(gateway))
    while (caught := _next(signals)) in (None, signal.SIGHUP):
        if caught == signal.SIGHUP:
            systemd.notify("RELOADING=1")
            gateway.reload(read_settings)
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
    snapshot = gateway.services.reports.snapshot()
    replicas = snapshot["replicas"].values()
    serving = [replica for replica in replicas if replica["healthy"]]
    running = sum(replica["calls"] for replica in replicas)
    return (
        f"STATUS={len(serving)} of {len(replicas)} replicas in service, "
        f"{running} calls running, {snapshot['queued']} queued"
    )
