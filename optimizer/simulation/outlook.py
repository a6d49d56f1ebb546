"""What a plan learns of its market from simulated futures, for its policy to go by."""

from dataclasses import replace

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.policy.availability import (
    MANY_POOLS,
    ONE_POOL,
    Prior,
    RemainingLifetime,
    fit_hazards,
    forced_moves,
)
from cumulon.optimizer.simulation.offers import ZoneOffers
from cumulon.optimizer.usage import PriceList, Usage, make_bill
from cumulon.plans.provisioning import AvailabilityHazards, Provisioning, ZoneOutlook
from cumulon.tiles.grid import Floats

FITTED_TRACES = 1000
WORTH_THE_TRAFFIC = 0.8
"""Of the on-demand price: the most that a node in another zone may cost, with its traffic."""
RANKING_DIGITS = 2
"""Zones whose costs agree so far, as shares of the on-demand price, keep their order."""


def ranked_zones(offers: ZoneOffers, edges_hours: Floats, on_demand_price: float) -> list[int]:
    """By what a run would pay in each alone, with on-demand nodes while it has no others."""
    shares, prices = offers.shares[..., :FITTED_TRACES], offers.prices[..., :FITTED_TRACES]
    savings = (shares * (1 - prices / on_demand_price)).mean(axis=2)
    mean_savings = np.average(savings, axis=0, weights=np.diff(edges_hours))
    return [int(at) for at in np.argsort(-mean_savings.round(RANKING_DIGITS), kind="stable")]


def followed(offers: ZoneOffers, edges_hours: Floats) -> tuple[Floats, Floats, Floats]:
    """By (interval, trace), for a run that moves when it must: the share of its nodes that it can
    have, the part of that which it had before, and their price."""
    if len(offers.zones) == 1:
        return offers.shares[:, 0] * 1.0, offers.lasting_shares[:, 0] * 1.0, offers.prices[:, 0]
    zone, has_moved = forced_moves(offers.shares > 0, edges_hours)
    shares, lasting, prices = (
        np.take_along_axis(each, zone[:, None], 1)[:, 0] * 1.0 for each in offers.arrays
    )
    return shares, lasting * ~has_moved, prices


def fit_provisioning(offers: ZoneOffers, edges_hours: Floats, traits: Traits) -> Provisioning:
    names = offers.zones if len(offers.zones) > 1 else []
    prior = MANY_POOLS if names else ONE_POOL
    zones = tuple(
        ZoneOutlook(name, *_spells_and_price(offers.only([name]), edges_hours, prior))
        for name in names
    )
    spells, price = _spells_and_price(offers, edges_hours, prior, traits.cycle_hours)
    return Provisioning(spells, price, traits.boot_hours, zones=zones)


def _spells_and_price(
    offers: ZoneOffers, edges_hours: Floats, prior: Prior, cycle_hours: float | None = None
) -> tuple[AvailabilityHazards, float]:
    shares, lasting, prices = followed(offers, edges_hours)
    held_hours = shares * np.diff(edges_hours)[:, None]
    price = (held_hours * prices).sum() / held_hours.sum() if held_hours.any() else prices.min()
    replaced = np.maximum(np.minimum(np.roll(shares, 1, axis=0), shares) - lasting, 0)
    moved = replaced if replaced[1:].any() else None
    return fit_hazards(shares > 0, edges_hours, moved, cycle_hours, prior), float(price)


def beside_primaries(
    zones: tuple[ZoneOutlook, ...], workload: Workload, syncs: Syncs, prices: PriceList
) -> tuple[ZoneOutlook, ...]:
    """The primary nodes are in the first zone. Of the others, those whose traffic with it pays.
    Each stay in one is taken to move as many bytes as a whole run."""
    home, *others = zones
    if workload.crossing_bytes is None:
        return (home,)
    synced_bytes = (workload.sync_crossing_bytes * workload.synced([syncs])[:, 0]).sum()
    usage = Usage([], cross_zone_bytes=workload.crossing_bytes + float(synced_bytes))
    cost = float(make_bill(usage, prices).total)
    kept, run_hours = [home], workload.unsynced_hours
    for zone in others:
        ((_, stay_hours),) = RemainingLifetime(zone.spells, run_hours).outlook(
            np.zeros(1), run_hours
        )
        traffic_price = cost / workload.size.transient / max(stay_hours.item(), 1e-9)
        if (
            zone.spot_price + traffic_price
            < WORTH_THE_TRAFFIC * workload.machines[-1].on_demand_price
        ):
            kept.append(replace(zone, traffic_price=traffic_price))
    return tuple(kept)
