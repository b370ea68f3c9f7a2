"""The route table. A route needs a key unless it says OPEN. /openapi.json is derived from it."""

import re
import time
from urllib.parse import parse_qs

from seatgate.access.usage_report import all_usage, own_usage
from seatgate.app.context import ANY_KEY, OPEN, Reader, RequestContext, Route
from seatgate.app.openapi import describe
from seatgate.app.pipeline import count_only, decide
from seatgate.backend.fleet import no_replica
from seatgate.config import Settings
from seatgate.errors import Refusal
from seatgate.observe import metrics, page
from seatgate.observe.windows import KEPT_WINDOWS
from seatgate.web.messages import Reply, json_reply
from seatgate.wire.decide import read_decide, read_shared, route_for
from seatgate.wire.json_text import Json
from seatgate.wire.openai import read_decisions
from seatgate.wire.request import ParsedRequest
from seatgate.wire.systemone import read_systemone


def _read_decide(body: Json, _: Settings) -> ParsedRequest:
    return read_decide(body)


def _read_shared(body: Json, settings: Settings) -> ParsedRequest:
    return read_shared(body, settings.max_decisions)


def _read_systemone(body: Json, _: Settings) -> ParsedRequest:
    return read_systemone(body)


def _read_openai(body: Json, _: Settings) -> ParsedRequest:
    return read_decisions(body)


def _read_any(body: Json, settings: Settings) -> ParsedRequest:
    reader = ROUTES[route_for(body)].reader
    assert reader is not None
    return reader(body, settings)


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


def _own_usage(context: RequestContext) -> Reply:
    assert context.key is not None
    return json_reply(own_usage(context.services.usage, context.key, time.time()))


def _all_usage(context: RequestContext) -> Reply:
    services = context.services
    return json_reply(all_usage(services.usage, services.keyring.keys, time.time()))


def _health(context: RequestContext) -> Reply:
    health = context.services.reports.health()
    return json_reply(health, 200 if health["status"] == "ok" else 503)


def _live(_: RequestContext) -> Reply:
    return json_reply({"status": "ok"})


def _stats(context: RequestContext) -> Reply:
    query = parse_qs(context.request.query, keep_blank_values=True)
    windows = query.get("windows", [str(KEPT_WINDOWS)])
    if len(windows) > 1 or not re.fullmatch(r"[0-9]{1,9}", windows[0]):
        remedy = "say how many of the latest to return"
        raise Refusal("bad_request", "windows must be one whole number", remedy)
    stats = context.services.observer.stats(int(windows[0]))
    return json_reply({"health": context.services.reports.health()} | stats)


def _requests(context: RequestContext) -> Reply:
    return json_reply(context.services.observer.find_requests(parse_qs(context.request.query)))


def _metrics(context: RequestContext) -> Reply:
    return Reply(200, context.services.observer.metrics().encode(), metrics.CONTENT_TYPE)


def _page(_: RequestContext) -> Reply:
    html, headers = page.load()
    return Reply(200, html, "text/html; charset=utf-8", dict(headers))


def _to_the_page(context: RequestContext) -> Reply:
    """The address is relative, so that it also works under a proxy's prefix."""
    location = "ui" if context.request.path == "/" else "../ui"
    return Reply(302, b"", "text/plain", {"Location": location})


def _openapi(_: RequestContext) -> Reply:
    return json_reply(describe(ROUTES))


def _decision(description: str, takes: str, gives: str, reader: Reader) -> Route:
    return Route("POST", "decide", decide, description, takes, gives, reader)


ROUTES: dict[str, Route] = {
    "/decide": _decision("One decision", "DecideRequest", "DecideReply", _read_decide),
    "/decide/shared": _decision(
        "Decisions on one state", "SharedRequest", "SharedReply", _read_shared
    ),
    "/v1/systemone": _decision("Questions on one state", "Questions", "Answers", _read_systemone),
    "/api/alpha/decisions": _decision(
        "The same as /v1/systemone", "Questions", "Answers", _read_systemone
    ),
    "/v1/decisions": _decision(
        "Questions in the shape of OpenAI's API", "OpenAiRequest", "OpenAiReply", _read_openai
    ),
    "/v1/count": Route(
        "POST", "decide", count_only, "Counts, with no model call", "AnyRequest", "Count", _read_any
    ),
    "/v1/models": Route("GET", "decide", _models, "The model that is served", gives="Models"),
    "/v1/usage": Route("GET", ANY_KEY, _own_usage, "This key's limits and usage", gives="Usage"),
    "/usage": Route("GET", "monitor", _all_usage, "Every key's limits and usage", gives="Usage"),
    "/health": Route("GET", OPEN, _health, "Whether a replica is in service", gives="Health"),
    "/health/live": Route("GET", OPEN, _live, "The process serves", gives="Live"),
    "/stats": Route("GET", "monitor", _stats, "Figures by role, key and second", gives="Stats"),
    "/stats/requests": Route(
        "GET", "monitor", _requests, "Recent requests, by id, key or reason", gives="Requests"
    ),
    "/metrics": Route("GET", "monitor", _metrics, "Prometheus metrics"),
    "/ui": Route("GET", OPEN, _page, "The operator's page, which holds no data and asks for a key"),
    "/ui/": Route("GET", OPEN, _to_the_page, "Redirects to /ui"),
    "/": Route("GET", OPEN, _to_the_page, "Redirects to /ui"),
    "/openapi.json": Route("GET", OPEN, _openapi, "This API as OpenAPI 3.1", gives="OpenApi"),
}
