"""Reads the JSON of `aws ec2 describe-spot-price-history`."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from dateutil.parser import isoparse

from cumulon.optimizer.markets.paths import Floats
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import read_json

_SERIES_FIELDS = ("instancetype", "availabilityzone", "productdescription")
_MAX_LISTED = 20


@dataclass(frozen=True, eq=False)
class PriceHistory:
    """One series, oldest first. A price holds until the next record."""

    series: str
    instance_type: str
    start: datetime
    hours: Floats
    """Since `start`, strictly rising."""
    prices: Floats
    zone: str = ""


def read_history(path: Path, series: str | None = None) -> PriceHistory:
    """`series` is needed if there are several: any of type, zone and product, with commas."""
    content = read_json(path, "price history", _lower_case_keys)
    records = content.get("spotpricehistory") if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise BadValueError(
            f"the price history {path} has no SpotPriceHistory list; it should be the output of "
            "`aws ec2 describe-spot-price-history`"
        )
    if not records:
        raise BadValueError(f"the price history {path} has no records")
    by_series: defaultdict[tuple[str, ...], dict[datetime, float]] = defaultdict(dict)
    for number, record in enumerate(records, 1):
        try:
            time, price = _parse(record)
        except ValueError as error:
            raise BadValueError(f"the price history {path}, record {number}: {error}") from None
        prices = by_series[tuple(str(record.get(field) or "").strip() for field in _SERIES_FIELDS)]
        # Of two prices at one instant, the higher is the one that could have hit.
        prices[time] = max(price, prices.get(time, 0))

    key = _choose(path, sorted(by_series), series)
    times = sorted(by_series[key])
    if len(times) < 2:
        raise BadValueError(f"the price history {path} has a single record; a model needs two")
    hours = np.array([(time - times[0]).total_seconds() / 3600 for time in times])
    if hours[-1] < 1:
        raise BadValueError(
            f"the price history {path} covers less than an hour; a model needs more"
        )
    in_order = np.array([by_series[key][time] for time in times])
    return PriceHistory(_name(key), key[0], times[0], hours, in_order, key[1])


def _lower_case_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}


def _parse(record: Any) -> tuple[datetime, float]:
    for field in ("Timestamp", "SpotPrice"):
        if not isinstance(record, dict) or record.get(field.lower()) is None:
            raise ValueError(f"it has no {field}")
    stamp, text = record["timestamp"], record["spotprice"]
    try:
        time = isoparse(str(stamp).strip())
        time = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"Timestamp {stamp!r} is not like 2016-04-25T12:28:42Z") from None
    try:
        price = float(str(text))
    except ValueError:
        raise ValueError(f"SpotPrice {text!r} is not a number like 0.0189") from None
    if not 0 < price < math.inf:
        raise ValueError(f"SpotPrice {text!r} is not a positive price")
    return time, price


def _name(key: tuple[str, ...]) -> str:
    return ",".join(filter(None, key)) or "unnamed"


def _choose(path: Path, keys: list[tuple[str, ...]], series: str | None) -> tuple[str, ...]:
    words = {word.strip().lower() for word in series.split(",")} if series else set()
    matches = [key for key in keys if words <= set(_name(key).lower().split(","))]
    if len(matches) == 1:
        return matches[0]
    listed = matches or keys
    names = "; ".join(map(_name, listed[:_MAX_LISTED])) + "; ..." * (len(listed) > _MAX_LISTED)
    problem = f"{len(matches) or 'no'} series" + (f" matching {series!r}" if series else "")
    raise BadValueError(
        f"the price history {path} has {problem}; choose one with --series: {names}"
    )
