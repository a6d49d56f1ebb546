"""Histories in JSON: EC2's price history, availability by ticks, and AWS's Spot Advisor."""

import math
from typing import Any

from cumulon.optimizer.headers import squeezed
from cumulon.optimizer.markets.histories.cells import number, read_amounts, read_prices
from cumulon.optimizer.markets.histories.evidence import Advisory, Evidence, History
from cumulon.optimizer.markets.histories.series import Label, Unusable, make_history, matching
from cumulon.optimizer.markets.histories.times import read_times
from cumulon.tiles.units import SECONDS_PER_HOUR

OPEN_BAND_LOSS = 0.5
"""Assumed for the advisor's last band, "over 20% a month"."""


def from_document(content: Any, series: str | None) -> Evidence:
    fields = _lowered(content)
    if isinstance(fields.get("spotadvisor"), dict):
        return _advisory(fields, series)
    if isinstance(fields.get("data"), list) and "metadata" in fields:
        matching([Label()], series)
        return _ticks(fields)
    records = fields.get("spotpricehistory", content)
    if not isinstance(records, list):
        raise Unusable(
            "has no SpotPriceHistory list, as `aws ec2 describe-spot-price-history` writes, and no "
            "availability in 'metadata' and 'data'"
        )
    if not records:
        raise Unusable("has no records")
    return _prices(list(map(_lowered, records)), series)


def _lowered(content: Any) -> dict[str, Any]:
    return {squeezed(key): content[key] for key in content} if isinstance(content, dict) else {}


def _place(at: int) -> str:
    return f"record {at + 1:,}"


def _prices(records: list[dict[str, Any]], series: str | None) -> History:
    def column(name: str, is_needed: bool = False) -> list[str]:
        cells = [record.get(name.lower()) for record in records]
        if is_needed and None in cells:
            raise ValueError(f"{_place(cells.index(None))}: it has no {name}")
        return ["" if cell is None else str(cell).strip() for cell in cells]

    times = read_times(column("Timestamp", True), _place)
    parts = "InstanceType", "AvailabilityZone", "Region", "ProductDescription"
    labels = list(map(Label, *map(column, parts)))
    return make_history(labels, times, series, read_prices(column("SpotPrice", True), _place))


def _ticks(fields: dict[str, Any]) -> History:
    gap_hours = number(str(_lowered(fields["metadata"]).get("gapseconds"))) / SECONDS_PER_HOUR
    if not 0 < gap_hours < math.inf:
        raise Unusable("needs a gap_seconds above 0 in its metadata")
    counts = read_amounts(list(map(str, fields["data"])), _place, "count")
    if len(counts) < 2:
        raise Unusable("has a single record; a model needs two" if counts else "has no records")
    prices = fields.get("prices")
    if prices is not None:
        if not isinstance(prices, list) or len(prices) != len(counts):
            raise Unusable(f"has {len(counts):,} ticks, but not as many prices")
        prices = read_prices(list(map(str, prices)), _place)
    hours = [tick * gap_hours for tick in range(len(counts))]
    return History("unnamed", hours, len(counts) * gap_hours, prices, counts)


def _advisory(fields: dict[str, Any], series: str | None) -> Advisory:
    """A band counts at its upper end."""
    try:
        entries = {
            Label(instance_type, region=region, product=product): entry
            for region, products in fields["spotadvisor"].items()
            for product, types in products.items()
            for instance_type, entry in types.items()
        }
        (label,) = matching(entries, series)
        bands = {band["index"]: band["max"] / 100 for band in fields["ranges"]}
        loss, saving = min(bands[entries[label]["r"]], OPEN_BAND_LOSS), entries[label]["s"] / 100
    except (AttributeError, KeyError, TypeError):
        raise Unusable("is not laid out as the Spot Advisor's data is") from None
    return Advisory(str(label), saving, loss, label.instance_type, label.region)
