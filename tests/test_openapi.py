import json
import re

from rig import questions

from seatgate.app.openapi import describe
from seatgate.app.routes import OPEN, ROUTES, Route
from seatgate.errors import REASONS

DOCUMENT = describe(ROUTES)
DESCRIBED = {path: ROUTES[path] for path in DOCUMENT["paths"]}
SCHEMAS = DOCUMENT["components"]["schemas"]


def operation(path):
    return DOCUMENT["paths"][path][ROUTES[path].method.lower()]


def reasons(path):
    return {
        name
        for response in operation(path)["responses"].values()
        for name in response["description"].split(", ")
    }


def required(schema):
    if "$ref" in schema:
        return required(SCHEMAS[schema["$ref"].rpartition("/")[2]])
    return set(schema.get("required", ())).union(*map(required, schema.get("allOf", ())))


def test_it_is_served_without_a_key(rig):
    assert rig.get("/openapi.json", key=None).json() == DOCUMENT


def test_a_new_route_is_described_with_its_scope():
    paths = describe({"/new": Route("GET", "monitor", None, "Something new", gives="Live")})[
        "paths"
    ]
    assert list(paths) == ["/new"]
    assert paths["/new"]["get"]["security"] == [{"key": ["monitor"]}]


def test_every_reference_has_a_schema_and_every_schema_is_used():
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(DOCUMENT))) == set(SCHEMAS)


def test_only_closed_routes_ask_for_a_key():
    assert ROUTES.keys() - DESCRIBED.keys() == {"/", "/ui/"}
    for path, route in DESCRIBED.items():
        closed = route.scope != OPEN
        assert (bool(operation(path)["security"]), "401" in operation(path)["responses"]) == (
            closed,
            closed,
        ), path


def test_a_route_lists_only_the_refusals_that_it_can_give():
    assert set(REASONS) - reasons("/decide") == {"not_found", "method_not_allowed"}
    assert "tokenizer_error" in reasons("/v1/count")
    assert not {"max_tokens_exceeded", "upstream_error"} & reasons("/v1/count")
    assert "no_replica" in reasons("/v1/models") - reasons("/stats")
    assert "422" not in operation("/stats")["responses"]


def test_each_route_answers_its_example_as_described(rig):
    for path, route in DESCRIBED.items():
        example = SCHEMAS[route.takes].get("examples", [questions()])[0] if route.takes else None
        response = rig.request(route.method, path, json=example)
        assert response.status_code == 200, path
        schema = operation(path)["responses"]["200"]["content"][
            response.headers["Content-Type"].split(";")[0]
        ]["schema"]
        if route.gives:
            assert required(schema) <= set(response.json()), path


def test_the_timeout_pattern_is_the_rule_in_force(rig):
    [header] = [
        each for each in operation("/v1/count")["parameters"] if each["name"] == "X-Request-Timeout"
    ]
    for seconds in "30", "20.5", "0", "0.00", "-1", "1e3", ".5", "1000000000":
        response = rig.post("/v1/count", questions(), headers={"X-Request-Timeout": seconds})
        assert response.status_code == (
            200 if re.search(header["schema"]["pattern"], seconds) else 400
        ), seconds
