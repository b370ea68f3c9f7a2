"""A key's tokens in the current UTC day and month, against its budgets."""

from datetime import date
from typing import NamedTuple

from seatgate.access.keyfile import Key
from seatgate.access.periods import Period, day_of, iso_time, periods_of
from seatgate.errors import Refusal

MAX_PERIODS = 8  # past ones are kept in case the clock is set back


class Balance(NamedTuple):
    """What is left of one budget."""

    period: Period
    budget: int
    left: int


class Spending:
    """Kept for a key without a budget too, since it may be given one at any time."""

    def __init__(self) -> None:
        # Held tokens belong to no period. They count against whichever is the current one, so work
        # that runs past midnight cannot overdraw the new day.
        self.held = 0
        self._spent: dict[Period, int] = {}

    def add(self, tokens: int, day: date) -> None:
        periods = periods_of(day)
        for period in periods:
            self._spent[period] = self._spent.get(period, 0) + tokens
        while len(self._spent) > MAX_PERIODS:
            others = self._spent.keys() - periods
            del self._spent[min(others, key=lambda other: other.ends)]

    def balances(self, key: Key, now: float) -> list[Balance]:
        """One for each budget that the key has, the month's first."""
        if not key.has_budget:
            return []
        month, day = periods_of(day_of(now))
        balances = []
        for period, budget in (month, key.tokens_per_month), (day, key.tokens_per_day):
            if budget is not None:
                left = budget - self._spent.get(period, 0) - self.held
                balances.append(Balance(period, budget, max(0, left)))
        return balances

    def require(self, key: Key, tokens: int, now: float) -> None:
        """Raise a Refusal unless the tokens fit every budget. It names the one that renews last."""
        for balance in self.balances(key, now):
            if tokens > balance.left:
                raise _exhausted(key, tokens, balance, now)


def _exhausted(key: Key, tokens: int, balance: Balance, now: float) -> Refusal:
    budget = f"its budget of {balance.budget} tokens a {balance.period.unit}"
    if balance.left == 0:
        cause = f"key {key.name} has spent {budget}"
    else:
        cause = f"this request needs {tokens} tokens, and key {key.name} has {balance.left} left"
        cause += f" of {budget}"
    if tokens > balance.budget:
        remedy = "send a smaller request, or ask the operator to raise the budget"
    else:
        remedy = f"it renews at {iso_time(balance.period.ends)}, or the operator can raise it"
    return Refusal(
        "budget_exhausted",
        cause,
        remedy,
        retry_after=balance.period.ends - now,
        # SDKs that ignore a Retry-After of hours would otherwise retry at once.
        extra_headers={"x-should-retry": "false"},
    )
