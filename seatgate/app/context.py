"""What a route is, and what its handler is given."""

from collections.abc import Callable
from dataclasses import dataclass

from seatgate.access.keyfile import Key
from seatgate.app.services import Services
from seatgate.config import Settings
from seatgate.record import Record
from seatgate.web.messages import Reply, Request
from seatgate.wire.json_text import Json
from seatgate.wire.request import ParsedRequest

OPEN = "open"  # the scope of a route that needs no key
ANY_KEY = "any"  # and of one that every valid key may use

Reader = Callable[[Json, Settings], ParsedRequest]


@dataclass(frozen=True)
class Route:
    method: str
    scope: str
    handler: Callable[["RequestContext"], Reply]
    description: str
    takes: str | None = None  # this and the next name schemas in wire/schemas.py
    gives: str | None = None
    reader: Reader | None = None  # turns the body into a state and questions

    @property
    def routine(self) -> bool:
        """Probes, scrapes and the page's polling would drown the log and skew the figures."""
        return self.scope != "decide"


@dataclass
class RequestContext:
    services: Services
    route: Route
    request: Request
    record: Record
    key: Key | None  # None on an open route
