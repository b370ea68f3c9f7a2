"""The route table. A route needs a key unless it says OPEN. /openapi.json is derived from it."""

import re
from urllib.parse import parse_qs

from seatgate.app.context import OPEN, RequestContext, Route
from seatgate.app.openapi import describe
from seatgate.app.pipeline import count_only, decide
from seatgate.backend.fleet import no_replica
from seatgate.config import Settings
from seatgate.errors import Refusal
from seatgate.observe import metrics, page
from seatgate.observe.windows import KEPT_WINDOWS
from seatgate.web.messages import Reply, json_reply
from seatgate.wire.decide import read_decide, read_shared, route_for
from seatgate.wire.systemone import Json, ParsedRequest, read_systemone


def _read_decide(body: Json, _: Settings) -> ParsedRequest:
    return read_decide(body)


def _read_shared(body: Json, settings: Settings) -> ParsedRequest:
    return read_shared(body, settings.max_decisions)


def _read_systemone(body: Json, _: Settings) -> ParsedRequest:
    return read_systemone(body)


def _read_any(body: Json, settings: Settings) -> ParsedRequest:
    readers = {"/decide": _read_decide, "/decide/shared": _read_shared}
    return readers.get(route_for(body), _read_systemone)(body, settings)


def _live(_: RequestContext) -> Reply:
    return json_reply({"status": "ok"})


def _models(context: RequestContext) -> Reply:
    """`data` is the shim's own list; `models` is the same as the official SDK reads it."""
    fleet = context.services.registry.state
    model = fleet.model
    if model is None or not fleet.models:
        raise no_replica()
    entry = {
        "name": model.renderer.served_model,
        "description": f"{model.name}, revision {model.revision}",
        "release_date": model.renderer.file_date,
    }
    return json_reply(model.shim_models | {"models": [entry]})


def _health(context: RequestContext) -> Reply:
    health = context.services.reports.health()
    return json_reply(health, 200 if health["status"] == "ok" else 503)


def _stats(context: RequestContext) -> Reply:
    windows = parse_qs(context.request.query, keep_blank_values=True).get(
        "windows", [str(KEPT_WINDOWS)]
    )
    if len(windows) > 1 or not re.fullmatch(r"[0-9]{1,9}", windows[0]):
        raise Refusal(
            "bad_request", "windows must be one whole number: how many of the latest to return"
        )
    return json_reply(
        {"health": context.services.reports.health()}
        | context.services.observer.stats(int(windows[0]))
    )


def _metrics(context: RequestContext) -> Reply:
    return Reply(200, context.services.observer.metrics().encode(), metrics.CONTENT_TYPE)


def _page(_: RequestContext) -> Reply:
    html, headers = page.load()
    return Reply(200, html, "text/html; charset=utf-8", dict(headers))


def _openapi(_: RequestContext) -> Reply:
    return json_reply(describe(ROUTES))


ROUTES = {
    "/decide": Route(
        "POST", "decide", decide, "One decision", "DecideRequest", "DecideReply", _read_decide
    ),
    "/decide/shared": Route(
        "POST",
        "decide",
        decide,
        "Decisions on one state",
        "SharedRequest",
        "SharedReply",
        _read_shared,
    ),
    "/v1/systemone": Route(
        "POST", "decide", decide, "Questions on one state", "Questions", "Answers", _read_systemone
    ),
    "/api/alpha/decisions": Route(
        "POST",
        "decide",
        decide,
        "The same as /v1/systemone",
        "Questions",
        "Answers",
        _read_systemone,
    ),
    "/v1/count": Route(
        "POST",
        "decide",
        count_only,
        "The verdict and counts, with no model call",
        "AnyRequest",
        "Count",
        _read_any,
    ),
    "/v1/models": Route("GET", "decide", _models, "The model that is served", gives="Models"),
    "/health": Route(
        "GET", OPEN, _health, "Whether a replica is in service, and the cap", gives="Health"
    ),
    "/health/live": Route("GET", OPEN, _live, "The process serves", gives="Live"),
    "/stats": Route("GET", "monitor", _stats, "Figures by role, key and second", gives="Stats"),
    "/metrics": Route("GET", "monitor", _metrics, "Prometheus metrics"),
    "/ui": Route("GET", OPEN, _page, "The operator's page, which holds no data and asks for a key"),
    "/openapi.json": Route("GET", OPEN, _openapi, "This API as OpenAPI 3.1", gives="OpenApi"),
}
