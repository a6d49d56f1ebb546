"""Prices plans whose nodes come and go, by replaying their policy on traces. Where a plan bids once
and loses all its nodes together, this agrees with the curves."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import PricePaths, Traits
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.policy.availability import fit_hazards, period_ages
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import Outcomes, even_deviations, on_demand_outcomes
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.run_simulator import RunSimulator, Step, Surcharge
from cumulon.optimizer.simulation.traces import SPARE_RATIO, with_jumps
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.plans.provisioning import Provisioning
from cumulon.tiles.grid import Floats

STEP_SHARE = 1 / 25
"""Of the time so far, or of the shortest run."""
STEPS_BETWEEN_LOSSES = 16
STEPS_TO_DEADLINE = 100
MAX_EVEN_STEPS = 400
FITTED_TRACES = 1000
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


class _Offers(NamedTuple):
    """At one bid, by (interval, trace)."""

    shares: Floats
    prices: Floats
    ages_hours: Floats


class ReplaySimulator:
    """Simulates plans whose nodes come and go. All meet the same market and random speeds."""

    def __init__(
        self,
        problem: Problem,
        clusters: Clusters,
        paths: PricePaths,
        rng: np.random.Generator | None,
    ) -> None:
        """Without `rng`, every run has the predicted speed."""
        self._problem, self._clusters, self.paths = problem, clusters, paths
        count = paths.peak.shape[1]
        self._deviations = rng.permutation(even_deviations(count)) if rng else np.zeros(count)
        # A share of a few nodes is rounded up in some traces and down in others.
        self._rounding = (0.5 + GOLDEN_RATIO * np.arange(count)) % 1
        self._offers = lru_cache(1)(self._offers_at)
        self.provisioning = lru_cache(None)(self._provisioning_at)
        self.loss_rates = lru_cache(None)(self._loss_rates_at)

    def alone(self, workload: Workload) -> Outcomes:
        return on_demand_outcomes(workload, self._problem.prices, self._deviations)

    def play(
        self, workload: Workload, bid: float, syncs: Syncs, known: Provisioning | None = None
    ) -> Outcomes:
        """The policy goes by what is `known` of the market; by default, by these traces."""
        return self._play(self._clusters.work_profile(workload, syncs), bid, known)

    def patient(self, bid: float) -> Provisioning:
        """For a run that waits long for spot nodes before it takes on-demand ones."""
        return replace(self.provisioning(bid), time_limit_hours=self._problem.patient_hours)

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
        policy, wanted = None, workload.size.transient
        if not problem.one_bid:
            known = known or self.provisioning(bid)
            deadline = problem.allowed_hours and problem.allowed_hours - workload.delay_hours
            policy = profile.policy(known, deadline)

        def offered(interval: int) -> Floats:
            nodes: Floats = np.floor(wanted * offers.shares[interval] + self._rounding)
            return nodes

        slowdowns = workload.slowdowns(self._deviations)
        runs = RunSimulator(profile, policy, self._surcharge, slowdowns, offered(0), needs_all)
        edges = self.paths.edges_hours.tolist()
        for at, (start, stop) in enumerate(pairwise(edges)):
            step = Step(start, stop - start, offered(at), offers.prices[at], offers.ages_hours[at])
            if not runs.advance(step):
                break
        return runs.outcomes()

    def _offers_at(self, bid: float) -> _Offers:
        paths = self.paths
        shares = np.where(paths.peak <= bid, 1.0 if paths.capacity is None else paths.capacity, 0)
        pays_bid = getattr(self._problem.billing, "pays_bid", False) and math.isfinite(bid)
        prices = np.broadcast_to(bid, shares.shape) if pays_bid else paths.mean
        return _Offers(shares, prices, period_ages(shares > 0, paths.edges_hours))

    def _provisioning_at(self, bid: float) -> Provisioning:
        shares, prices, _ = (each[:, :FITTED_TRACES] for each in self._offers(bid))
        edges = self.paths.edges_hours
        held_hours = shares * np.diff(edges)[:, None]
        price = (held_hours * prices).sum() / held_hours.sum() if held_hours.any() else prices.min()
        boot_hours = Traits.of(self._problem.market).boot_hours
        hazards, limit_hours = fit_hazards(shares > 0, edges), self._problem.time_limit_hours
        return Provisioning(hazards, float(price), boot_hours, time_limit_hours=limit_hours)

    def _loss_rates_at(self, bid: float) -> Floats:
        """For each edge: the losses so far for each node held, were it replaced at once."""
        shares = self._offers(bid).shares
        lost, held = np.maximum(shares[:-1] - shares[1:], 0).sum(axis=1), shares[:-1].sum(axis=1)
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
