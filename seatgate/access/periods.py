"""UTC days and months, by which usage is reported and budgets renew."""

import time
from datetime import date, timedelta
from functools import lru_cache
from typing import NamedTuple

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
_EPOCH = date(1970, 1, 1)


class Period(NamedTuple):
    unit: str  # "day" or "month"
    ends: int  # Unix time


def day_of(unix_time: float) -> date:
    return _day_numbered(int(unix_time // DAY_SECONDS))


@lru_cache(maxsize=8)
def _day_numbered(days_since_epoch: int) -> date:
    return _EPOCH + timedelta(days=days_since_epoch)


def start_of(day: date) -> int:
    """The Unix time at which the day begins."""
    return (day - _EPOCH).days * DAY_SECONDS


@lru_cache(maxsize=8)
def periods_of(day: date) -> tuple[Period, Period]:
    """The month that the day lies in, and the day itself."""
    next_month = (day.replace(day=1) + timedelta(days=31)).replace(day=1)
    return Period("month", start_of(next_month)), Period("day", start_of(day) + DAY_SECONDS)


def iso_time(unix_time: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))
