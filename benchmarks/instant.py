"""A shim and a tokenizer in one that do next to no work, to measure a front's own cost.

Usage: PORT MODEL HOLD_SECONDS SLOTS. Each call takes one of SLOTS for HOLD_SECONDS. It counts no
prompt: it claims a second read and a huge bill, the one mismatch that verification accepts.
"""

import asyncio
import json
import re
import sys
import time
from typing import Any

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Instant(asyncio.Protocol):
    def __init__(self, model: str, hold: float, free_at: list[float]) -> None:
        self._model, self._hold, self._free_at = model, hold, free_at
        self._buffer = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head, found, body = self._buffer.partition(b"\r\n\r\n")
        if not found or len(body) < int(length[1] if (length := _LENGTH.search(head)) else 0):
            return
        self._buffer, path = b"", head.split(b" ", 2)[1]
        reply = json.dumps(self._answer(path, json.loads(body or b"{}"))).encode()
        reply = (
            b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
            % (
                len(reply),
                reply,
            )
        )
        if self._hold and path == b"/v1/systemone":
            now = time.monotonic()
            self._free_at.append(done := max(now, self._free_at.pop(0)) + self._hold)
            asyncio.get_running_loop().call_later(done - now, self._transport.write, reply)
        else:
            self._transport.write(reply)

    def _answer(self, path: bytes, body: dict[str, Any]) -> dict[str, Any]:
        if path == b"/tokenize":  # a word is a token, and its length is its id
            ids = [
                1000 + len(word) if word != "\0" else 0
                for word in body["prompt"].replace("<|endoftext|>", " \0 ").split()
            ]
            return {"count": len(ids), "max_model_len": 10**7, "tokens": ids}
        if path == b"/v1/systemone":
            answers = {
                name: {
                    "type": "choice",
                    "choice": "yes",
                    "probabilities": dict.fromkeys(each["criteria"], 0.5),
                }
                for name, each in body["questions"].items()
            }
            return {
                "answers": answers,
                "effort_used": {"reread": True},
                "usage": {"input_tokens": 10**9},
            }
        return {
            "ok": True,
            "model": self._model,
            "data": [{"id": self._model, "max_model_len": 10**7}],
        }


async def serve(port: str, model: str, hold: str, slots: str) -> None:
    free_at = [0.0] * min(int(slots), 4096)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Instant(model, float(hold), free_at), "127.0.0.1", int(port), backlog=1024
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
