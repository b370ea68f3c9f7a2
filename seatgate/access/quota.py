"""What each key may still use: its quotas for the minute, and its budgets for the day and month.

A request takes one from the request quota before its body is read. Its tokens are held once they
are counted, so that parallel requests cannot overdraw anything. When it ends, held tokens are
either charged or released. Nothing here does I/O.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

from seatgate.access.bucket import Bucket
from seatgate.access.budget import Spending
from seatgate.access.keyfile import Key
from seatgate.access.periods import day_of
from seatgate.errors import Refusal


@dataclass
class _Account:
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    spending: Spending = field(default_factory=Spending)
    # The size of the last request that was over the token quota. The key's next requests are
    # refused unread until that much is there, or it could keep the tokenizer busy for nothing.
    tokens_wanted: int = 0


class Quotas:
    """Accounts go by a key's name, so that a new token resets nothing."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._clock = clock
        self._wall_clock = wall_clock
        self._lock = threading.Lock()
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    def take_request(self, key: Key) -> None:
        """Raise a Refusal, and take nothing, if the key can afford no request now."""
        with self._lock:
            account = self._accounts[key.name]
            now = self._clock()
            account.spending.require(key, 1, self._wall_clock())
            request_wait = token_wait = 0.0
            if key.rpm:
                request_wait = account.requests.seconds_until(1, key.rpm, now)
            if key.tpm:
                token_wait = account.tokens.seconds_until(account.tokens_wanted, key.tpm, now)
            if token_wait > request_wait:
                raise _over_token_quota(key, token_wait)
            if request_wait:
                raise _over_request_quota(key, request_wait)
            account.tokens_wanted = 0
            if key.rpm:
                account.requests.take(1, key.rpm, now)

    def refund_request(self, key: Key) -> None:
        with self._lock:
            self._accounts[key.name].requests.give_back(1)

    def hold_tokens(self, key: Key, tokens: int) -> None:
        """Raise a Refusal, and hold nothing, unless the tokens fit the quota and the budgets."""
        if tokens == 0:
            return
        with self._lock:
            account = self._accounts[key.name]
            account.spending.require(key, tokens, self._wall_clock())
            if key.tpm:
                now = self._clock()
                wait = account.tokens.seconds_until(tokens, key.tpm, now)
                if wait:
                    account.tokens_wanted = tokens
                    raise _over_token_quota(key, wait)
                account.tokens.take(tokens, key.tpm, now)
            account.spending.held += tokens

    def release_tokens(self, key: Key, tokens: int) -> None:
        """Give back tokens that were held for work that was never sent."""
        with self._lock:
            account = self._accounts[key.name]
            account.spending.held -= tokens
            account.tokens.give_back(tokens)

    def charge_tokens(self, key: Key, tokens: int, *, held: bool) -> int:
        """Spend tokens, and return how many. Unheld ones are cut to what the budgets have left."""
        with self._lock:
            account = self._accounts[key.name]
            unix_time = self._wall_clock()
            if held:
                account.spending.held -= tokens
            else:
                for balance in account.spending.balances(key, unix_time):
                    tokens = min(tokens, balance.left)
                if key.tpm:
                    account.tokens.take(tokens, key.tpm, self._clock())
            account.spending.add(tokens, day_of(unix_time))
        return tokens

    def restore(self, name: str, day: date, tokens: int) -> None:
        """Count tokens that were spent before this process started."""
        with self._lock:
            self._accounts[name].spending.add(tokens, day)

    def headers(self, key: Key) -> dict[str, str]:
        """Each of the key's limits, what is left of it, and how long until it is whole again."""
        headers: dict[str, str] = {}
        if not (key.rpm or key.tpm or key.has_budget):
            return headers
        with self._lock:
            account = self._accounts[key.name]
            now = self._clock()
            unix_time = self._wall_clock()
            quotas = ("requests", account.requests, key.rpm), ("tokens", account.tokens, key.tpm)
            for unit, bucket, quota in quotas:
                if quota:
                    until_full = bucket.seconds_until(quota, quota, now)
                    headers |= _limit_headers(unit, quota, bucket.left(quota, now), until_full)
            for period, budget, left in account.spending.balances(key, unix_time):
                until_renewed = period.ends - unix_time
                headers |= _limit_headers(f"tokens-{period.unit}", budget, left, until_renewed)
        return headers


def _limit_headers(unit: str, limit: int, left: int, reset_seconds: float) -> dict[str, str]:
    return {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(left),
        f"x-ratelimit-reset-{unit}": f"{math.ceil(reset_seconds)}s",
    }


def _over_request_quota(key: Key, wait: float) -> Refusal:
    cause = f"key {key.name} is over its quota of {key.rpm} requests a minute"
    return Refusal("request_quota", cause, f"retry in {wait:.1f} s", retry_after=wait)


def _over_token_quota(key: Key, wait: float) -> Refusal:
    cause = f"key {key.name} is over its quota of {key.tpm} tokens a minute"
    return Refusal("token_quota", cause, f"retry in {wait:.1f} s", retry_after=wait)
