"""Hourglass's rivals, and slower changes of nodes, in the simulator that prices cumulon's plans."""

import math
from dataclasses import dataclass, fields, replace
from functools import cache, partial

import numpy as np

from cumulon.optimizer.markets import MarketSource
from cumulon.optimizer.markets.recorded import RecordedMarket
from cumulon.optimizer.model.syncs import SyncPlaces, spread_out
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.policy.mode_costs import ModeCosts
from cumulon.optimizer.policy.provisioning import ClusterState, DesiredNodes, Policy
from cumulon.optimizer.search.backtest import FINENESS
from cumulon.optimizer.search.machines.survey import Survey
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.replan import EXPOSURE_STEPS, SYNC_SETS
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.replay import ReplaySimulator, replay_edges
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.optimizer.simulation.work_profile import WorkProfile, exposures
from cumulon.plans.provisioning import Provisioning
from cumulon.tiles.grid import Floats, Mask

HORIZON_RATIO = 3
"""An eager run that has taken so many times the baseline's time is finished on demand."""


class EagerPolicy(Policy):
    """Holds whichever nodes are cheaper now: spot nodes while they can be had, else the reserve.

    With a deadline, it falls back on the reserve once a loss would leave too little time."""

    def __init__(self, costs: ModeCosts, deadline_hours: float) -> None:
        self._costs, self._deadline_hours, self._is_hard = costs, deadline_hours, True

    def may_act(self, has_all_spot: Mask, has_reserve: Mask, has_offer: Mask) -> Mask:
        return np.ones_like(has_reserve)

    def decide(self, now: ClusterState) -> DesiredNodes:
        at_risk = now.left_hours + now.exposed_hours
        must_fall_back = self._needs_reserve(now.hours, at_risk, now.step_hours)
        on_spot = now.is_up & ~must_fall_back
        return DesiredNodes(on_spot, on_spot & now.can_grow, ~on_spot)


@dataclass(frozen=True, eq=False)
class _EagerProfile(WorkProfile):
    deadline_hours: float

    def policy(
        self, known: Provisioning, deadline_hours: float | None, start_hours: float = 0
    ) -> Policy:
        return EagerPolicy(self.mode_costs, self.deadline_hours)


class _Replayer(ReplaySimulator):
    def __init__(self, problem: Problem, clusters: Clusters, workload: Workload) -> None:
        rng, edges = (
            np.random.default_rng(problem.seed),
            replay_edges(problem, [workload], FINENESS),
        )
        paths = draw_paths(problem.market, edges, problem.simulations, rng, 0)
        super().__init__(problem, clusters, paths, rng)

    def play_profile(
        self, profile: WorkProfile, bid: float, known: Provisioning | None = None
    ) -> Outcomes:
        return self._play(profile, bid, known)


def _as_recorded(problem: Problem, source: MarketSource, starts_hours: Floats) -> Problem:
    market = source.build(problem.machines[0], partial(RecordedMarket, starts_hours=starts_hours))
    return replace(problem, market=market, simulations=len(starts_hours))


class EagerSpot:
    """As many spot nodes as the baseline has nodes, bid at the on-demand price. They have cumulon's
    recovery from a bucket, and the syncs that are best for one loss in a run."""

    def __init__(self, fixed: Survey, source: MarketSource, starts_hours: Floats) -> None:
        problem, self._baseline, _ = fixed
        nodes, boot_hours = self._baseline.nodes, problem.start_up_hours
        horizon_hours = HORIZON_RATIO * (boot_hours + self._baseline.hours)
        problem = replace(problem, primary=0, deadline_hours=horizon_hours)
        clusters = Clusters(problem, self._baseline, has_primaries=False)
        workload = clusters[nodes]
        assert workload
        sets = [(), *spread_out(SyncPlaces.of(problem.template).patterns(), SYNC_SETS)]
        hours, exposed = exposures(workload, sets, EXPOSURE_STEPS)
        syncs = sets[int((hours + exposed.mean(axis=1)).argmin())]
        figures = syncs, nodes, boot_hours, problem.prices
        self._profile = WorkProfile.of(clusters.splitter, workload, *figures, loses_parts=False)
        self._replayer = _Replayer(_as_recorded(problem, source, starts_hours), clusters, workload)
        self.play = cache(self._play)

    def _play(self, allowed_hours: float) -> Outcomes:
        """With a fall-back for so many hours after the first nodes are up, if that is finite."""
        profile = self._profile
        if not _has_slack(profile, allowed_hours):
            return self._baseline.outcomes
        parts = {field.name: getattr(profile, field.name) for field in fields(profile)}
        eager = _EagerProfile(**parts, deadline_hours=allowed_hours)
        bid = profile.pools.spot.machine.on_demand_price
        runs = self._replayer.play_profile(eager, bid)
        # The simulator waits out the first start-up in any case. Without spot nodes at launch, an
        # eager run would have asked for on-demand ones at once.
        spared_hours = (self._replayer.paths.peak[0] > bid) * profile.workload.start_up_hours
        return runs._replace(hours=runs.hours - spared_hours)


def with_slower_changes(
    advice: Recommendation, source: MarketSource, starts_hours: Floats, more_hours: float
) -> Outcomes:
    """The plan under cumulon's policy, if new nodes took so much longer to begin work."""
    if (spot := advice.spot) is None:
        return advice.outcomes
    profile = advice.clusters.work_profile(advice.workload, spot.cell.syncs)
    costs = profile.mode_costs
    costs = replace(costs, changeover_hours=costs.changeover_hours + more_hours)
    profile = replace(profile, mode_costs=costs)
    if not _has_slack(profile, advice.problem.allowed_hours or math.inf):
        return advice.baseline_option.outcomes
    problem = _as_recorded(advice.problem, source, starts_hours)
    replayer = _Replayer(problem, advice.clusters, advice.workload)
    return replayer.play_profile(profile, spot.cell.bid, spot.provisioning)


def _has_slack(profile: WorkProfile, allowed_hours: float) -> bool:
    """Otherwise a run must be on demand from its start."""
    costs = profile.mode_costs
    needed_hours = costs.hours_needed(
        costs.work_hours + profile.exposure_hours[0], costs.changeover_hours
    )
    return bool(needed_hours < allowed_hours)
