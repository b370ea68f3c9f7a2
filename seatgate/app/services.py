"""The gateway's parts, built from the settings. Building them starts nothing."""

from seatgate.access.in_flight import InFlightLimiter
from seatgate.access.keyring import Keyring
from seatgate.access.quota import Quotas
from seatgate.app.reports import Reports
from seatgate.backend.registry import Registry
from seatgate.config import Settings
from seatgate.observe.log import Log
from seatgate.observe.observer import Observer
from seatgate.relay.audit import Audit
from seatgate.relay.proxy import Relay
from seatgate.relay.reuse import Reuse
from seatgate.relay.sender import Sender
from seatgate.scheduling.count_limiter import CountLimiter
from seatgate.scheduling.dispatcher import Dispatcher


class Services:
    def __init__(self, settings: Settings, log: Log) -> None:
        self.settings = settings
        self.log = log
        self.keyring = Keyring(settings)
        self.quotas = Quotas()
        self.in_flight = InFlightLimiter(settings.max_requests, settings.max_buffered_mib << 20)
        self.count_limiter = CountLimiter()
        self.registry = Registry(settings, log.notify)
        self.sender = Sender(settings.upstream_seconds)
        self.dispatcher = Dispatcher(self.registry, self.sender.send, settings, log.notify)
        self.audit = Audit(self.registry.tokenize, log.notify)
        reuse = Reuse(self.sender.prompts_in_flight, self.registry.tokenize, self.joiner_id)
        self.relays = {
            replica.config: Relay(replica, settings.upstream_seconds, reuse.ids_json)
            for replica in self.registry.replicas
            if replica.config.relay_port
        }
        self.reports = Reports(
            settings,
            self.keyring,
            self.in_flight,
            self.count_limiter,
            self.registry,
            self.dispatcher,
            self.audit,
            self.relays,
        )
        self.observer = Observer(log, self.reports.snapshot)

    def joiner_id(self) -> int | None:
        """None while prompts must be counted whole."""
        return self.registry.joiner_id() if self.audit.trusted else None
