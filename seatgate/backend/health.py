"""When a replica is in service. Rules only: no socket, no lock, and the time is an argument.

Three things take a replica out: its probes fail (`down`), its results are bad (`ejected`), or it
answers unlike the others (`unlike`). One failed call proves little, since the request may be to
blame. It makes the replica a suspect, which is avoided until a test call has cleared it.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

MISSES_TO_FAIL = 2
RECENT_CALLS = 20
FAULTS_TO_EJECT = 5  # of the recent calls
COOL_DOWN_SECONDS = 2.0  # doubles with each ejection in a row
MAX_COOL_DOWN_SECONDS = 30.0
URGENT_TEST_SECONDS = 0.5
# A test call is also slow while the gateway itself is busy, so it holds a replica out only so long.
MUST_BE_QUICK_SECONDS = 60.0
FORGIVEN_SECONDS = 60.0  # this long in service ends a row of ejections


@dataclass(frozen=True)
class ProbeResult:
    """What a good probe learned."""

    shim_health: dict[str, Any]
    models: dict[str, Any]  # the shim's /v1/models
    context: int | None  # vLLM's max_model_len
    room: int | None  # the most tokens that the replica reads untrimmed
    prompt_settings: str
    sample_ids: tuple[int, ...]
    joiner_id: int | None


@dataclass
class Health:
    report: ProbeResult | None = None  # the latest
    down: str | None = "has not been probed yet"
    ejected: str | None = None
    unlike: str | None = None
    test_at: float | None = None  # when a test call is due
    returns: int = 0  # how often it has entered service
    last_answer: float = float("-inf")
    last_cleared: float = float("-inf")  # by a test call
    must_be_quick_until: float = float("-inf")  # after an ejection for slowness
    failed_calls: int = 0
    _misses: int = 0
    _faults: deque[bool] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))
    _cool_down: float = 0.0
    _ejection_ended: float = float("-inf")

    @property
    def problem(self) -> str | None:
        """Why it is out of service."""
        return self.down or self.ejected or self.unlike

    @property
    def suspect(self) -> bool:
        return self.test_at is not None

    def probe_passed(self, report: ProbeResult) -> None:
        if self.down:
            self.returns += 1
        self.report = report
        self.down = None
        self._misses = 0

    def probe_failed(self, why: str) -> None:
        self._misses += 1
        if self.down or self._misses >= MISSES_TO_FAIL:
            self.down = why

    def probe_timed_out(self, why: str, last_probe: float, busy: bool) -> None:
        """A server that is at work may be slow to answer probes. Its calls then judge it."""
        alive = self.last_answer >= last_probe or (busy and not self.suspect)
        if alive and not self.down:
            self._misses = 0
        else:
            self.probe_failed(why)

    def gone(self, why: str) -> None:
        """One of its processes has ended. Its faults must not delay its successor."""
        self.down = why
        self.ejected = None
        self.test_at = None
        self._faults.clear()

    def call_answered(self, now: float) -> None:
        self.last_answer = now
        self._faults.append(False)

    def doubt(self, now: float) -> None:
        if self.test_at is None and not self.down:
            self.test_at = now

    def blame(self, now: float) -> None:
        """A call that failed here was answered by another replica, so the fault was this one's."""
        if self.problem:
            return
        self._faults.append(True)
        if sum(self._faults) >= FAULTS_TO_EJECT:
            self.eject("calls fail here that another replica answers", now)

    def eject(self, why: str, now: float, *, slow: bool = False) -> None:
        if self.ejected or self.down:
            return
        if now - self._ejection_ended > FORGIVEN_SECONDS:
            self._cool_down = COOL_DOWN_SECONDS
        else:
            self._cool_down = min(2 * self._cool_down, MAX_COOL_DOWN_SECONDS)
        self.ejected = why
        self.must_be_quick_until = now + MUST_BE_QUICK_SECONDS if slow else now
        self.test_at = now + self._cool_down
        self._faults.clear()

    def needed(self, now: float) -> None:
        """No replica is in service, so a long cool-down would only prolong the outage."""
        if self.test_at is not None:
            self.test_at = min(self.test_at, now + URGENT_TEST_SECONDS)

    def test_passed(self, started: float, now: float) -> None:
        if self.test_at is None or self.test_at > started:  # ejected since the test began
            return
        if self.ejected:
            self.returns += 1
            self._ejection_ended = now
        self.last_cleared = now
        self.ejected = None
        self.test_at = None

    def test_failed(self, why: str, now: float) -> None:
        if self.ejected:
            self.test_at = now + COOL_DOWN_SECONDS
        else:
            self.eject(why, now)
