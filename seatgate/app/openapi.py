"""The route table as an OpenAPI 3.1 document."""

import re
from collections import defaultdict
from collections.abc import Mapping

from seatgate import __version__
from seatgate.access.keyfile import SCOPES
from seatgate.app.context import Route
from seatgate.errors import REASONS
from seatgate.observe.windows import KEPT_WINDOWS
from seatgate.scheduling.caller import TIMEOUT
from seatgate.web.framing import ENCODINGS
from seatgate.wire.decode import MAX_BODY_BYTES, MAX_DEPTH
from seatgate.wire.schemas import COUNT, TEXT, ref, schemas
from seatgate.wire.systemone import Json

# Where each refusal can occur. Any other reason belongs to every route that takes a body.
_OF_NO_OPERATION = {"not_found", "method_not_allowed"}
_ANYWHERE = {
    "bad_request",
    "slow_sender",
    "expectation_failed",
    "head_too_large",
    "internal_error",
    "seat_full",
}
_WITH_A_KEY = {"authentication_error", "permission_error"}
_AFTER_THE_COUNT = {
    *("max_tokens_exceeded", "token_quota", "shutting_down", "answer_withheld"),
    *("upstream_error", "upstream_unavailable", "upstream_timeout"),
}
_TEXT_TYPES = {"/metrics": "text/plain", "/ui": "text/html"}


def describe(routes: Mapping[str, Route]) -> Json:
    about = (
        "Every request is read whole or refused with the count. HEAD works wherever GET does. "
        "Any other method gets 405 and an unknown path 404, both with an Error."
    )
    bearer = {
        "type": "http",
        "scheme": "bearer",
        "description": f"A key's token. Scopes: {', '.join(SCOPES)}.",
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "seatgate", "version": __version__, "description": about},
        "paths": {
            path: {route.method.lower(): _operation(path, route)} for path, route in routes.items()
        },
        "components": {"schemas": schemas(), "securitySchemes": {"key": bearer}},
    }


def _operation(path: str, route: Route) -> Json:
    content = _json(ref(route.gives)) if route.gives else {_TEXT_TYPES[path]: {"schema": TEXT}}
    responses = {"200": _response("Success", content)}
    for status, reasons in _refusals(route).items():
        responses[str(status)] = _response(
            ", ".join(reasons), _json(ref("Error")), retry=status in (429, 503)
        )
    about_id = (
        "Echoed and logged if it is 1 to 128 letters, digits or ._:- characters; "
        "otherwise a new id is made."
    )
    parameters = [_parameter("X-Request-Id", "header", TEXT, about_id)]
    operation: Json = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", path)]),
        "summary": route.description,
        "security": [{"key": [route.scope]}] if route.scope in SCOPES else [],
        "parameters": parameters,
        "responses": responses,
    }
    if route.takes:
        seconds = TEXT | {"pattern": f"^{TIMEOUT.pattern}$"}
        parameters.append(
            _parameter("X-Request-Timeout", "header", seconds, "Seconds until a 504, such as 2.5.")
        )
        limits = (
            f"At most {MAX_BODY_BYTES >> 20} MiB and {MAX_DEPTH} levels deep, "
            "with no name twice in an object. "
            f"Content-Encoding may be {' or '.join(ENCODINGS)}."
        )
        operation["requestBody"] = {
            "required": True,
            "description": limits,
            "content": _json(ref(route.takes)),
        }
    if route.gives == "Stats":
        windows = COUNT | {"maximum": 999_999_999, "default": KEPT_WINDOWS}
        parameters.append(
            _parameter("windows", "query", windows, "How many of the latest windows to return.")
        )
    if route.gives == "Health":  # the report itself is the 503, and it has no Retry-After
        either = _json({"anyOf": [ref("Health"), ref("Error")]})
        responses["503"] = _response("No replica is in service, or seat_full", either)
    return operation


def _refusals(route: Route) -> dict[int, list[str]]:
    possible = set(REASONS) - _OF_NO_OPERATION if route.takes else _ANYWHERE | _WITH_A_KEY
    if route.scope not in SCOPES:
        possible -= _WITH_A_KEY
    if route.gives == "Count":
        possible -= _AFTER_THE_COUNT
    if route.gives == "Models":
        possible.add("no_replica")
    by_status = defaultdict(list)
    for reason, (status, _) in REASONS.items():
        if reason in possible:
            by_status[status].append(reason)
    return by_status


def _response(description: str, content: Json, *, retry: bool = False) -> Json:
    headers = {"X-Request-Id": TEXT}
    if retry:
        headers |= {"Retry-After": COUNT, "retry-after-ms": COUNT}
    described = {name: {"required": True, "schema": schema} for name, schema in headers.items()}
    return {"description": description, "headers": described, "content": content}


def _parameter(name: str, where: str, schema: Json, description: str) -> Json:
    return {"name": name, "in": where, "description": description, "schema": schema}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
