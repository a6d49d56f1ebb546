"""Downloads today's on-demand and spot prices of the catalogue's types in one region."""

import json
from collections.abc import Collection
from datetime import UTC, date, datetime

from cumulon.cloud.aws.account.ec2_api import (
    Client,
    aws_client,
    ec2_client,
    translating_errors,
)
from cumulon.cloud.aws.account.price_history import spot_records
from cumulon.optimizer.catalog.aws import aws_types
from cumulon.optimizer.catalog.saved import RegionPrices
from cumulon.tiles.errors import BadValueError, RunError

PRICING_REGION = "us-east-1"
"""The Price List API is in few regions, and answers for all."""
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "preInstalledSw": "NA",
    "tenancy": "Shared",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}
"""Each type is also listed with licences, on dedicated hardware and as a reservation."""


def fetch_region_prices(region: str | None) -> RegionPrices:
    region = (ec2 := ec2_client(region)).meta.region_name
    if not (on_demand := _on_demand_prices(region, aws_types())):
        raise BadValueError(f"AWS lists no prices for {region}; check the region's name")
    return RegionPrices(region, date.today(), on_demand, _spot_prices(ec2, on_demand))


def _on_demand_prices(region: str, names: Collection[str]) -> dict[str, float]:
    terms = _PLAIN_LINUX | {"regionCode": region}
    wanted = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in terms.items()]
    with translating_errors("give its on-demand prices (pricing:GetProducts)", "AWS"):
        pages = aws_client("pricing", PRICING_REGION).get_paginator("get_products")
        listed = list(pages.paginate(ServiceCode="AmazonEC2", Filters=wanted).search("PriceList"))
    try:
        return {
            name: price
            for product in map(json.loads, listed)
            if (name := product["product"]["attributes"].get("instanceType")) in names
            for term in product["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
            if (price := float(dimension["pricePerUnit"]["USD"]))
        }
    except (LookupError, TypeError, ValueError) as error:
        raise RunError(
            f"AWS's price list is not in the form that was expected: {error!r}"
        ) from None


def _spot_prices(ec2: Client, names: Collection[str]) -> dict[str, float]:
    """In each type's cheapest zone."""
    now, cheapest = datetime.now(UTC), dict[str, float]()
    # The records are oldest first, so each zone's last one stays.
    latest = {
        (record["InstanceType"], record["AvailabilityZone"]): float(record["SpotPrice"])
        for record in spot_records(ec2, [], None, now, now)
    }
    for (name, _), price in latest.items():
        if price and name in names:
            cheapest[name] = min(price, cheapest.get(name, price))
    return cheapest
