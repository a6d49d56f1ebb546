"""A column of times, in any spelling that is not ambiguous. A time without a zone is UTC."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d\d(\d\d)?(?!\d)")
_EPOCH_SECONDS = 1e9, 4.1e9
"""2001 to 2099. A thousand or a million times as much is in smaller units."""
_SPREADSHEET_DAYS = 36_526, 73_050
"""2000 to 2099, counted as spreadsheets do."""
_SPREADSHEET_1970 = 25_569
_TWO_DEFAULTS = datetime(1904, 1, 1), datetime(1908, 3, 2)

Place = Callable[[int], str]
"""Names the line or record of an index."""


class Times(NamedTuple):
    seconds: NDArray[np.float64]
    are_dates: bool = True
    """If so, since 1970."""


def read_times(cells: Sequence[str], place: Place, unit_seconds: float | None = None) -> Times:
    """`unit_seconds` is that of numbers which only count from the start."""
    if 2 * sum(map(bool, map(NUMBER.fullmatch, cells))) > len(cells):
        return _from_numbers(cells, place, unit_seconds)
    day_first = _is_day_first(cells, place)
    seconds = np.empty(len(cells))
    for at, cell in enumerate(cells):
        try:
            time = _parse(cell, day_first)
            seconds[at] = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            raise _unreadable(cell, place(at)) from None
    return Times(seconds)


def _unreadable(cell: str, place: str) -> ValueError:
    return ValueError(
        f"{place}: the time {cell[:40]!r} is not a date like 2016-04-25 12:28:42, with UTC or an "
        "offset such as +02:00 for its zone"
    )


def _from_numbers(cells: Sequence[str], place: Place, unit_seconds: float | None) -> Times:
    for at, cell in enumerate(cells):
        if not NUMBER.fullmatch(cell) or not np.isfinite(float(cell.replace(",", "."))):
            raise _unreadable(cell, place(at))
    numbers = np.array([float(cell.replace(",", ".")) for cell in cells])

    def all_within(least: float, most: float, scale: float = 1) -> bool:
        return bool(least * scale <= numbers.min() and numbers.max() < most * scale)

    for per_second in (1, 1e3, 1e6, 1e9):
        if all_within(*_EPOCH_SECONDS, per_second):
            return Times(numbers / per_second)
    if unit_seconds:
        return Times(numbers * unit_seconds, are_dates=False)
    if all_within(*_SPREADSHEET_DAYS):
        return Times(((numbers - _SPREADSHEET_1970) * 86_400).round())
    raise ValueError(
        f"{place(0)}: the times, such as {cells[0][:40]}, are neither dates nor counted from 1970. "
        "If they count from the start, head their column 'hours', 'minutes' or 'seconds'"
    )


def _is_day_first(cells: Sequence[str], place: Place) -> bool:
    """One order holds for the whole column. With dots, the day is always first."""
    found = [(at, m) for at, cell in enumerate(cells) if (m := _DAY_AND_MONTH.match(cell))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for _, match in found)
    month_first = any(int(match[3]) > 12 for _, match in found)
    if day_first == month_first and any(int(m[1]) != int(m[3]) for _, m in found):
        at = next(at for at, m in found if int(m[1]) != int(m[3]))
        raise ValueError(
            f"{place(at)}: the dates, such as {cells[at][:40]!r}, may have the day or the month "
            "first. Write them like 2016-04-25"
        )
    return day_first


def _parse(cell: str, day_first: bool) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(cell.upper())
    swaps = day_first and bool(_DAY_AND_MONTH.match(cell))
    # dateutil would read GMT+2 as POSIX does, with the sign reversed.
    text = re.sub("(GMT|UTC) ?(?=[+-])", "", cell.upper())
    one, other = (
        parser.parse(text, default=default, dayfirst=swaps, tzinfos=_offset)
        for default in _TWO_DEFAULTS
    )
    if one != other:
        raise ValueError("the year, month or day is missing")
    return one


def _offset(name: str | None, seconds: int | None) -> int | None:
    """Names such as CST mean several zones."""
    if name and seconds is None:
        raise ValueError(name)
    return seconds
