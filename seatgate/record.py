"""What happened to one request. Every log line and figure derives from this, so it holds no caller's text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seatgate.errors import Outcome

Notify = Callable[[str, str, dict[str, Any]], None]  # (level, event, fields): news that belongs to no request


@dataclass
class Record:
    """Marked while the request is live, and never changed once published. None means that it never happened."""

    id: str
    route: str | None = None
    key: str | None = None
    status: int = 200
    outcome: Outcome = "finished"
    reason: str | None = None
    replica: str | None = None
    questions: int | None = None
    calls: int | None = None
    joined_calls: int | None = None
    max_prompt_tokens: int | None = None
    total_tokens: int | None = None  # this and the next two are summed over the calls
    shared_head_tokens: int | None = None
    reported_tokens: int | None = None
    count_ms: float | None = None
    queue_ms: float | None = None
    model_ms: float | None = None
    total_ms: float = 0.0
    time: float = 0.0  # Unix time of the end

    def phases(self) -> dict[str, float]:
        """Milliseconds of each phase that happened."""
        spent = {"count": self.count_ms, "queue": self.queue_ms, "model": self.model_ms}
        return {phase: ms for phase, ms in spent.items() if ms is not None}

    def fields(self) -> dict[str, Any]:
        return vars(self)


def milliseconds(start: float, end: float) -> float:
    return round((end - start) * 1000, 3)
