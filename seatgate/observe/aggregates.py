"""Everything that is summed from request records. No lock and no clock: the observer supplies those."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from seatgate.observe.request_stats import Histogram, RequestStats
from seatgate.observe.windows import KEPT_WINDOWS, Windows
from seatgate.record import Record

ROLE_SAMPLES, KEY_SAMPLES = 1024, 256
MAX_KEYS = 4096
LISTED, LISTED_ALIKE = 20, 5


@dataclass
class KeyFigures:
    tally: RequestStats = field(default_factory=lambda: RequestStats(KEY_SAMPLES))
    requests: Counter[tuple[str | None, str]] = field(
        default_factory=Counter
    )  # by route and outcome


class Aggregates:
    def __init__(self) -> None:
        self.gateway, self.tokenizer = RequestStats(ROLE_SAMPLES), RequestStats(ROLE_SAMPLES)
        self.replicas: defaultdict[str, RequestStats] = defaultdict(
            lambda: RequestStats(ROLE_SAMPLES)
        )
        self.keys: dict[
            str | None, KeyFigures
        ] = {}  # the least recently seen first; None is "no valid key"
        self.reasons: Counter[str] = Counter()
        self.phases = {phase: Histogram() for phase in ("count", "queue", "model")}
        self.duration = Histogram()
        self.joined_calls = 0
        self.windows = Windows()
        self.refusals: deque[Record] = deque(maxlen=LISTED)
        self._slowest: deque[tuple[int, list[Record]]] = deque(
            maxlen=KEPT_WINDOWS // 60
        )  # of each minute

    def add(self, record: Record, uptime: float) -> None:
        outcome, reason, counted = record.outcome, record.reason, record.total_tokens or 0
        answered = counted if outcome == "finished" and record.model_ms is not None else 0
        latency = (
            record.total_ms if outcome == "finished" and counted else None
        )  # a list of models is no decision
        self.gateway.add(outcome, reason, latency, answered, uptime)
        figures = self.keys.pop(record.key) if record.key in self.keys else KeyFigures()
        self.keys[record.key] = figures
        figures.tally.add(outcome, reason, latency, answered, uptime)
        figures.requests[record.route, outcome] += 1
        if len(self.keys) > MAX_KEYS:
            del self.keys[next(iter(self.keys))]
        if (
            record.count_ms is not None
        ):  # a count that ended in a refusal was still the tokenizer's success
            self.tokenizer.add(
                "finished" if counted else outcome, reason, record.count_ms, counted, uptime
            )
        if record.replica and record.model_ms is not None:
            self.replicas[record.replica].add(outcome, reason, record.model_ms, answered, uptime)
        for phase, ms in record.phases().items():
            self.phases[phase].add(ms / 1000)
        self.joined_calls += record.joined_calls or 0
        self.windows.add(outcome, latency, answered)
        if reason:
            self.reasons[reason] += 1
            self._note_refusal(record)
        if latency is not None:
            self.duration.add(latency / 1000)
        self._note_if_slow(record, int(uptime // 60))

    def slowest(self, uptime: float) -> list[Record]:
        """Of the last quarter of an hour."""
        first = uptime // 60 - KEPT_WINDOWS // 60
        records = [
            record for minute, listed in self._slowest if minute > first for record in listed
        ]
        return sorted(records, key=_slowest_first)[:LISTED]

    def _note_refusal(self, record: Record) -> None:
        """One key's flood of one refusal must not push every other out of the list."""
        alike = [
            at
            for at, each in enumerate(self.refusals)
            if (each.key, each.reason) == (record.key, record.reason)
        ]
        if len(alike) >= LISTED_ALIKE:
            del self.refusals[alike[0]]
        self.refusals.append(record)

    def _note_if_slow(self, record: Record, minute: int) -> None:
        if not self._slowest or self._slowest[-1][0] != minute:
            self._slowest.append((minute, []))
        listed = self._slowest[-1][1]
        if len(listed) < LISTED or record.total_ms > listed[-1].total_ms:
            listed[:] = sorted([*listed, record], key=_slowest_first)[:LISTED]


def _slowest_first(record: Record) -> float:
    return -record.total_ms
