"""Lengths of time as users give them."""

import re
from datetime import timedelta

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.units import SECONDS_PER_HOUR

Duration = str | timedelta

_UNIT_SECONDS = {"s": 1, "m": 60, "h": SECONDS_PER_HOUR, "d": 86_400}
_PART = (
    r"(\d+\.?\d*|\.\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
)
MAX_HOURS = 24 * 3650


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


def optional_hours(name: str, duration: Duration | None, may_be_zero: bool = False) -> float | None:
    return None if duration is None else parse_hours(name, duration, may_be_zero)
