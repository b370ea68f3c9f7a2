"""A stand-in for the vendor's decision shim, over any vLLM.

It keeps the habits that the gateway has to cope with: it trims a long record without saying so,
stays healthy after vLLM dies, tokenizes every prompt a second time for the bill, and works on after
its caller has left.
Unlike that shim, it reads no images.
"""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shim_stub import default_config
from shim_stub.answers import shape_answer
from shim_stub.renderer import (
    BadRequest,
    Contract,
    Unprocessable,
    UpstreamError,
    common_prefix_len,
    render_state,
)
from shim_stub.server import Reply, Request, Server
from shim_stub.vllm_client import VllmClient

QUESTION_THREADS = 64
EFFORT_TIERS = ("fast", "balanced", "thorough")


class Shim(Server):
    def __init__(
        self,
        vllm_url: str,
        *,
        config: Mapping[str, Any] | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        record: bool = False,
    ) -> None:
        self.contract = Contract(default_config() if config is None else config, env={})
        self._vllm = VllmClient(vllm_url, self.contract.model)
        self._pool = ThreadPoolExecutor(QUESTION_THREADS)
        self._check_lock = threading.Lock()
        self._label_ids: list[int] = []
        self._max_model_len: int | None = None
        super().__init__(host, port, record=record)

    def stop(self) -> None:
        super().stop()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._vllm.close()

    def answer(self, request: Request) -> Reply:
        if request.method == "GET" and request.path.startswith("/health"):
            return self._health()
        if request.method == "GET" and request.path.startswith("/v1/models"):
            return Reply(
                200,
                {
                    "object": "list",
                    "data": [{"id": self.contract.model, "readout": "a stub's labels"}],
                },
            )
        if request.method != "POST" or not request.path.startswith(
            ("/v1/systemone", "/api/alpha/decisions")
        ):
            return Reply(404, {"error": "not found"})
        try:
            return Reply(200, self._decide(request.body))
        except UpstreamError as error:
            return Reply(error.status, {"detail": str(error)})
        except BadRequest as error:
            return Reply(400, {"detail": str(error)})
        except Unprocessable as error:
            return Reply(422, {"detail": str(error)})
        except Exception as error:
            # The vendor's shim blames the request for whatever else goes wrong.
            return Reply(422, {"detail": repr(error)})

    def _decide(self, body: Any) -> dict[str, Any]:
        started = time.monotonic()
        questions = _questions(body)
        effort_used = _effort_used(body.get("effort"))
        self._check_vllm_once()
        state = self._trim(render_state(body["state"], self.contract.state_compact))
        rendered = [
            self.contract.question_prompt(state, question, qid)
            for qid, question in questions.items()
        ]
        prompts, names, descriptions, _ = zip(*rendered, strict=True)
        label_ids = [self._label_ids[: len(options)] for options in names]

        if len(prompts) == 1:
            readings, shared = [self._vllm.read_labels(prompts[0], label_ids[0])], 0
        else:
            pending = self._pool.map(self._vllm.read_labels, prompts, label_ids)
            tokenized = self._pool.map(self._vllm.tokenize, prompts)
            readings, shared = list(pending), common_prefix_len(list(tokenized))

        logprobs, lengths = zip(*readings, strict=True)
        return {
            "model": self.contract.model,
            "answers": {
                qid: shape_answer(
                    self.contract, question, names[at], descriptions[at], logprobs[at]
                )
                for at, (qid, question) in enumerate(questions.items())
            },
            "probability_source": "native",
            "effort_used": effort_used,
            "usage": {
                "input_tokens": sum(lengths) - shared * (len(lengths) - 1),
                "output_tokens": 0,
                "latency_ms": round((time.monotonic() - started) * 1000, 1),
            },
        }

    def _trim(self, state: str) -> str:
        limit = self.contract.max_state_tokens
        may_be_over = 0 < limit < len(state.encode(errors="ignore"))
        if may_be_over and len(ids := self._vllm.tokenize(state)) > limit:
            kept = limit // 2
            return "\n...\n".join(map(self._vllm.detokenize, (ids[:kept], ids[-kept:])))
        return state

    def _check_vllm_once(self) -> None:
        """Learns the labels' token ids. Once that has worked, vLLM is taken to be well for ever."""
        with self._check_lock:
            if self._label_ids:
                return
            self._max_model_len = self._vllm.model_card().get("max_model_len")
            # A blank starts a new piece, so one text checks all the labels.
            prefill, labels = self.contract.prefill, self.contract.labels
            ids = self._vllm.tokenize(" ".join([prefill, *labels]))[
                len(self._vllm.tokenize(prefill)) :
            ]
            if not len(ids) == len(set(ids)) == len(labels):
                raise UpstreamError(
                    "under vLLM's tokenizer, not every label is a single token of its own", 503
                )
            self._label_ids = ids

    def _health(self) -> Reply:
        problem = {}
        try:
            self._check_vllm_once()
        except (UpstreamError, Unprocessable) as error:
            problem = {"error": str(error)}
        report = {
            "ok": not problem,
            "model": self.contract.model,
            "shim": "h2o-lightning-shim",
            "backend": f"vllm {self._vllm.url}",
            "layout": "plain",
            "chat_template": True,
            "state_compact": self.contract.state_compact,
            "prefill": self.contract.prefill,
            "max_state_tokens": self.contract.max_state_tokens,
            "noul_floor": {"value": self.contract.noul_floor, "source": "serve_config.json"},
            "temperature_by_type": dict(self.contract.temperature_by_type),
            "temperature_source": "serve_config.json",
            "max_options": len(self.contract.labels),
            "vllm_max_model_len": self._max_model_len,
        }
        return Reply(503 if problem else 200, report | problem)


def _questions(body: Any) -> dict[str, dict[str, Any]]:
    match body:
        case {"state": _, "questions": dict(questions)} if all(
            isinstance(q, dict) for q in questions.values()
        ):
            if not questions:
                raise BadRequest("`questions` is empty")
            return questions
    raise Unprocessable(
        "the body must be JSON with a `state`, and `questions` as an object of objects"
    )


def _effort_used(effort: Any) -> dict[str, Any]:
    if not isinstance(effort, str | dict | None):
        raise Unprocessable("`effort` must be a string or an object")
    tier = effort.get("tier") if isinstance(effort, dict) else effort
    used = {"tier": "fast", "passes_per_decision": 1}
    if tier in (None, "fast"):
        return used
    if tier not in EFFORT_TIERS:
        raise BadRequest(f"unknown effort tier {tier!r}; use {', '.join(EFFORT_TIERS)}")
    return used | {"requested": tier, "note": "every tier runs the same single pass"}
