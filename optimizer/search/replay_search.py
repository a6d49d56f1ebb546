"""The search for plans that bid again or lose only some nodes. Each cell needs a simulation of its
own, so fewer are tried."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from cumulon.optimizer.markets.market import NO_BID, Traits
from cumulon.optimizer.model.syncs import Syncs, spread_out
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.policy.mode_costs import Mode
from cumulon.optimizer.search.bids import bid_ladder
from cumulon.optimizer.search.grid_search import GridSearch
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.simulation.replay import ReplaySimulator, replay_edges
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.optimizer.simulation.work_profile import exposures
from cumulon.optimizer.usage import Usage, hourly_bill, make_bill
from cumulon.tiles.grid import Floats

TRACES, BIDS, COUNTS = 1000, 8, 10
ROUGH_TRACES, ROUGH_BIDS, ROUGH_COUNTS = 400, 3, 5
ALL_SETS_PLACES = 7
RANKING_STEPS = 64
CAUTION = 3
"""The second set of syncs that a cell tries counts a loss as this many times as costly."""
GUARD_MARGIN = 0.03
"""Of a deadline: the policy calls for the reserve a few of its steps early."""
CONTENDING_RATIO = 1.1
"""Only cells that cost at most so many times the best get that second try."""
REFINED_BIDS = 3
POLISHED_SETS, POLISHING_STEPS = 8, 2
TAKE_PRICE_STEPS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
"""From a low price to the bid, on a logarithmic scale."""
LOW_PRICE_QUANTILE = 0.05
WORTH_WAITING = 0.01
"""Of the cost. Real prices may not fall as the model's do, so a smaller gain is not worth it."""
NEARLY_ALL_GAIN = 0.85


class ReplaySearch(GridSearch):
    @property
    def coarse_counts(self) -> int | None:
        if self.is_rough:
            return ROUGH_COUNTS
        return None if self.problem.thorough else COUNTS

    def fresh_simulator(self, rng: np.random.Generator | None = None) -> ReplaySimulator:
        rng = rng or self._rngs()[1]
        return ReplaySimulator(self.problem, self.clusters, self.paths(rng), rng)

    def with_better_syncs(self, cell: Cell) -> Cell:
        """With syncs moved, added or removed, if the replay bears that out."""
        for _ in range(0 if self.is_rough else POLISHING_STEPS):
            sets = self._places.nearby(cell.syncs)
            if not sets:
                break
            costs = self._overheads(cell.transient, sets, [cell.bid])[0].min(axis=0)
            likely = [sets[at] for at in costs.argsort(kind="stable")[:POLISHED_SETS]]
            others = (self._cell(cell.transient, cell.bid, syncs) for syncs in likely)
            if (best := self._ranked([cell, *others])[0]) is cell:
                break
            cell = best
        return cell

    def take_price(self, cell: Cell) -> float | None:
        """The price at which the cell's run should take nodes again, if it pays to wait for one
        below the bid."""
        problem, paths = self.problem, self._simulator.paths
        # In a real run, the first nodes after a delay would wait for that price too.
        if problem.one_bid or self.delay_hours or not self._simulator.has_one_price:
            return None
        is_up = paths.peak <= cell.bid
        if is_up.all() or not is_up.any():
            return None
        low, gains = float(np.quantile(paths.mean[is_up], LOW_PRICE_QUANTILE)), {}
        for step in TAKE_PRICE_STEPS:
            price = float(f"{low ** (1 - step) * cell.bid**step:.3g}")
            tried = self._cell(cell.transient, cell.bid, cell.syncs, price)
            if tried.is_feasible(problem.least_chance):
                gains[price] = 1 - tried.expected_cost / cell.expected_cost
        if (most := max(gains.values(), default=0)) < WORTH_WAITING:
            return None
        # A real run also sees the short dips that these steps miss, which favours a low price.
        return min(price for price, gain in gains.items() if gain >= NEARLY_ALL_GAIN * most)

    def _edges_for(self, workloads: Sequence[Workload]) -> Floats:
        return replay_edges(self.problem, workloads)

    def _prepare(self) -> None:
        problem, rng = self.problem, self._rngs()[0]
        count = min(problem.simulations, ROUGH_TRACES if self.is_rough else TRACES)
        paths = draw_paths(problem.market, self._edges, count, rng, self.delay_hours)
        self._simulator = ReplaySimulator(problem, self.clusters, paths, rng)
        self.bids = [NO_BID]
        if Traits.of(problem.market).has_bidding:
            # A run can wait for a price below today's.
            lowest = min(problem.market.start_price, float(np.quantile(paths.mean, 0.1)) or np.inf)
            usual, high = bid_ladder(lowest, self.clusters.transient_machine.on_demand_price)
            ladder = np.array(usual + high)
            # Above the highest price, all bids fare alike.
            highest = paths.peak[paths.peak < np.inf].max(initial=0)
            ladder = ladder[: ladder.searchsorted(highest) + 2]
            wanted = np.geomspace(ladder[0], ladder[-1], ROUGH_BIDS if self.is_rough else BIDS)
            rungs = np.unique(ladder.searchsorted(wanted * (1 - 1e-9)))
            self.bids = ladder.tolist() if self.coarse_counts is None else ladder[rungs].tolist()

    @cached_property
    def _sets(self) -> Sequence[Syncs]:
        places = self._places
        few = len(places.choices) <= ALL_SETS_PLACES
        return places.all_sets() if few else spread_out(places.patterns(), 128)

    def _untried_syncs(self, transient: int, bid: float) -> Syncs:
        ((cheap, careful),) = self._overheads(transient, self._sets, [bid]).argmin(axis=2).tolist()
        sets: list[Syncs] = [self._sets[cheap], self._sets[careful]]
        if cheap == careful:
            return sets[0]
        return self._ranked(self._cell(transient, bid, syncs) for syncs in sets)[0].syncs

    def _fill(self, counts: Sequence[int], on_progress: Callable[[float], None]) -> None:
        pool = self._sets
        bids, cells = self.bids, [cell for row in self._found.values() for cell in row]
        if cells:
            # Counts that are tried later only refine the best bids.
            bids = list(dict.fromkeys(cell.bid for cell in self._ranked(cells)))
            bids = sorted(bids[: 1 if self.is_rough else REFINED_BIDS])
        chosen = {count: self._overheads(count, pool, bids).argmin(axis=2) for count in counts}
        tries = [(n, bid, chosen[n][at]) for at, bid in enumerate(bids) for n in counts]
        firsts = []
        for count, bid, (cheap, _) in tries:
            firsts.append(self._cell(count, bid, pool[cheap]))
            on_progress(len(firsts) / len(tries))
        safe = (c for c in cells + firsts if c.is_feasible(self.problem.least_chance))
        most = CONTENDING_RATIO * min((cell.expected_cost for cell in safe), default=self.budget)
        for cell, (count, bid, (cheap, careful)) in zip(firsts, tries, strict=True):
            if cheap != careful and cell.expected_cost <= most:
                cell = self._ranked([cell, self._cell(count, bid, pool[careful])])[0]
            self._found.setdefault(count, []).append(cell)

    def _overheads(self, transient: int, sets: Sequence[Syncs], bids: Sequence[float]) -> Floats:
        """A rough cost by bid, caution and set: that of a run without a hit, plus the work at risk
        at each moment times the hazard then. So syncs go where a loss is likely and would undo
        much."""
        workload, simulator = self.workload(transient), self._simulator
        no_hit_hours, exposed = exposures(workload, sets, RANKING_STEPS)
        times = no_hit_hours[:, None] * np.linspace(0, 1, RANKING_STEPS + 1)
        reserve_cost = self._calm_reserve_costs(workload, times, exposed)
        exposed = (exposed[:, 1:] + exposed[:, :-1]) / 2
        pools, prices, found = workload.pools(), self.problem.prices, []
        bucket = workload.bucket_use(workload.synced(sets), no_hit_hours)
        bucket_cost = make_bill(Usage([], bucket=bucket), prices).total
        on_demand = pools.primary if pools.primary.count else replace(pools.spot, is_spot=False)
        on_demand_rate = hourly_bill([on_demand], prices, workload.disk_gb).total
        held = pools.steady, pools.spot
        for bid in bids:
            spot_price = simulator.provisioning(bid).spot_price
            no_hit_cost = (
                no_hit_hours * hourly_bill(held, prices, workload.disk_gb, spot_price).total
            )
            losses = np.diff(np.interp(times, self._edges, simulator.loss_rates(bid)), axis=1)
            undone_hours = (losses * exposed).sum(axis=1)
            # Work is redone on new spot nodes at best, and on on-demand nodes at worst.
            rates = no_hit_cost.min() / workload.alone_hours.sum(), CAUTION * on_demand_rate
            calm_cost = no_hit_cost + bucket_cost + reserve_cost
            found.append([calm_cost + rate * undone_hours for rate in rates])
        return np.array(found)

    def _calm_reserve_costs(self, workload: Workload, times: Floats, exposed: Floats) -> Floats:
        """By set. With too much work at risk, a deadline calls for the reserve even without a hit.
        So syncs pay on a calm market too, unless they slow the reserve so much that it is late."""
        allowed_hours = self.problem.allowed_hours
        if not allowed_hours or self.problem.one_bid:
            return np.zeros(len(times))
        costs = self.clusters.work_profile(workload, ()).mode_costs
        left = costs.work_hours * np.linspace(1, 0, times.shape[1])
        needed = costs.hours_needed(left + exposed, costs.changeover_hours)
        is_late = workload.delay_hours + times + needed > (1 - GUARD_MARGIN) * allowed_hours
        hours = costs.changeover_hours + left / costs.speeds[Mode.RESERVE]
        rate = costs.rates[Mode.RESERVE] - costs.rates[Mode.ALONE]
        slowed = (costs.work_hours + exposed[:, 0]) * times[:, -1] / times[:, -1].min()
        at_best = workload.delay_hours + costs.hours_needed(slowed, costs.changeover_hours)
        return np.asarray(
            rate * ((is_late * hours).max(axis=1) + (at_best > allowed_hours) * allowed_hours)
        )

    def _cell(
        self, transient: int, bid: float, syncs: Syncs, take_price: float | None = None
    ) -> Cell:
        workload, simulator = self.workload(transient), self._simulator
        known = None
        if take_price:
            known = replace(simulator.provisioning(bid, workload, syncs), take_price=take_price)
        outcomes = simulator.play(workload, bid, syncs, known)
        is_in_time = self.clusters.is_in_time(workload, syncs, outcomes)
        chance = outcomes.chance_within(self.budget)
        return Cell(transient, bid, syncs, outcomes.expected_cost, chance, is_in_time)
