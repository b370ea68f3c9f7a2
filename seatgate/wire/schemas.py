"""JSON Schemas of requests and replies. Either may have members that are not listed here."""

from seatgate.errors import REASONS
from seatgate.wire.decide import MAX_OPTIONS, MIN_OPTIONS
from seatgate.wire.systemone import EFFORT_TIERS, MAX_QUESTIONS, UNCOUNTABLE_FIELDS, Json

TEXT: Json = {"type": "string"}
COUNT: Json = {"type": "integer", "minimum": 0}
_NUMBER: Json = {"type": "number"}
_FLAG: Json = {"type": "boolean"}
_OBJECT: Json = {"type": "object"}
_CONTENT: Json = {"type": ["string", "object", "array"]}
_CONTENT_OR_NULL: Json = {"type": ["string", "object", "array", "null"]}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def schemas() -> dict[str, Json]:
    return _requests() | _answers() | _reports()


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(items: Json, **rules: object) -> Json:
    return {"type": "array", "items": items, **rules}


def _map(values: Json, **rules: object) -> Json:
    return {"type": "object", "additionalProperties": values, **rules}


def _said(schema: Json, description: str) -> Json:
    return schema | {"description": description}


def _requests() -> dict[str, Json]:
    orderings = {"enum": ["none", None]}
    tier = {"enum": [*EFFORT_TIERS, None]}
    options = _list(
        _object({"id": TEXT, "description": TEXT}), minItems=MIN_OPTIONS, maxItems=MAX_OPTIONS
    )
    decision = {
        "id": TEXT,
        "question": TEXT,
        "options": _said(options | {"uniqueItems": True}, "Ids must differ."),
    }
    decisions = _said(
        _list(ref("Decision"), minItems=1), "At most the max_decisions that /health gives."
    )
    state = {"state": ref("State")}
    example_state = {"state": "The checkout page returns an error."}
    example_options = [
        {"id": "web", "description": "the shop's pages"},
        {"id": "billing", "description": "money"},
    ]
    example_decision = {
        "id": "team",
        "question": "Which team takes this?",
        "options": example_options,
    }
    example_questions = {"urgent": {"type": "noul", "instructions": "Is this urgent?"}}

    def request(required: Json, example: Json, **optional: Json) -> Json:
        schema = _object(state | required, orderings=orderings, **optional) | {
            "examples": [example_state | example]
        }
        return _said(
            schema, f"Refused, as they cannot be counted: {', '.join(UNCOUNTABLE_FIELDS)}."
        )

    return {
        "State": {
            "type": ["string", "object", "array", "number", "boolean"],
            "description": "The record; no images.",
        },
        "Decision": _object(decision, orderings=orderings),
        "Question": {
            "description": "No text in a question may hold a marker shaped <|name|>. "
            "The shim limits the options.",
            "oneOf": [
                _object(
                    {"criteria": _map(_CONTENT_OR_NULL, minProperties=1)},
                    type={"const": "choice"},
                    instructions=_CONTENT,
                ),
                _object(
                    {"type": {"const": "score"}, "criteria": _list(_CONTENT, minItems=1)},
                    instructions=_CONTENT,
                ),
                _object(
                    {"type": {"const": "noul"}},
                    instructions=_CONTENT,
                    criteria={
                        "type": ["object", "null"],
                        "properties": dict.fromkeys(("true", "false"), _CONTENT),
                    },
                ),
            ],
        },
        "DecideRequest": request(decision, example_decision),
        "SharedRequest": request({"decisions": decisions}, {"decisions": [example_decision]}),
        "Questions": request(
            {"questions": _map(ref("Question"), minProperties=1, maxProperties=MAX_QUESTIONS)},
            {"questions": example_questions},
            model=_said(TEXT, "Ignored: the gateway serves one model."),
            effort={"anyOf": [tier, _object({}, tier=tier)]},
            attention_mode={"type": ["string", "null"]},
        ),
        "AnyRequest": {"anyOf": [ref("Questions"), ref("DecideRequest"), ref("SharedRequest")]},
    }


def _answers() -> dict[str, Json]:
    sizes = {"max_prompt_tokens": COUNT, "shim_accounted_total": COUNT}
    counts = sizes | {
        "cap": COUNT,
        "lower_bound": _said(_FLAG, "Counting stopped early, past the cap."),
        "escaped_markers": COUNT,
        "calls": _list(_object(sizes | {"shared_head_tokens": COUNT})),
    }
    admission = {"_admission": ref("Admission")}
    spread = {"probabilities": _map(_NUMBER), "confidence": _NUMBER}
    result = {
        "id": TEXT,
        "option_ids": _list(TEXT),
        "probabilities": _said(_list(_NUMBER), "In the order of option_ids."),
        "top": TEXT,
        "confidence": _NUMBER,
        "calibration": _said({}, "The shim's, or null."),
        "native": ref("Answer"),
        "input_tokens": COUNT,
        "model": ref("Model"),
        "call": _object({"index": COUNT, "field": TEXT, "questions": COUNT}),
    }
    seconds = {"total_seconds": _NUMBER}
    timing = _object(
        seconds | {"calls": COUNT, "questions_per_call": _list(COUNT), "input_tokens": _list(COUNT)}
    )
    usage = _object({"input_tokens": COUNT}, output_tokens=COUNT)
    problem = _object(
        {"loc": _list({"type": ["string", "integer"]}), "msg": TEXT, "type": ref("Reason")}
    )
    detail = {"oneOf": [_object({"error_type": ref("Reason"), "message": TEXT}), _list(problem)]}
    return {
        "Admission": _said(
            _object(counts), "The cap applies to each call; the first two figures are the highest."
        ),
        "Answer": {
            "oneOf": [
                _object({"type": {"const": "choice"}, "choice": TEXT} | spread),
                _object({"type": {"const": "score"}, "score": _NUMBER, "legend": _OBJECT} | spread),
                _object(
                    {"type": {"const": "noul"}, "noul": _said(_NUMBER, "The probability of yes.")}
                ),
            ]
        },
        "Answers": _object(
            {"model": TEXT, "answers": _map(ref("Answer")), "usage": usage} | admission
        ),
        "Result": _object(result),
        "DecideReply": {"allOf": [ref("Result"), _object(seconds | admission)]},
        "SharedReply": _object({"results": _list(ref("Result")), "timing": timing} | admission),
        "Count": {"allOf": [ref("Admission"), _object({"admitted": _FLAG})]},
        "Reason": {"enum": list(REASONS)},
        "Error": _object(
            {"error": TEXT, "detail": detail},
            **counts,
            reported_tokens={"type": ["integer", "null"]},
        ),
    }


def _reports() -> dict[str, Json]:
    health = {
        "status": {"enum": ["ok", "unavailable"]},
        "model": ref("Model"),
        "cap_tokens": COUNT,
        "admission": TEXT,
        "endpoints": _list(TEXT),
        "max_decisions": COUNT,
        "max_questions_per_call": COUNT,
        "orderings": _list(TEXT),
        "counting": {"enum": ["seam", "whole", None]},
        "replicas": _list(
            _object({"name": TEXT, "healthy": _FLAG, "trouble": {"type": ["string", "null"]}})
        ),
        "warnings": _list(TEXT),
    }
    stats = (
        {"health": ref("Health"), "version": TEXT, "time": _NUMBER, "uptime_seconds": _NUMBER}
        | dict.fromkeys(("gateway", "tokenizer"), _OBJECT)
        | dict.fromkeys(("replicas", "keys"), _map(_OBJECT))
        | dict.fromkeys(("refusals", "slowest", "windows"), _list(_OBJECT))
    )
    listed = _object({"name": TEXT, "description": TEXT, "release_date": TEXT | {"format": "date"}})
    return {
        "Model": _object({"name": TEXT, "source": TEXT, "revision": TEXT}),
        "Models": _object(
            {"data": _list(_object({"id": TEXT})), "models": _list(listed)}, object=TEXT
        ),
        "Health": _object(health, backend=_said(_OBJECT, "The shim's own report."), error=TEXT),
        "Live": _object({"status": {"const": "ok"}}),
        "Stats": _object(stats),
        "OpenApi": _object({"openapi": TEXT, "info": _OBJECT, "paths": _OBJECT}),
    }
