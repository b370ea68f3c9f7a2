"""One half of a stub replica, as a process that a POST to /fault makes sick or well again.

python3 -m benchmarks.faulty vllm PORT TIME_SCALE
python3 -m benchmarks.faulty shim PORT VLLM_URL SERVE_CONFIG
"""

import json
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from shim_stub.server import Reply, Request, Server
from shim_stub.shim import Shim
from shim_stub.vllm import Vllm

_DECIDE = "/v1/systemone"


class FaultyVllm(Vllm):
    def __init__(self, port: int, time_scale: float) -> None:
        super().__init__(port=port, h100=True, time_scale=time_scale, scheduling_policy="priority")
        self._time_scale = time_scale
        self._healed = threading.Event()

    def answer(self, request: Request) -> Reply:
        if request.path != "/fault":
            return super().answer(request)
        match request.body:
            case "frozen":
                self.engine.pause()
            case "slow":
                self.engine.time_scale = 10 * self._time_scale
            case "hung-tokenizer":
                self._healed.clear()
                self.script("/tokenize", times=None, hold=self._healed)
            case None:
                self.clear_faults()
                self._healed.set()
                self.engine.time_scale = self._time_scale
                self.engine.resume()
            case _:
                return Reply(404, "unknown fault")
        return Reply(200, {})


class FaultyShim(Shim):
    def answer(self, request: Request) -> Reply:
        if request.path != "/fault":
            return super().answer(request)
        match request.body:
            case "wrong-bills":
                self.script(_DECIDE, times=None, edit=underbill)
            case "422":
                self.script(_DECIDE, times=None, status=422)
            case "dropped":
                self.script(_DECIDE, times=None, drop=True)
            case None:
                self.clear_faults()
            case _:
                return Reply(404, "unknown fault")
        return Reply(200, {})


def underbill(reply: dict[str, Any]) -> dict[str, Any]:
    """As a shim that has trimmed the state does."""
    if "usage" in reply:
        reply["usage"]["input_tokens"] -= 10
    return reply


def _server(half: str, port: str, *words: str) -> Server:
    if half == "vllm":
        return FaultyVllm(int(port), time_scale=float(words[0]))
    vllm_url, config = words
    settings = json.loads(Path(config).read_bytes())
    return FaultyShim(vllm_url, config=settings, attention_mode="causal", port=int(port))


if __name__ == "__main__":
    with _server(*sys.argv[1:]):
        signal.pause()
