"""Downloads spot prices from EC2."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cumulon.cloud.aws.account.ec2_api import (
    Client,
    Record,
    ec2_client,
    paginate,
    translating_errors,
)
from cumulon.tiles.errors import BadValueError, real_number
from cumulon.tiles.io.files import replacing

MAX_DAYS = 90
"""EC2 keeps no more."""
LINUX = "Linux/UNIX"


def spot_records(
    ec2: Client,
    instance_types: list[str],
    zone: str | None,
    start: datetime,
    end: datetime,
    product: str = LINUX,
) -> list[Record]:
    """Oldest first. Each series opens with the last change before the start.

    With no `instance_types`, it gives all.
    """
    query: dict[str, Any] = {"InstanceTypes": instance_types, "ProductDescriptions": [product]}
    query |= {"StartTime": start, "EndTime": end} | ({"AvailabilityZone": zone} if zone else {})
    with translating_errors("give its spot prices"):
        records = paginate(ec2, "describe_spot_price_history", "SpotPriceHistory", **query)
    return sorted(records, key=lambda record: record["Timestamp"])


def fetch_prices(
    instance_types: list[str], region: str | None, zone: str | None, product: str, days: float
) -> list[dict[str, str]]:
    real_number("days (EC2 keeps 90)", days, 1 / 24, MAX_DAYS)
    client, now = ec2_client(region), datetime.now(UTC)
    records = spot_records(client, instance_types, zone, now - timedelta(days=days), now, product)
    if not records:
        where = zone or client.meta.region_name
        raise BadValueError(
            f"EC2 has no {product} prices for {', '.join(instance_types)} in {where}"
        )
    return [record | {"Timestamp": record["Timestamp"].isoformat()} for record in records]


def save_prices(records: list[dict[str, str]], path: Path) -> None:
    content = json.dumps({"SpotPriceHistory": records}, indent=1).encode()
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
