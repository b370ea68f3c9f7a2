"""When a replica is in service. Rules only: no socket, no lock, and the time is an argument."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

MISSES_TO_FAIL = 2
FAILURES_TO_REST = 3
COOL_DOWN_SECONDS = 10.0


@dataclass(frozen=True)
class ProbeResult:
    """What a good probe learned."""

    shim_health: dict[str, Any]
    models: dict[str, Any]  # the shim's /v1/models
    context: int | None  # vLLM's max_model_len
    room: int | None  # the most tokens that the pair reads untrimmed
    prompt_settings: str
    sample_ids: tuple[int, ...]
    joiner_id: int | None

    @property
    def identity(self) -> tuple[str, tuple[int, ...], int | None]:
        """Equal for replicas that count and answer alike."""
        return self.prompt_settings, self.sample_ids, self.joiner_id


@dataclass
class Health:
    report: ProbeResult | None = None  # the latest
    down: str | None = "has not been probed yet"
    unlike: str | None = None
    misses: int = 0
    failures: int = 0
    trial_at: float | None = None  # set while the replica rests after failed calls
    answered: bool = False  # since the last probe
    tokenizer_in_doubt: bool = (
        True  # the next probe tokenizes too: a restart may have changed it, or a count failed
    )

    @property
    def trouble(self) -> str | None:
        resting = (
            None
            if self.trial_at is None
            else "calls keep failing or timing out; it rests until a trial call succeeds"
        )
        return self.down or self.unlike or resting

    def probed(self, report: ProbeResult) -> None:
        self.report, self.down, self.misses, self.answered = report, None, 0, False
        self.tokenizer_in_doubt = False

    def missed(self, why: str) -> None:
        # A busy server may be slow to answer probes while it answers calls.
        self.misses = 1 if self.answered else self.misses + 1
        self.answered, self.tokenizer_in_doubt = False, True
        if self.down or self.misses >= MISSES_TO_FAIL:
            self.down = why

    def unreachable(self, why: str) -> None:
        self.down, self.tokenizer_in_doubt = why, True
        self.failures, self.trial_at = (
            0,
            None,
        )  # they were the dead process's, and must not delay its successor

    def call_answered(self) -> None:
        self.answered, self.failures = True, 0

    def call_failed(self, now: float) -> None:
        self.failures += not self.down
        if self.failures >= FAILURES_TO_REST and self.trial_at is None:
            self.trial_at = now + COOL_DOWN_SECONDS

    def trial_ended(self, succeeded: bool, now: float) -> None:
        self.trial_at, self.failures = (
            (None, 0) if succeeded else (now + COOL_DOWN_SECONDS, self.failures)
        )


def agree(healths: list[Health], reference: ProbeResult | None) -> ProbeResult | None:
    """Mark the replicas that differ from the reference, and return it.

    It stands while any replica, even a dead one, last matched it: a death must not change what the seat answers.
    Otherwise the majority decides, and the first listed breaks a tie.
    """
    reports = [health.report for health in healths if health.report]
    votes = Counter(report.identity for report in reports)
    if reference is None or reference.identity not in votes:
        reference = max(reports, key=lambda report: votes[report.identity], default=None)
    for health in healths:
        if not health.report or not reference or health.report.identity == reference.identity:
            health.unlike = None
        elif health.report.prompt_settings != reference.prompt_settings:
            health.unlike = "its shim's prompt settings differ from the other replicas'"
        else:
            health.unlike = "its tokenizer differs from the other replicas'"
    return reference


def cap_in_force(setting: int, healths: list[Health]) -> int:
    """Replicas that are down count too, so that the cap does not move as they come and go."""
    reports = [health.report for health in healths if health.report and not health.unlike]
    return min([setting, *(report.room for report in reports if report.room)])
