"""Everything that is summed from request records. The observer supplies the lock and the clock."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from seatgate.observe.request_stats import Histogram, RequestStats
from seatgate.observe.windows import KEPT_WINDOWS, Windows
from seatgate.record import Record

ROLE_SAMPLES = 1024
KEY_SAMPLES = 256
MAX_KEYS = 4096
LISTED = 20
LISTED_ALIKE = 5
KEPT_MINUTES = KEPT_WINDOWS // 60


@dataclass
class KeyFigures:
    stats: RequestStats = field(default_factory=lambda: RequestStats(KEY_SAMPLES))
    # By route and outcome.
    requests: Counter[tuple[str | None, str]] = field(default_factory=Counter)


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
        self.joined_calls = 0
        self.windows = Windows()
        self.refusals: deque[Record] = deque(maxlen=LISTED)
        self._slowest_by_minute: deque[tuple[int, list[Record]]] = deque(maxlen=KEPT_MINUTES)

    def add(self, record: Record, uptime: float) -> None:
        outcome = record.outcome
        reason = record.reason
        counted_tokens = record.total_tokens or 0
        answered_tokens = 0
        latency = None
        if outcome == "finished" and counted_tokens:  # a list of models is no decision
            latency = record.total_ms
            self.duration.add(latency / 1000)
            if record.model_ms is not None:
                answered_tokens = counted_tokens

        self.gateway.add(outcome, reason, latency, answered_tokens, uptime)
        self.windows.add(outcome, latency, answered_tokens)
        key = self._figures_of(record.key)
        key.stats.add(outcome, reason, latency, answered_tokens, uptime)
        key.requests[record.route, outcome] += 1
        if record.count_ms is not None:
            # A count that ended in a refusal was still the tokenizer's success.
            count_outcome = "finished" if counted_tokens else outcome
            self.tokenizer.add(count_outcome, reason, record.count_ms, counted_tokens, uptime)
        if record.replica and record.model_ms is not None:
            replica = self.replicas[record.replica]
            replica.add(outcome, reason, record.model_ms, answered_tokens, uptime)

        for phase, ms in record.phases().items():
            self.phases[phase].add(ms / 1000)
        self.joined_calls += record.joined_calls or 0
        if reason:
            self.reasons[reason] += 1
            self._note_refusal(record)
        self._note_if_slow(record, int(uptime // 60))

    def slowest(self, uptime: float) -> list[Record]:
        """Of the last quarter of an hour."""
        too_old = uptime // 60 - KEPT_MINUTES
        records = []
        for minute, listed in self._slowest_by_minute:
            if minute > too_old:
                records += listed
        return sorted(records, key=_slowest_first)[:LISTED]

    def _figures_of(self, key: str | None) -> KeyFigures:
        figures = self.keys.pop(key, None) or KeyFigures()
        self.keys[key] = figures
        if len(self.keys) > MAX_KEYS:
            least_recent = next(iter(self.keys))
            del self.keys[least_recent]
        return figures

    def _note_refusal(self, record: Record) -> None:
        """One key's flood of one refusal must not push every other out of the list."""
        alike = [
            index
            for index, listed in enumerate(self.refusals)
            if listed.key == record.key and listed.reason == record.reason
        ]
        if len(alike) >= LISTED_ALIKE:
            del self.refusals[alike[0]]
        self.refusals.append(record)

    def _note_if_slow(self, record: Record, minute: int) -> None:
        minutes = self._slowest_by_minute
        if not minutes or minutes[-1][0] != minute:
            minutes.append((minute, []))
        _, listed = minutes[-1]
        if len(listed) < LISTED or record.total_ms > listed[-1].total_ms:
            listed.append(record)
            listed.sort(key=_slowest_first)
            del listed[LISTED:]


def _slowest_first(record: Record) -> float:
    return -record.total_ms
