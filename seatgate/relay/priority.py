"""Priorities inside vLLM: how one is sent, and an experiment that shows whether they count.

Without `--scheduling-policy priority`, vLLM accepts a priority and ignores it. Nothing that it
serves says which policy is on.
"""

import random
from concurrent.futures import ThreadPoolExecutor

from seatgate.admission.call import to_json
from seatgate.web.client import JSON_HEADERS, Cancel, Client, TransportError

HEADER = "X-Vllm-Priority"  # lower goes first
FIRST = -(2**62)
LAST = 2**62
BACKLOG_STEPS = 32
OVERTAKERS = 4  # each takes at most three steps, so all of them fit well inside the backlog
EXPERIMENT_SECONDS = 60.0
_PLAIN_IDS = range(300, 3000)  # ordinary tokens in any vocabulary


def read_prompts(
    vllm: Client,
    model: str,
    prompts: list[list[int]],
    priority: int,
    seconds: float,
    cancel: Cancel | None = None,
) -> None:
    """Have vLLM read these ids, and throw its answers away. Raises TransportError."""
    body = to_json({"model": model, "prompt": prompts, "max_tokens": 1, "temperature": 0})
    headers = JSON_HEADERS | {HEADER: str(priority)}
    response = vllm.request("POST", "/v1/completions", body, seconds, headers, cancel)
    if response.status != 200:
        raise TransportError(f"answered a completion with status {response.status}")


def honours_priority(vllm: Client, model: str, block_tokens: int) -> bool:
    """Whether urgent prompts overtake a backlog. Takes up to 32 steps; raises TransportError.

    The backlog is cheap: pairs of prompts that share a block, which a hybrid model serves at one
    pair a step. If vLLM serves in order of arrival, urgent prompts sent one after the other cannot
    all end before it does.
    """
    backlog = []
    for _ in range(BACKLOG_STEPS):
        shared = random.choices(_PLAIN_IDS, k=block_tokens)
        backlog += [[*shared, _PLAIN_IDS[0]], [*shared, _PLAIN_IDS[1]]]
    cancel = Cancel()
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(read_prompts, vllm, model, backlog, LAST, EXPERIMENT_SECONDS, cancel)
        try:
            for _ in range(OVERTAKERS):
                read_prompts(vllm, model, [[_PLAIN_IDS[0]]], FIRST, EXPERIMENT_SECONDS)
            if not slow.done():
                return True
            slow.result()
            return False
        finally:
            cancel.cancel()
