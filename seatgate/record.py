"""What happened to one request. Logs and figures derive from it, so it holds no caller's text."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from seatgate.errors import Outcome, Refusal

# Logs news that belongs to no request. It takes a level, an event and its fields.
Notify = Callable[[str, str, dict[str, Any]], None]


@dataclass
class Record:
    """Filled in while the request is live, and never changed once published.

    None means that it never happened.
    """

    id: str
    route: str | None = None
    key: str | None = None
    address: str | None = None  # the caller's, or that of a proxy in between
    status: int = 200
    outcome: Outcome = "finished"
    reason: str | None = None
    cause: str | None = None  # why it got no answer, in words that are safe to log
    replica: str | None = None
    model_revision: str | None = None
    questions: int | None = None
    calls: int | None = None
    joined_calls: int | None = None
    retried_calls: int | None = None
    max_prompt_tokens: int | None = None
    total_tokens: int | None = None  # this and the next two are summed over the calls
    shared_head_tokens: int | None = None
    reported_tokens: int | None = None
    image_tokens: int | None = None
    charged_tokens: int = 0
    count_ms: float | None = None
    queue_ms: float | None = None
    model_ms: float | None = None
    total_ms: float = 0.0
    time: float = 0.0  # Unix time of the end

    def phases(self) -> dict[str, float]:
        """Milliseconds of each phase that happened."""
        spent = {"count": self.count_ms, "queue": self.queue_ms, "model": self.model_ms}
        return {phase: ms for phase, ms in spent.items() if ms is not None}


def milliseconds(start: float, end: float) -> float:
    return round((end - start) * 1000, 3)


def internal_error(bug: BaseException, notify: Notify) -> Refusal:
    """Log a bug's kind and place, but not its message, which may quote a state."""
    stack = traceback.extract_tb(bug.__traceback__)
    frames = [f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in stack]
    notify("error", "internal_error", {"kind": type(bug).__name__, "at": frames})
    remedy = "give the operator this reply's X-Request-Id"
    return Refusal("internal_error", "the gateway failed", remedy)
