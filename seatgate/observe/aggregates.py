"""Everything that is summed from request records. The observer supplies the lock and the clock."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from seatgate.observe.recent import RecentRequests
from seatgate.observe.request_stats import Histogram, RequestStats
from seatgate.observe.windows import Windows, answered_tokens, is_decision
from seatgate.record import Record

ROLE_SAMPLES = 1024
KEY_SAMPLES = 256
MAX_KEYS = 4096


@dataclass
class KeyFigures:
    stats: RequestStats = field(default_factory=lambda: RequestStats(KEY_SAMPLES))
    # By route and outcome.
    requests: Counter[tuple[str | None, str]] = field(default_factory=Counter)
    charged_tokens: int = 0


class Aggregates:
    def __init__(self) -> None:
        self.gateway = RequestStats(ROLE_SAMPLES)
        self.tokenizer = RequestStats(ROLE_SAMPLES)
        self.replicas: dict[str, RequestStats] = defaultdict(lambda: RequestStats(ROLE_SAMPLES))
        # The least recently seen key comes first. None stands for "no valid key".
        self.keys: dict[str | None, KeyFigures] = {}
        self.reasons: Counter[str] = Counter()
        self.phases = {phase: Histogram() for phase in ("count", "queue", "model")}
        self.duration = Histogram()
        self.charged_tokens = 0
        self.joined_calls = 0
        self.retried_calls = 0
        self.windows = Windows()
        self.recent = RecentRequests()

    def add(self, record: Record, uptime: float) -> None:
        outcome = record.outcome
        reason = record.reason
        tokens = answered_tokens(record)
        latency = None
        if is_decision(record):
            latency = record.total_ms
            self.duration.add(latency / 1000)

        self.gateway.add(outcome, reason, latency, tokens, uptime)
        key = self._figures_of(record.key)
        key.stats.add(outcome, reason, latency, tokens, uptime)
        key.requests[record.route, outcome] += 1
        key.charged_tokens += record.charged_tokens
        if record.count_ms is not None:
            counted_tokens = record.total_tokens or 0
            # A count that ended in a refusal was still the tokenizer's success.
            count_outcome = "finished" if counted_tokens else outcome
            self.tokenizer.add(count_outcome, reason, record.count_ms, counted_tokens, uptime)
            self.phases["count"].add(record.count_ms / 1000)
        if record.queue_ms is not None:
            self.phases["queue"].add(record.queue_ms / 1000)
        if record.model_ms is not None:
            self.phases["model"].add(record.model_ms / 1000)
            if record.replica:
                self.replicas[record.replica].add(outcome, reason, record.model_ms, tokens, uptime)

        self.charged_tokens += record.charged_tokens
        self.joined_calls += record.joined_calls or 0
        self.retried_calls += record.retried_calls or 0
        if reason:
            self.reasons[reason] += 1
        self.windows.add(record)
        self.recent.add(record)

    def keep_only_replicas(self, names: Collection[str]) -> None:
        for name in list(self.replicas):
            if name not in names:
                del self.replicas[name]

    def _figures_of(self, key: str | None) -> KeyFigures:
        figures = self.keys.pop(key, None) or KeyFigures()
        self.keys[key] = figures
        if len(self.keys) > MAX_KEYS:
            least_recent = next(iter(self.keys))
            del self.keys[least_recent]
        return figures
