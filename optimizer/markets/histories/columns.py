"""What each column of a history's table holds: by its header or, without one, by its cells."""

import math
import re
from collections.abc import Sequence

from cumulon.optimizer.headers import squeezed
from cumulon.optimizer.markets.histories.cells import number
from cumulon.optimizer.markets.histories.series import Unusable
from cumulon.tiles.units import SECONDS_PER_HOUR

CHANGES = {"add": 1.0, "remove": -1.0}
UNIT_SECONDS = {
    "milliseconds": 1e-3,
    "ms": 1e-3,
    "seconds": 1,
    "minutes": 60,
    "hours": SECONDS_PER_HOUR,
}

_UNITS = "|".join(UNIT_SECONDS)
_HEADERS = {
    "time": rf"(timestamp|datetime|date|day|epoch|unixtime|ts)(utc|{_UNITS})?|({_UNITS})",
    "clock": rf"time(utc|ofday|{_UNITS})?",
    "lifetime": rf"(lifetime|uptime|duration)({_UNITS})",
    "price": r"(spot|hourly)?price(usd)?((per)?(h|hr|hour))?(usd)?|spot|usd",
    "count": r"(running|node|instance)?count|nodes|instances|running|available|capacity",
    "change": r"event|action",
    "reclaimed": r"(was)?(preempted|reclaimed|interrupted|evicted)",
    "instance_type": r"(instance|machine|vm)(type|size)?|type|sku",
    "zone": r"(availability)?zone|az",
    "region": r"region|location",
    "currency": r"currency(code)?",
    "product": r"product(description)?|os|platform|operatingsystem",
}
_CELLS = {
    "clock": r"\d\d?:\d\d(:[\d.]+)? ?([ap]m)? ?(z|utc|[+-]\d\d:?\d\d)?",
    "time": r".*(\d[./-]\d+[./-]\d|\d:\d\d|\d[ -][a-z]{3,9}[ -]\d|[a-z]{3} \d\d?, \d{4}).*",
    "change": "|".join(CHANGES),
    "zone": r"[a-z]+(-[a-z]+)+-?\d-?[a-z]",
    "instance_type": r"[a-z][\w-]*\.\w+",
}


def by_header(names: Sequence[str]) -> dict[str, int]:
    """Empty unless the row names a time and something that happens at it."""
    found = [
        (key, at)
        for key, pattern in _HEADERS.items()
        for at, name in enumerate(names)
        if re.fullmatch(pattern, squeezed(name))
    ]
    columns = dict(found)
    if not ({"time", "clock", "lifetime"} & {*columns} and _has_values(columns)):
        return {}
    for key, at in found:
        if columns[key] != at:
            raise Unusable(
                f"has two columns for the {key.replace('_', ' ')}: {names[at]!r} and "
                f"{names[columns[key]]!r}. Remove one"
            )
    return _with_time(columns)


def by_cells(rows: Sequence[Sequence[str]]) -> dict[str, int]:
    """Whole numbers are counts of nodes, and others are prices."""
    columns: dict[str, int] = {}
    numeric = []
    for at, cells in enumerate(zip(*rows, strict=True)):
        if 2 * sum(not math.isnan(number(cell)) for cell in cells) > len(cells):
            numeric.append(at)
            continue
        for key, pattern in _CELLS.items():
            if 2 * sum(bool(re.fullmatch(pattern, c.lower())) for c in cells) > len(cells):
                columns.setdefault(key, at)
                break
    if numeric and "time" not in (columns := _with_time(columns)):
        if len(numeric) > 1 or "change" in columns:
            columns["time"] = max(numeric, key=lambda at: max(number(row[at]) for row in rows))
            numeric.remove(columns["time"])
        elif len(rows[0]) == 2:
            columns["time"] = 1 - numeric[0]
    if len(numeric) == 1 and "change" not in columns:
        is_whole = all(re.fullmatch(r"-?\d*", row[numeric[0]]) for row in rows)
        columns["count" if is_whole else "price"] = numeric[0]
    return columns if "time" in columns and _has_values(columns) else {}


def unit_seconds(header: str) -> float | None:
    return next((s for unit, s in UNIT_SECONDS.items() if squeezed(header).endswith(unit)), None)


def _has_values(columns: dict[str, int]) -> bool:
    return bool({"price", "count", "change", "reclaimed"} & columns.keys())


def _with_time(columns: dict[str, int]) -> dict[str, int]:
    """A clock is the time of day only beside a date."""
    for key in ("lifetime", "clock"):
        if "time" not in columns and key in columns:
            columns["time"] = columns.pop(key)
    return columns
