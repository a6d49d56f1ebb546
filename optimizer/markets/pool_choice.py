"""The pools that a plan for one machine type may use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cumulon.optimizer.catalog import region_name
from cumulon.optimizer.catalog.aws import CATALOG_REGION
from cumulon.optimizer.catalog.stand_ins import RULES, checked_rule, stand_ins
from cumulon.optimizer.markets.histories.evidence import Histories, PoolHistories, histories_of
from cumulon.plans.provisioning import SpotPool
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError

ASSUMED_ZONES = "abc"


class PricedPools(NamedTuple):
    pools: tuple[SpotPool, ...]
    prices: tuple[float, ...]
    stand_ins: tuple[Machine, ...]


@dataclass(frozen=True)
class PoolChoice:
    machines: Mapping[str, Machine] = field(default_factory=dict)
    """All that are known, by their names in lower case."""
    region: str = CATALOG_REGION
    zones: tuple[str, ...] = ()
    """By default all of a history's, or three assumed ones."""
    rule: str = RULES[0]

    @classmethod
    def of(
        cls,
        machines: Mapping[str, Machine],
        region: str | None,
        zones: str | Sequence[str] | None,
        rule: str,
    ) -> "PoolChoice":
        """From what the user gave."""
        names = zones.split(",") if isinstance(zones, str) else zones or ()
        if not isinstance(names, Iterable):
            raise BadValueError(f"zones must be names such as 'a,b', not {zones!r}")
        kept = dict.fromkeys(filter(None, (str(name).strip().lower() for name in names)))
        return cls(machines, region or CATALOG_REGION, tuple(kept), checked_rule(rule))

    def in_region(self, zones: Iterable[str]) -> tuple[str, ...]:
        """A letter stands for the region's zone that ends in it."""
        return tuple(dict.fromkeys(self.region + z if len(z) == 1 else z for z in zones))

    def assumed(self, machine: Machine, price: float) -> PricedPools:
        """Where there is no history. A stand-in is never taken to be the cheaper, since nothing
        says that it has nodes at that price."""
        zones = self.in_region(self.zones or ASSUMED_ZONES)
        for zone in zones:
            if zone[:-1] != self.region or not zone[-1].isalpha():
                raise BadValueError(
                    f"{zone!r} is no zone of {self.region}, such as {self.region}a. For another "
                    f"region, give --region {region_name(zone)}"
                )
        others: tuple[Machine, ...] = ()
        prices = {machine.name: price}
        if (listed := self.machines.get(machine.name.lower())) and listed.spot_price:
            priced = (each for each in self.machines.values() if each.spot_price)
            others = stand_ins(replace(machine, spot_price=listed.spot_price), priced, self.rule)
            prices |= {
                m.name: price * max((m.spot_price or 0) / listed.spot_price, 1) for m in others
            }
        pools = tuple(SpotPool(zone, name) for zone in zones for name in prices)
        return PricedPools(pools, tuple(prices[pool.machine] for pool in pools), others)

    def in_zones(self, evidence: Histories) -> Histories:
        """A letter stands for the zone that ends in it."""
        histories, kept = histories_of(evidence), set()
        for zone in self.zones:
            if not (
                found := {h for h in histories if zone in (h.zone.lower(), h.zone.lower()[-1:])}
            ):
                known = ", ".join(sorted({each.zone or "an unnamed one" for each in histories}))
                raise BadValueError(f"the market has no zone {zone!r}; it has {known}")
            kept |= found
        return PoolHistories.of([each for each in histories if each in kept]) if kept else evidence

    def of_types(
        self, evidence: PoolHistories, machine: Machine, price: float | None
    ) -> tuple[Histories, tuple[Machine, ...]]:
        """Of a history of several types: the machine's pools and those of its stand-ins, which
        are returned too. A `price` is for the machine, and theirs are in proportion."""
        evidence.of_types([machine.name])
        names = {each.instance_type.lower() for each in evidence.histories}
        # A history's prices change, so it is the on-demand ones that say which types are alike.
        listed = (replace(self.machines[n], spot_price=None) for n in names & self.machines.keys())
        others = stand_ins(machine, listed, self.rule)
        kept = {each.name.lower(): each for each in (machine, *others)}
        histories = histories_of(evidence.of_types(kept))
        if price:
            prices = {
                n: price * m.on_demand_price / machine.on_demand_price for n, m in kept.items()
            }
            histories = [
                replace(each, prices=[prices[each.instance_type.lower()]] * len(each.hours))
                for each in histories
            ]
        return PoolHistories.of(histories), others
