"""From what was rented to what it costs.

The simulators and the EC2 meter both describe a run as a `Usage`, and `make_bill` prices it. Their
figures differ by the `PriceList` that each passes: a forecast's leaves out disks and addresses.
"""

from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from cumulon.optimizer.billing import RULES, Billing
from cumulon.plans.disks import GB
from cumulon.plans.resources import NodePool
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import HOURS_PER_MONTH

Amount = TypeVar("Amount", float, Floats)
"""One number for a real run, or an array with one for each simulated trace."""


class NodeTime(NamedTuple, Generic[Amount]):
    """Each node of `pool` was held for `hours`."""

    pool: NodePool
    hours: Amount
    spot_price: Amount | float = 0.0
    """For a spot pool: the mean price that was billed for those hours."""


class BucketUse(NamedTuple):
    """Each is an `Amount`. Deletes are free, and so are bytes that stay within a region."""

    gets: Any = 0.0
    puts: Any = 0.0
    byte_hours: Any = 0.0


class Usage(NamedTuple, Generic[Amount]):
    node_times: Iterable[NodeTime[Amount]]
    disk_gb_per_node: int = 0
    addresses_per_node: int = 1
    bucket: BucketUse = BucketUse()


class PriceList(NamedTuple):
    """In US dollars. A node's own price is in its machine profile, or is the spot market's."""

    rule: Billing = RULES["fractional"]
    """It is applied to on-demand nodes here. For spot nodes it depends on the prices over time and
    on whether they were reclaimed, so the simulators apply it to find their `spot_price`."""
    disk_per_gb_month: float = 0.0
    address_per_hour: float = 0.0
    per_get: float = 0.0
    per_put: float = 0.0
    bucket_per_gb_month: float = 0.0


AWS_PRICES = PriceList(
    disk_per_gb_month=0.08,
    address_per_hour=0.005,
    per_get=0.0004 / 1000,
    per_put=0.005 / 1000,
    bucket_per_gb_month=0.023,
)
"""The list prices in us-east-1, in December 2026, of gp3, public IPv4 and S3 Standard."""


def forecast_prices(rule: Billing = RULES["fractional"]) -> PriceList:
    """The nodes and the bucket. Disks and addresses are left out."""
    return AWS_PRICES._replace(rule=rule, disk_per_gb_month=0, address_per_hour=0)


class Bill(NamedTuple, Generic[Amount]):
    on_demand: Amount
    spot: Amount
    disks_and_addresses: Amount
    requests: Amount
    storage: Amount

    @property
    def bucket(self) -> Amount:
        return self.requests + self.storage

    @property
    def total(self) -> Amount:
        return self.on_demand + self.spot + self.disks_and_addresses + self.bucket


def hourly_bill(
    pools: Iterable[NodePool], prices: PriceList, disk_gb: int = 0, spot_price: Any = 0.0
) -> Bill[Any]:
    """What holding the pools costs an hour, before any rounding of their time."""
    usage = Usage([NodeTime(pool, 1.0, spot_price) for pool in pools], disk_gb)
    return make_bill(usage, prices._replace(rule=RULES["fractional"]))


def make_bill(usage: Usage[Amount], prices: PriceList) -> Bill[Amount]:
    """An item that was not used, or has no price, is a plain 0 even among arrays."""
    extras_per_node_hour = (
        usage.disk_gb_per_node * prices.disk_per_gb_month / HOURS_PER_MONTH
        + usage.addresses_per_node * prices.address_per_hour
    )
    on_demand: Any = 0.0
    spot: Any = 0.0
    extras: Any = 0.0
    hours: Any
    for pool, hours, spot_price in usage.node_times:
        if pool.is_spot:
            spot += pool.count * hours * spot_price
        elif pool.count:
            on_demand += pool.count * prices.rule.on_demand_cost(
                pool.machine.on_demand_price, hours
            )
        if extras_per_node_hour:
            extras += pool.count * hours * extras_per_node_hour
    gets, puts, byte_hours = usage.bucket
    requests = gets * prices.per_get + puts * prices.per_put
    storage = byte_hours * (prices.bucket_per_gb_month / GB / HOURS_PER_MONTH)
    return Bill(on_demand, spot, extras, requests, storage)
