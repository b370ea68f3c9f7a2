"""Refusals in the shape that each client can show."""

import json
from collections.abc import Iterable

from seatgate.errors import Refusal
from seatgate.web.messages import Reply, Request

OPENAI_ROUTE = "/v1/decisions"


def refusal_for(refusal: Refusal, request: Request) -> Reply:
    """`error` is a sentence, but the SDKs of OpenAI and OpenRouter read only an object there.

    Both share routes with other clients, so they are also known by their User-Agent.
    """
    body = refusal.body()
    agent = request.headers.get("user-agent", "")
    if request.path == OPENAI_ROUTE or "OpenAI/" in agent:
        body["error"] = {
            "message": str(refusal),
            "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
            "param": ".".join(map(str, refusal.place)) if refusal.place else None,
            "code": refusal.reason,
        }
    elif agent.startswith("speakeasy-sdk/") and "openrouter" in agent:
        body["error"] = {"code": refusal.status, "message": str(refusal)}
    return Reply(refusal.status, json.dumps(body).encode(), headers=dict(refusal.headers()))


def not_found(path: str, routes: Iterable[str]) -> Refusal:
    """SDKs print only `error`, so it names the route that a wrong base URL was meant to reach."""
    meant = _route_meant(path.lower().rstrip("/"), list(routes))
    if meant is None:
        return Refusal("not_found", "not found", "/openapi.json lists the routes", terse=True)
    return Refusal("not_found", "not found", f"the route is {meant}, so check the base URL")


def _route_meant(path: str, routes: list[str]) -> str | None:
    """The route that the path ends with, or else one whose start the path lacks."""
    within = [route for route in routes if path.endswith(route) and not route.endswith("/")]
    if within:
        return max(within, key=len)
    around = [route for route in routes if path and route.endswith(path)]
    return min(around, key=len, default=None)
