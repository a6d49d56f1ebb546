"""Downloads spot prices from EC2."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cumulon.tiles.errors import BadValueError, RunError, real_number
from cumulon.tiles.files import replacing

MAX_DAYS = 90
"""EC2 keeps no more."""
ATTEMPTS = 8


def fetch_prices(
    instance_types: list[str], region: str | None, zone: str | None, product: str, days: float
) -> list[dict[str, str]]:
    """Oldest first. Each series opens with the last change before the first day."""
    real_number("days (EC2 keeps 90)", days, 1 / 24, MAX_DAYS)
    try:
        import boto3
        from botocore import config, exceptions
    except ImportError:
        raise BadValueError("fetching needs boto3: pip install 'cumulon[aws]'") from None
    now = datetime.now(UTC)
    query: dict[str, Any] = {"InstanceTypes": instance_types, "ProductDescriptions": [product]}
    query |= {"StartTime": now - timedelta(days=days), "EndTime": now}
    query |= {"AvailabilityZone": zone} if zone else {}
    try:
        settings = config.Config(retries={"mode": "standard", "total_max_attempts": ATTEMPTS})
        client = boto3.session.Session().client("ec2", region, config=settings)
        pages = client.get_paginator("describe_spot_price_history").paginate(**query)
        records = [record for page in pages for record in page["SpotPriceHistory"]]
    except exceptions.NoRegionError:
        raise BadValueError("name a region with --region, or a zone with --zone") from None
    except (exceptions.NoCredentialsError, exceptions.ProfileNotFound, ValueError) as error:
        raise BadValueError(f"cannot ask EC2 for prices: {error}") from None
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise RunError(f"EC2 gave no price history: {error}") from None
    if not records:
        where = zone or client.meta.region_name
        raise BadValueError(
            f"EC2 has no {product} prices for {', '.join(instance_types)} in {where}"
        )
    records.sort(key=lambda record: record["Timestamp"])
    return [record | {"Timestamp": record["Timestamp"].isoformat()} for record in records]


def save_prices(records: list[dict[str, str]], path: Path) -> None:
    content = json.dumps({"SpotPriceHistory": records}, indent=1).encode()
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
