"""Prices plans whose nodes come and go, by replaying their policy on traces. Where a plan bids once
and loses all its nodes together, this agrees with the curves."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from cumulon.optimizer.markets.market import PricePaths, Traits
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.policy.availability import period_ages
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.offers import ZoneOffers, whole_nodes
from cumulon.optimizer.simulation.outcomes import Outcomes, even_deviations, on_demand_outcomes
from cumulon.optimizer.simulation.outlook import (
    FITTED_TRACES,
    beside_primaries,
    fit_provisioning,
    followed,
    ranked_zones,
)
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.run_simulator import RunSimulator, Step
from cumulon.optimizer.simulation.runs import Surcharge
from cumulon.optimizer.simulation.traces import SPARE_RATIO, with_jumps
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.optimizer.simulation.zone_tracker import ZoneTracker
from cumulon.plans.provisioning import Provisioning
from cumulon.tiles.grid import Floats

STEP_SHARE = 1 / 25
"""Of the time so far, or of the shortest run."""
STEPS_BETWEEN_LOSSES = 16
STEPS_TO_DEADLINE = 100
MAX_EVEN_STEPS = 400
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def replay_edges(problem: Problem, workloads: Sequence[Workload], fineness: float = 1) -> Floats:
    """Steps grow with time, but stay well below the time between losses and the deadline."""
    lengths = np.array(
        [(w.unsynced_hours, w.longest_hours, w.alone_hours.sum()) for w in workloads]
    )
    end = min(SPARE_RATIO * lengths[:, 1:].max(), problem.allowed_hours or math.inf)
    limit = problem.allowed_hours or problem.time_limit_hours or math.inf
    if problem.time_limit_hours:
        # Without primary nodes, a run may wait for most of its time. A short one may also be late.
        end = SPARE_RATIO * (limit + 2 * problem.start_up_hours)
    elif not all(workload.size.primary for workload in workloads):
        end = limit
    widest = max(Traits.of(problem.market).spell_hours / STEPS_BETWEEN_LOSSES, end / MAX_EVEN_STEPS)
    widest = min(widest, max(limit, end) / STEPS_TO_DEADLINE)
    edges = [0.0]
    while edges[-1] < end:
        step = min(STEP_SHARE * max(edges[-1], lengths[:, 0].min()), widest)
        edges.append(edges[-1] + step / fineness)
    # Few runs are still waiting by then, so these steps may be longer.
    while edges[-1] < SPARE_RATIO * (problem.patient_hours or 0):
        edges.append(edges[-1] * (1 + STEP_SHARE / fineness))
    return np.array(edges)


class ReplaySimulator:
    """Simulates plans whose nodes come and go. All meet the same market and random speeds."""

    def __init__(
        self,
        problem: Problem,
        clusters: Clusters,
        paths: PricePaths,
        rng: np.random.Generator | None,
        zones: Sequence[str] = (),
    ) -> None:
        """Without `rng`, every run has the predicted speed. `zones` are ranked; by default, as
        these traces rank them."""
        self._problem, self._clusters, self.paths = problem, clusters, paths
        self._traits, self._zones, count = Traits.of(problem.market), zones, paths.peak.shape[-1]
        self._deviations = rng.permutation(even_deviations(count)) if rng else np.zeros(count)
        self._rounding = (0.5 + GOLDEN_RATIO * np.arange(count)) % 1
        self._offers = lru_cache(1)(self._offers_at)
        self._ages_hours = lru_cache(2)(self._ages_hours_in)
        self._fitted = lru_cache(None)(self._fitted_in)
        self.ranked_zones = lru_cache(None)(self._ranked_zones_at)
        self.loss_rates = lru_cache(None)(self._loss_rates_at)

    @property
    def has_one_price(self) -> bool:
        """Whether a single price, which a run can watch, decides if it has spot nodes."""
        return self._traits.has_bidding and self.paths.capacity is None and not self._traits.pools

    def alone(self, workload: Workload) -> Outcomes:
        return on_demand_outcomes(workload, self._problem.prices, self._deviations)

    def play(
        self, workload: Workload, bid: float, syncs: Syncs, known: Provisioning | None = None
    ) -> Outcomes:
        """The policy goes by what is `known` of the market; by default, by these traces."""
        return self._play(self._clusters.work_profile(workload, syncs), bid, known)

    def provisioning(
        self, bid: float, workload: Workload | None = None, syncs: Syncs = ()
    ) -> Provisioning:
        """For the zones that the workload's run should use; by default, for all."""
        known = self._fitted(bid, self.ranked_zones(bid))
        if not (known.zones and workload and workload.size.primary):
            return known
        zones = beside_primaries(known.zones, workload, syncs, self._problem.prices)
        return replace(self._fitted(bid, tuple(zone.name for zone in zones)), zones=zones)

    def patient(self, bid: float) -> Provisioning:
        """For a run that waits long for spot nodes before it takes on-demand ones."""
        return replace(self.provisioning(bid), time_limit_hours=self._problem.patient_hours)

    def waiting_for_best_zone(self, bid: float, known: Provisioning) -> Provisioning:
        """For a run that asks the other zones only to leave its reserve. Until then it can count on
        no more than its best zone gives."""
        best, *others = known.zones
        zones = best, *(replace(zone, is_fallback=True) for zone in others)
        alone = self._fitted(bid, (best.name,))
        return replace(known, spells=alone.spells, spot_price=alone.spot_price, zones=zones)

    def restarting(self, workload: Workload, bid: float) -> Outcomes:
        """A patient run that needs all its nodes at once, and starts afresh after any loss."""
        profile = self._clusters.work_profile(workload, ())
        done_hours = np.linspace(0, profile.mode_costs.work_hours, len(profile.exposure_hours))
        profile = replace(profile, exposure_hours=np.maximum(done_hours, profile.exposure_hours))
        return self._play(profile, bid, self.patient(bid), needs_all=True)

    def _play(
        self, profile: WorkProfile, bid: float, known: Provisioning | None, needs_all: bool = False
    ) -> Outcomes:
        problem, offers, workload = self._problem, self._offers(bid), profile.workload
        policy, wanted, edges = None, workload.size.transient, self.paths.edges_hours
        zones, tracker = self.ranked_zones(bid)[:1], None
        if not problem.one_bid:
            known = known or self.provisioning(bid, workload, profile.syncs)
            deadline = problem.allowed_hours and problem.allowed_hours - workload.delay_hours
            policy = profile.policy(known, deadline)
            outlooks = [zone for zone in known.zones if zone.name in offers.zones]
            zones = tuple(zone.name for zone in outlooks) or zones
            if len(zones) > 1:
                tracker = ZoneTracker(offers, edges, outlooks, wanted, self._rounding)
                stakes = profile.stakes(profile.mode_costs.work_hours, 0.0, math.inf)
                every = np.arange(len(self._rounding))
                tracker.ask(every, lambda _: stakes, np.zeros(len(every), bool))
        home, ages_hours = offers.zones.index(zones[0]), self._ages_hours(bid, zones)

        def market_in(interval: int) -> tuple[Floats, Floats | None, Floats]:
            if tracker:
                tracker.interval = interval
                return tracker.here()
            offered, lasting = (
                whole_nodes(offers.shares[interval, home], wanted, self._rounding),
                None,
            )
            if offers.lasting_shares is not offers.shares:
                lasting = whole_nodes(offers.lasting_shares[interval, home], wanted, self._rounding)
            return offered, lasting, offers.prices[interval, home]

        slowdowns, at_launch = workload.slowdowns(self._deviations), market_in(0)[0]
        runs = RunSimulator(
            profile, policy, self._surcharge, slowdowns, at_launch, needs_all, tracker
        )
        for at, (start, stop) in enumerate(pairwise(edges.tolist())):
            offered, lasting, prices = market_in(at)
            if not runs.advance(
                Step(start, stop - start, offered, prices, ages_hours[at], lasting)
            ):
                break
        return runs.outcomes()

    def _offers_at(self, bid: float) -> ZoneOffers:
        pays_bid = getattr(self._problem.billing, "pays_bid", False)
        return ZoneOffers.of(self.paths, self._traits, bid, pays_bid)

    def _ranked_zones_at(self, bid: float) -> tuple[str, ...]:
        if self._zones or not self._traits.pools:
            return tuple(self._zones) or (self._traits.zone,)
        offers, price = self._offers(bid), self._clusters.transient_machine.on_demand_price
        return tuple(offers.zones[at] for at in ranked_zones(offers, self.paths.edges_hours, price))

    def _ages_hours_in(self, bid: float, zones: tuple[str, ...]) -> Sequence[Floats | None]:
        """By interval: since any of the zones began to have nodes, or all ceased to. A run sees
        that only where the price decides it."""
        if self.paths.capacity is not None or not self._traits.has_bidding:
            return [None] * len(self.paths.peak)
        offers = self._offers(bid)
        is_up = np.any([offers.shares[:, offers.zones.index(zone)] > 0 for zone in zones], axis=0)
        return list(period_ages(is_up, self.paths.edges_hours))

    def _fitted_in(self, bid: float, zones: tuple[str, ...]) -> Provisioning:
        offers = self._offers(bid).only(zones, FITTED_TRACES)
        known = fit_provisioning(offers, self.paths.edges_hours, self._traits)
        return replace(known, time_limit_hours=self._problem.aim_hours)

    def _loss_rates_at(self, bid: float) -> Floats:
        """For each edge: the losses so far for each node held, were it replaced at once."""
        stays = self._clusters.primary or self._problem.one_bid
        offers = self._offers(bid).only(self.ranked_zones(bid)[: 1 if stays else None])
        shares, lasting, _ = followed(offers, self.paths.edges_hours)
        lost, held = np.maximum(shares[:-1] - lasting[1:], 0).sum(axis=1), shares[:-1].sum(axis=1)
        return np.concat([[0, 0], np.cumsum(lost / np.maximum(held, 1e-9))])

    @cached_property
    def _surcharge(self) -> Surcharge | None:
        """A lease is billed as if its mean price had held throughout."""
        billing, edges = self._problem.billing, self.paths.edges_hours
        edges = np.union1d(edges, np.geomspace(edges[1] / 100, edges[-1], 200))
        edges = with_jumps(edges, billing, edges[1], edges[-1])
        if waived_hours := getattr(billing, "waived_hours", 0):
            edges = np.union1d(edges, [waived_hours * (1 - 1e-9), waived_hours])
        flat = np.ones((len(edges) - 1, 1))
        extra = [
            billing.spot_costs(PricePaths(edges, flat, flat), reclaimed)[:, 0] - edges
            for reclaimed in (False, True)
        ]
        if np.abs(extra).max() < 1e-9 * edges[-1]:
            return None
        return lambda hours, reclaimed: np.interp(hours, edges, extra[reclaimed])
