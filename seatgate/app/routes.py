"""The route table. A route is closed unless it says OPEN here, and /openapi.json is derived from it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from urllib.parse import parse_qs

from seatgate.app.pipeline import RequestContext, count_only, decide, handle
from seatgate.app.services import Services
from seatgate.errors import Refusal
from seatgate.observe import metrics, page
from seatgate.observe.windows import KEPT_WINDOWS
from seatgate.record import Record
from seatgate.web.messages import Reply, Request, json_reply
from seatgate.wire.decide import read_decide, read_shared, route_for
from seatgate.wire.systemone import Json, ParsedRequest, read_systemone

OPEN = "open"


@dataclass(frozen=True)
class Route:
    method: str
    scope: str
    handler: Callable[[RequestContext], Reply]
    description: str
    takes: str | None = None  # this and the next name schemas in wire/schemas.py
    gives: str | None = None

    @property
    def routine(self) -> bool:
        """Probes, scrapes and the page's polling would drown the log and skew the figures."""
        return self.scope != "decide"


def _read(visit: RequestContext, route: str, body: Json) -> ParsedRequest:
    if route == "/decide/shared":
        return read_shared(body, visit.seat.settings.max_decisions)
    return read_decide(body) if route == "/decide" else read_systemone(body)


def _decide(visit: RequestContext) -> Reply:
    return decide(visit, partial(_read, visit, visit.request.path))


def _count(visit: RequestContext) -> Reply:
    return count_only(visit, lambda body: _read(visit, route_for(body), body))


def _models(visit: RequestContext) -> Reply:
    """`data` is the shim's own list; `models` is the same in the form that the official SDK reads."""
    listing, model = visit.seat.fleet.ready().report, visit.seat.renderer
    assert listing is not None
    description = f"{model.model['name']}, revision {model.model['revision']}"
    entry = {
        "name": model.served_model,
        "description": description,
        "release_date": model.file_date,
    }
    return json_reply(listing.models | {"models": [entry]})


def _health(visit: RequestContext) -> Reply:
    health = visit.seat.health()
    return json_reply(health, 200 if health["status"] == "ok" else 503)


def _stats(visit: RequestContext) -> Reply:
    windows = parse_qs(visit.request.query, keep_blank_values=True).get(
        "windows", [str(KEPT_WINDOWS)]
    )
    if len(windows) > 1 or not re.fullmatch(r"[0-9]{1,9}", windows[0]):
        raise Refusal(
            "bad_request", "windows must be one whole number: how many of the latest to return"
        )
    return json_reply({"health": visit.seat.health()} | visit.seat.observer.stats(int(windows[0])))


def _metrics(visit: RequestContext) -> Reply:
    return Reply(200, visit.seat.observer.metrics().encode(), metrics.CONTENT_TYPE)


def _page(_: RequestContext) -> Reply:
    html, headers = page.load()
    return Reply(200, html, "text/html; charset=utf-8", dict(headers))


def _openapi(_: RequestContext) -> Reply:
    from seatgate.app.openapi import describe

    return json_reply(describe(ROUTES))


ROUTES = {
    "/decide": Route("POST", "decide", _decide, "One decision", "DecideRequest", "DecideReply"),
    "/decide/shared": Route(
        "POST", "decide", _decide, "Decisions on one state", "SharedRequest", "SharedReply"
    ),
    "/v1/systemone": Route(
        "POST", "decide", _decide, "Questions on one state", "Questions", "Answers"
    ),
    "/api/alpha/decisions": Route(
        "POST", "decide", _decide, "The same as /v1/systemone", "Questions", "Answers"
    ),
    "/v1/count": Route(
        "POST",
        "decide",
        _count,
        "The verdict and counts, with no model call",
        "AnyRequest",
        "Count",
    ),
    "/v1/models": Route("GET", "decide", _models, "The model that is served", gives="Models"),
    "/health": Route(
        "GET", OPEN, _health, "Whether a replica is in service, and the cap", gives="Health"
    ),
    "/health/live": Route(
        "GET", OPEN, lambda _: json_reply({"status": "ok"}), "The process serves", gives="Live"
    ),
    "/stats": Route("GET", "monitor", _stats, "Figures by role, key and second", gives="Stats"),
    "/metrics": Route("GET", "monitor", _metrics, "Prometheus metrics"),
    "/ui": Route("GET", OPEN, _page, "The operator's page, which holds no data and asks for a key"),
    "/openapi.json": Route("GET", OPEN, _openapi, "This API as OpenAPI 3.1", gives="OpenApi"),
}


def respond(seat: Services, request: Request) -> Reply:
    route = ROUTES.get(request.path)

    def serve(record: Record) -> Reply:
        visit = RequestContext(seat, request, record)
        record.route = request.path if route else None  # an unknown path is a caller's text
        if route is None or route.scope != OPEN:
            visit.authorize(route.scope if route else None)
        if route is None:
            raise Refusal("not_found", "not found", "/openapi.json lists the routes", terse=True)
        if request.method not in (
            allowed := ("GET", "HEAD") if route.method == "GET" else (route.method,)
        ):
            raise Refusal(
                "method_not_allowed",
                f"use {route.method}",
                extra_headers={"Allow": ", ".join(allowed)},
            )
        return route.handler(visit)

    return handle(
        seat, request.headers.get("x-request-id", ""), serve, routine=bool(route and route.routine)
    )


def refuse(seat: Services, refusal: Refusal) -> Reply:
    """For what never became a request, so that it too is recorded."""

    def serve(_: Record) -> Reply:
        raise refusal

    return handle(seat, "", serve)
