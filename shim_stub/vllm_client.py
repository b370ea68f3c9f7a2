"""The stub shim's side of the conversation with vLLM, real or stub."""

import json
import math
import socket
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from shim_stub.renderer import Unprocessable, UpstreamError

TIMEOUT_SECONDS = 180
LABELS_PER_COMPLETION = 128  # the most `logprob_token_ids` that vLLM 0.30 takes


class VllmClient:
    def __init__(self, url: str, model: str) -> None:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError(f"vLLM's URL must look like http://127.0.0.1:8000, not {url!r}")
        self.url = f"http://{parts.netloc}"
        self._address = (parts.hostname, parts.port or 80)
        self._model = model
        self._lock = threading.Lock()
        self._idle: list[HTTPConnection] = []
        self._busy: set[HTTPConnection] = set()
        self._closed = False

    def model_card(self) -> dict[str, Any]:
        """Our model's entry in /v1/models."""
        match self._exchange("/v1/models"):
            case 200, {"data": list(cards)}:
                for card in cards:
                    if isinstance(card, dict) and card.get("id") == self._model:
                        return card
        raise UpstreamError(f"{self._model!r} is not among the models of vLLM at {self.url}", 503)

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = self._post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
        return ids

    def detokenize(self, ids: list[int]) -> str:
        text: str = self._post("/detokenize", tokens=ids)["prompt"]
        return text

    def read_labels(self, fields: dict[str, Any], label_ids: list[int]) -> tuple[list[float], int]:
        """Each label's log-probability as the next token, and the length of the prompt.

        `fields` holds a `prompt`, or `messages` whose last one is to be continued.
        """
        read = self._read_chat if "messages" in fields else self._read_text
        logprobs: list[float] = []
        for start in range(0, len(label_ids), LABELS_PER_COMPLETION):
            ids = label_ids[start : start + LABELS_PER_COMPLETION]
            wanted = {
                "temperature": 0.0,
                "logprob_token_ids": ids,
                "return_tokens_as_token_ids": True,
                "add_special_tokens": False,
            }
            try:
                top, usage = read(fields | wanted)
                logprobs += [float(top[f"token_id:{token}"]) for token in ids]
            except (LookupError, TypeError) as error:
                raise UpstreamError(
                    f"vLLM's completion lacks a label's log-probability: {error!r}"
                ) from error
        if not all(map(math.isfinite, logprobs)):
            raise UpstreamError("vLLM's completion holds a log-probability that is not finite")
        return logprobs, (usage or {}).get("prompt_tokens") or 0

    def _read_text(self, fields: dict[str, Any]) -> tuple[dict[str, float], Any]:
        count = len(fields["logprob_token_ids"])
        reply = self._post("/v1/completions", **fields, max_tokens=1, logprobs=count)
        return reply["choices"][0]["logprobs"]["top_logprobs"][0], reply.get("usage")

    def _read_chat(self, fields: dict[str, Any]) -> tuple[dict[str, float], Any]:
        reply = self._post(
            "/v1/chat/completions",
            **fields,
            max_completion_tokens=1,
            logprobs=True,
            add_generation_prompt=False,
            continue_final_message=True,
            chat_template_kwargs={"enable_thinking": False},
        )
        entries = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {entry["token"]: entry["logprob"] for entry in entries}, reply.get("usage")

    def close(self) -> None:
        """Cuts calls in progress too, so that no thread outlives the shim."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()
            for connection in self._busy:
                if sock := connection.sock:
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_RDWR)

    def _post(self, path: str, **fields: Any) -> dict[str, Any]:
        status, reply = self._exchange(path, json.dumps({"model": self._model, **fields}).encode())
        if status == 200 and isinstance(reply, dict):
            return reply
        problem = f"vLLM answered {path} with {status}: {json.dumps(reply)[:500]}"
        if status == 400:
            raise Unprocessable(problem)
        raise UpstreamError(problem, status if status in (401, 403, 429) else 502)

    def _exchange(self, path: str, body: bytes | None = None) -> tuple[int, Any]:
        try:
            try:
                status, raw = self._attempt(path, body, reuse=True)
            except (OSError, HTTPException):  # the vendor's shim also repeats any failed call once
                status, raw = self._attempt(path, body, reuse=False)
        except (OSError, HTTPException) as error:
            raise UpstreamError(f"vLLM at {self.url} is unreachable: {error!r}") from error
        try:
            return status, json.loads(raw)
        except ValueError:
            return status, raw.decode(errors="replace")

    def _attempt(self, path: str, body: bytes | None, *, reuse: bool) -> tuple[int, bytes]:
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("the shim has stopped")
            if reuse and self._idle:
                connection = self._idle.pop()
            else:
                connection = HTTPConnection(*self._address, TIMEOUT_SECONDS)
            self._busy.add(connection)
        reusable = False
        try:
            connection.request(
                "POST" if body else "GET", path, body, {"Content-Type": "application/json"}
            )
            if self._closed:  # `close` came while this one had no socket yet
                raise ConnectionAbortedError("the shim has stopped")
            response = connection.getresponse()
            raw = response.read()
            reusable = True
            return response.status, raw
        finally:
            with self._lock:
                self._busy.remove(connection)
                if reusable and not self._closed:
                    self._idle.append(connection)
                else:
                    connection.close()
