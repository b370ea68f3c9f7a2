"""Keys' limits beside their recent usage, as the JSON of the usage routes."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from seatgate.access.keyfile import LIMITS, Key
from seatgate.access.periods import day_of
from seatgate.access.usage import Usage
from seatgate.access.usage_file import Counts


def own_usage(usage: Usage, key: Key, now: float) -> dict[str, Any]:
    return _report(usage, {key.name: key}, usage.recent(now, key.name), now)


def all_usage(usage: Usage, keys: Mapping[str, Key], now: float) -> dict[str, Any]:
    """Every key in force, and every revoked one that was used recently."""
    return _report(usage, keys, usage.recent(now), now)


def _report(
    usage: Usage, keys: Mapping[str, Key], days: Mapping[str, dict[date, Counts]], now: float
) -> dict[str, Any]:
    today = day_of(now)
    return {
        "stored": usage.stored,
        "today": today.isoformat(),
        "keys": {
            name: _key_report(keys.get(name), days.get(name, {}), today)
            for name in sorted({*keys, *days})
        },
    }


def _key_report(key: Key | None, days: dict[date, Counts], today: date) -> dict[str, Any]:
    month = today.replace(day=1)
    this_month = [counts.tokens for day, counts in days.items() if day.replace(day=1) == month]
    return {
        "revoked": key is None,
        **{limit: getattr(key, limit, None) for limit in LIMITS},
        "tokens_today": days.get(today, Counts()).tokens,
        "tokens_this_month": sum(this_month),
        "days": [{"day": day.isoformat()} | vars(days[day]) for day in sorted(days)],
    }
