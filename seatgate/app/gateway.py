"""A running gateway: its listeners and threads, started and stopped so that nothing is lost."""

import socket
import ssl
import threading
from functools import partial

from seatgate import __version__
from seatgate.app import handler
from seatgate.app.reloads import reload_keys
from seatgate.app.services import Services
from seatgate.config import Settings, url_of
from seatgate.errors import SetupError
from seatgate.observe.log import Log
from seatgate.relay.server import relay_server
from seatgate.web.server import Server, listen

FIRST_PROBE_SECONDS = 3.0
SPARE_CONNECTIONS = (
    512  # beyond the requests that the seat holds: for idle clients, probes and scrapes
)


def load_tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never prompt
    except OSError as error:
        raise SetupError(
            f"cannot load the TLS certificate {settings.tls_cert} with its key ({error.strerror}); "
            "both must be readable PEM files that belong together, the key without a passphrase"
        ) from None
    return context


class Gateway:
    def __init__(
        self, settings: Settings, listener: socket.socket | None = None, log_descriptor: int = 2
    ) -> None:
        """Raises SetupError for whatever would keep it from serving."""
        self._log = Log(log_descriptor)
        self.services = services = Services(settings, self._log)
        tls = load_tls(settings)
        self._relays = [
            relay_server(token_relay, listen("127.0.0.1", pair.relay_port or 0))
            for pair, token_relay in services.relays.items()
        ]
        self.server = Server(
            listener or listen(settings.bind, settings.port),
            partial(handler.respond, services),
            partial(handler.refuse, services),
            max_connections=settings.max_requests + SPARE_CONNECTIONS,
            tls=tls,
        )
        self._stopped = threading.Event()

    @property
    def url(self) -> str:
        address = self.server.socket.getsockname()
        if not isinstance(address, tuple):
            return f"unix:{address!s}"
        return url_of(*address[:2], tls=bool(self.server.tls))

    def start(self) -> None:
        self._log.start()
        for (
            server
        ) in self._relays:  # first, because a shim's first health check runs through its relay
            server.start()
        self.services.observer.roll_window()
        threading.Thread(target=self._tick, name="tick", daemon=True).start()
        self.services.registry.start(FIRST_PROBE_SECONDS)
        self.services.dispatcher.start()
        self.server.start()
        self.services.log.notify("info", "listening", {"url": self.url, "version": __version__})

    def reload(self) -> None:
        reload_keys(self.services, force=True)
        try:
            self.server.tls = load_tls(self.services.settings)
        except SetupError as error:
            self.services.log.notify("error", "tls_not_reloaded", {"message": str(error)})

    def stop(self) -> None:
        self.server.stop_accepting()
        self.services.log.notify("info", "draining", {"connections": self.server.connections})
        drained = self.server.drain(self.services.settings.drain_seconds)
        self.services.dispatcher.abort()
        self.services.registry.stop()
        self.server.drain(2.0, idle_grace=0.25)
        self._stopped.set()
        for server in self._relays:
            server.stop_accepting()
            server.drain(1.0, idle_grace=0)
        self.services.log.notify("info", "stopped", {"drained": drained})
        self._log.close()

    def _tick(self) -> None:
        while not self._stopped.wait(1.0):
            self.services.observer.roll_window()
            reload_keys(self.services)
