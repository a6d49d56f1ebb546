"""Lengths of time as users give them."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.units import SECONDS_PER_HOUR

Duration = str | timedelta

_UNIT_SECONDS = {"s": 1, "m": 60, "h": SECONDS_PER_HOUR, "d": 86_400}
_PART = (
    r"(\d+\.?\d*|\.\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
)
MAX_HOURS = 24 * 3650
_DAYS_AHEAD = {"today": 0, "tomorrow": 1}
_CLOCK_TIME = re.compile(
    r"(?P<day>today|tomorrow|\d{4}-\d\d?-\d\d?)(?:,? +(?:at +)?|t)"
    r"(?P<time>\d\d?(?::\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)?| ?[ap]m) ?(?:z|utc|[+-]\d\d:?\d\d)?)"
)
LEAD_HOURS, MAX_LEAD_SHARE = 1 / 6, 0.05
"""A plan for a clock time leaves so long for its run to be started."""


class Deadline(NamedTuple):
    hours: float
    """From the command that starts the run."""
    at: float | None = None
    """In seconds since 1970, if it is a clock time."""


def parse_hours(name: str, duration: Duration, may_be_zero: bool = False) -> float:
    """A bare number is refused: a deadline of 6 could be hours or seconds."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif re.fullmatch(f"(?:{_PART})+", text := str(duration).strip().lower()):
        seconds = sum(float(n) * _UNIT_SECONDS[unit[0]] for n, unit in re.findall(_PART, text))
    else:
        raise BadValueError(
            f"{name} must be a time with its unit, such as 6h, 90m or 1d12h, not {duration!r}"
        )
    if not (0 < seconds <= MAX_HOURS * SECONDS_PER_HOUR or (may_be_zero and not seconds)):
        raise BadValueError(f"{name} must be above 0 and at most ten years, not {duration}")
    return seconds / SECONDS_PER_HOUR


def parse_deadline(deadline: Duration | datetime, now: datetime) -> Deadline:
    """A length of time, or a clock time, which is local unless it says otherwise."""
    if not isinstance(instant := _clock_time(deadline, now), datetime):
        if not (isinstance(instant, timedelta) or re.fullmatch(f"(?:{_PART})+", instant)):
            raise BadValueError(
                "the deadline must be a time with its unit, such as 6h, 90m or 1d12h, or a day "
                f"with a clock time, such as '2027-01-15 09:00' or 'tomorrow 9:00', "
                f"not {deadline!r}"
            )
        return Deadline(parse_hours("the deadline", instant))
    hours = (instant.timestamp() - now.timestamp()) / SECONDS_PER_HOUR
    if not 0 < hours <= MAX_HOURS:
        fault = "has passed" if hours <= 0 else "is more than ten years away"
        raise BadValueError(f"the deadline {instant.astimezone():%Y-%m-%d %H:%M %Z} {fault}")
    return Deadline(hours - min(LEAD_HOURS, MAX_LEAD_SHARE * hours), instant.timestamp())


def _clock_time(deadline: Duration | datetime, now: datetime) -> datetime | Duration:
    if isinstance(deadline, datetime | timedelta):
        return deadline
    if parts := _CLOCK_TIME.fullmatch(text := str(deadline).strip().lower()):
        from dateutil import parser  # Slow to load.

        day = parts["day"]
        if day in _DAYS_AHEAD:
            day = str(now.date() + timedelta(_DAYS_AHEAD[day]))
        with suppress(ValueError, OverflowError):
            year, month, day_of_month = map(int, day.split("-"))
            midnight = datetime(year, month, day_of_month)
            return parser.parse(parts["time"].upper(), default=midnight)
    return text


def optional_hours(name: str, duration: Duration | None, may_be_zero: bool = False) -> float | None:
    return None if duration is None else parse_hours(name, duration, may_be_zero)
