"""Models of future spot prices and capacity."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cumulon.optimizer.catalog.aws import aws_types
from cumulon.optimizer.durations import Duration, optional_hours
from cumulon.optimizer.markets.cyclic import CyclicMarket
from cumulon.optimizer.markets.fitted import FittedMarket
from cumulon.optimizer.markets.histories import read_market_file
from cumulon.optimizer.markets.histories.evidence import (
    Advisory,
    Histories,
    Lifetimes,
    PoolHistories,
    histories_of,
)
from cumulon.optimizer.markets.histories.folders import Paths
from cumulon.optimizer.markets.histories.saved import MarketTerms, SavedModel
from cumulon.optimizer.markets.market import Market
from cumulon.optimizer.markets.pool_choice import PoolChoice
from cumulon.optimizer.markets.random_walk import EC2_2014
from cumulon.optimizer.markets.reclaims import (
    CLOUDS,
    USUAL_BOOT_HOURS,
    USUAL_WAIT_HOURS,
    CautiousMarket,
    FlatPrice,
    Reclaiming,
    advised_survival,
)
from cumulon.optimizer.markets.recorded import RecordedMarket
from cumulon.optimizer.markets.survival import Survival
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import as_path
from cumulon.tiles.units import format_dollars

PRESETS: dict[str, Market] = {"ec2-2014": EC2_2014}


def market_terms(
    cycle: str | None = None,
    spot_price: float | None = None,
    interruptions_per_hour: float | None = None,
    boot_time: Duration | None = None,
    capacity_wait: Duration | None = None,
    max_lifetime: Duration | None = None,
) -> MarketTerms:
    return MarketTerms(
        cycle,
        spot_price,
        interruptions_per_hour,
        optional_hours("boot_time", boot_time, may_be_zero=True),
        optional_hours("capacity_wait", capacity_wait, may_be_zero=True),
        optional_hours("max_lifetime", max_lifetime),
    )


class MarketSource:
    """A model, a preset's name or a file, with the user's terms. Its price may have to wait until
    the machine type is known."""

    def __init__(
        self,
        market: Market | SavedModel | Paths,
        series: str | None = None,
        terms: MarketTerms | None = None,
    ) -> None:
        self.terms, self.known = terms or MarketTerms(), _look_up(market, series)
        self.evidence = self.known.evidence if isinstance(self.known, SavedModel) else None
        if isinstance(self.known, SavedModel):
            self.terms = self.known.terms.overridden(self.terms)
        if self.terms.cycle is not None and not isinstance(self.evidence, Histories):
            raise BadValueError("a series or a cycle can only be chosen from a history file")
        if isinstance(self.known, Market) and (
            others := {"spot_price", "boot_hours"} & self.terms.given().keys()
        ):
            what = "spot price" if "spot_price" in others else "boot time"
            raise BadValueError(
                f"this market has its own {what}. To give one, use {', '.join(CLOUDS)} or a file"
            )
        self.instance_type: str = getattr(self.evidence or self.known, "instance_type", "")
        self.choice = PoolChoice()

    def choose_pools(self, choice: PoolChoice) -> None:
        self.choice = choice
        if isinstance(self.evidence, Histories):
            self.evidence = choice.in_zones(self.evidence)
            self.instance_type = self.evidence.instance_type
        elif choice.zones and self.known != "aws":
            raise BadValueError("zones can only be chosen from a history, or on the market aws")

    @property
    def named_zones(self) -> tuple[str, ...]:
        """The full names of those that the user chose, if any."""
        if self.choice.zones and isinstance(self.evidence, Histories):
            return tuple(dict.fromkeys(each.zone for each in histories_of(self.evidence)))
        return self.choice.in_region(self.choice.zones)

    @property
    def types(self) -> dict[str, float | None]:
        """Of a history of several: each in lower case, with the lowest of its last prices."""
        found: dict[str, float | None] = {}
        if isinstance(self.evidence, PoolHistories):
            for each in sorted(self.evidence.histories, key=lambda h: (h.prices or [0])[-1]):
                found.setdefault(
                    each.instance_type.lower(), each.prices[-1] if each.prices else None
                )
        return found if len(found) > 1 else {}

    @property
    def has_one_price(self) -> bool:
        """Whichever type the spot nodes have."""
        return self.has_price and not self.types

    def with_history(self, history: Histories) -> "MarketSource":
        source = MarketSource(SavedModel.of(history), terms=self.terms)
        source.choice = self.choice
        return source

    @property
    def has_price(self) -> bool:
        is_priced = isinstance(self.evidence, Histories) and histories_of(self.evidence)[0].prices
        has_own = isinstance(self.known, Market) or is_priced
        return bool(has_own or self.terms.spot_price)

    def price_for(self, machine: Machine | None) -> float | None:
        """None if the market has prices of its own."""
        if self.has_price:
            return self.terms.spot_price
        if machine and isinstance(self.evidence, Advisory):
            return (1 - self.evidence.saving) * machine.on_demand_price
        if machine and machine.spot_price:
            return machine.spot_price
        known = f", and there is none for {machine.name}" if machine else ""
        raise BadValueError(f"the market gives no spot price{known}. Give one with --spot-price")

    @property
    def boot_hours(self) -> float:
        return USUAL_BOOT_HOURS if self.terms.boot_hours is None else self.terms.boot_hours

    def build(
        self,
        machine: Machine | None = None,
        from_history: Callable[
            [Histories, float | None, float], FittedMarket | RecordedMarket
        ] = FittedMarket,
    ) -> Market:
        known, evidence, terms = self.known, self.evidence, self.terms
        price, rate = self.price_for(machine), terms.interruptions_per_hour
        survivals = [] if rate is None else [Survival.at_rate(rate)]
        wait_hours = USUAL_WAIT_HOURS if terms.wait_hours is None else terms.wait_hours
        if isinstance(known, Market):
            market = known
        elif isinstance(evidence, PoolHistories) and machine and self.types:
            kept, stand_ins = self.choice.of_types(evidence, machine, price)
            market = of_types = from_history(kept, None, self.boot_hours)
            of_types.stand_ins = stand_ins
        elif isinstance(evidence, Histories):
            market = from_history(evidence, price, self.boot_hours)
        else:
            assert price
            flat = self._flat(price)
            market = self._with_assumed_pools(flat, machine) if machine and known == "aws" else flat
            if isinstance(evidence, Lifetimes):
                survivals.append(Survival.of(evidence))
            elif rate is None:
                usual = self._advised(machine).capped(terms.max_lifetime_hours or math.inf)
                return CautiousMarket(market, usual, wait_hours)
            elif evidence:
                survivals.append(self._advised(machine))
        if terms.max_lifetime_hours:
            first, *others = survivals or [Survival.at_rate(0)]
            survivals = [first.capped(terms.max_lifetime_hours), *others]
        if terms.wait_hours is not None and not survivals:
            raise BadValueError("capacity_wait needs interruptions_per_hour or max_lifetime")
        for survival in survivals:
            market = Reclaiming(market, survival, wait_hours)
        return market

    def fit(self, machine: Machine | None = None, any_time: bool = False) -> Market:
        def fitted(history: Histories, price: float | None, boot_hours: float) -> FittedMarket:
            if self.terms.cycle is not None:
                return CyclicMarket(history, price, boot_hours, self.terms.cycle)
            return FittedMarket(history, price, boot_hours, any_time)

        return self.build(machine, fitted)

    def _flat(self, price: float) -> FlatPrice:
        stays = f"The price stays at {format_dollars(price)} an hour."
        if isinstance(self.known, str):
            cloud = CLOUDS[self.known]
            return FlatPrice(f"{cloud.rule} {stays}", price, self.boot_hours, cloud.billing)
        evidence = self.evidence
        assert isinstance(evidence, Lifetimes | Advisory)
        if isinstance(evidence, Lifetimes):
            source = f"Fitted to {len(evidence.hours):,} lifetimes of {evidence.series}."
        else:
            source = f"From the Spot Advisor's figures for {evidence.series}."
        where = evidence.instance_type, evidence.zone
        return FlatPrice(f"{source} {stays}", price, self.boot_hours, "per-second", *where)

    def _with_assumed_pools(self, market: FlatPrice, machine: Machine) -> FlatPrice:
        pools, prices, others = self.choice.assumed(machine, market.start_price)
        if len(pools) == 1:
            return replace(market, zone=pools[0].zone)
        return replace(market, pools=pools, pool_prices=prices, stand_ins=others)

    def _advised(self, machine: Machine | None) -> Survival:
        if isinstance(self.evidence, Advisory):
            return advised_survival(self.evidence.monthly_loss)
        listed = self.known == "aws" and machine and aws_types().get(machine.name.lower())
        return advised_survival((listed and listed.monthly_loss) or 0)


def _look_up(market: Market | SavedModel | Paths, series: str | None) -> Market | SavedModel | str:
    found: Market | SavedModel | str
    if isinstance(market, Market | SavedModel):
        found = market
    elif isinstance(market, list | tuple):
        return read_market_file(market, series)
    elif (name := str(path := as_path(market, "market")).lower()) in (*PRESETS, *CLOUDS):
        found = PRESETS.get(name, name)
    elif not path.exists() and path == Path(path.stem):
        raise BadValueError(
            f"unknown market {str(path)!r}: name a preset ({', '.join([*PRESETS, *CLOUDS])}) or a "
            "history file"
        )
    else:
        return read_market_file(path, series)
    if series is not None:
        raise BadValueError("a series or a cycle can only be chosen from a history file")
    return found
