from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.model.syncs import SyncPlaces
from cumulon.optimizer.search.bids import bid_ladder
from cumulon.optimizer.search.curve_search import CurveSearch
from cumulon.optimizer.search.machines.survey import survey
from cumulon.optimizer.search.sync_search import SyncSearch
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import OneBidSimulator
from tests.support.helpers import price_records, write_history
from tests.support.marks import seeds, slow, slow_except
from tests.support.paper import multiply_chain
from tests.support.plain_search import PlainCell
from tests.unit.optimizer.support import (
    COMPUTE_ONLY,
    FlatMarket,
    evaluator_for,
    gnmf,
    plan_small,
    square_chain,
    workload_of,
)

BIDS = (0.02, 0.06, 0.15, 0.4, 1.3)
PROGRAMS = [paper_rsvd_1(), gnmf(), square_chain(6, 30_720), multiply_chain(12, read_factor=1)]


def searches(program, sigma, counts=(1, 9, 40, 120), traces=1500):
    slow_links = replace(C1_MEDIUM, egress_bytes_per_second=60e6)
    budget = 1.05 * 3 * 0.145 * workload_of(program, 3, 0, slow_links).unsynced_hours
    for count in counts:
        workload = workload_of(program, 3, count, slow_links)
        evaluator, paths = evaluator_for(workload, BIDS, budget, count=traces)
        yield (
            SyncSearch(evaluator, SyncPlaces.of(program.template), sigma),
            evaluator,
            paths,
            budget,
        )


@pytest.mark.parametrize("search", ["brief_advice", slow("paper_advice")])
def test_the_papers_rsvd_1_saves_at_least_15_percent(search, request):
    paper_advice = request.getfixturevalue(search)
    assert paper_advice.baseline.cost == pytest.approx(5.09, abs=0.005)
    assert paper_advice.baseline.hours == pytest.approx(11.7, abs=0.05)
    assert paper_advice.saving >= 0.15
    assert paper_advice.p_within_budget >= 0.9
    assert paper_advice.budget == pytest.approx(1.05 * paper_advice.baseline.cost)


@pytest.mark.slow
def test_the_grid_has_every_node_count_and_goes_past_twice_on_demand(paper_advice):
    bids = sorted({cell.bid for cell in paper_advice.grid})
    assert bids[:28] == [cents / 100 for cents in range(2, 30)]
    assert bids[-1] > 0.29
    assert len(paper_advice.grid) == 151 * len(bids)


def test_bids_stop_at_twice_on_demand_when_the_cost_stands_still():
    assert max(cell.bid for cell in plan_small(FlatMarket(0.02, 0.1)).grid) == 0.29


def test_bid_steps_follow_the_machines_price():
    assert bid_ladder(0.0031, 0.0104)[0][:3] == [0.0035, 0.004, 0.0045]
    assert bid_ladder(0.38, 2.4)[0][:3] == [0.4, 0.5, 0.6]
    assert bid_ladder(26, 2.6) == ([26], [])


@pytest.mark.parametrize("program", slow_except(PROGRAMS, PROGRAMS[0]))
def test_the_greedy_search_agrees_with_the_plain_oracle(program):
    cells = []
    for search, evaluator, paths, budget in searches(program, 0.9, traces=400):
        workload, simulator = evaluator.workload, OneBidSimulator(evaluator.traces)
        for cell in search.cells(search.greedy(range(len(BIDS)))):
            plain = PlainCell(workload, paths, 0.145, cell.bid)
            syncs, cost, chance = plain.search(budget, 0.9)
            assert (tuple(sync.job for sync in cell.syncs), cell.p_within_budget) == (syncs, chance)
            assert cell.expected_cost == pytest.approx(cost, rel=1e-9)
            played = simulator.play(workload, cell.bid, cell.syncs)
            np.testing.assert_allclose(played.cost, plain.costs(set(syncs)))
            cells.append(cell)
    assert any(cell.syncs for cell in cells)
    assert any(cell.p_within_budget < 0.9 for cell in cells)


@pytest.mark.parametrize("sigma", [0, 0.9])
@pytest.mark.parametrize("program", slow_except(PROGRAMS, PROGRAMS[0], PROGRAMS[2]))
def test_improved_syncs_are_near_the_best_of_all_and_never_worse_than_greedy(program, sigma):
    every_set, gains = SyncPlaces.of(program.template).all_sets(), []
    for search, evaluator, _, _ in searches(program, sigma, counts=(9, 60)):
        greedy = search.greedy(range(len(BIDS)))
        rows = evaluator.rows(every_set)
        for bid, (before, after) in enumerate(
            zip(search.cells(greedy), search.cells(search.improved(greedy)), strict=True)
        ):
            if before.is_feasible(sigma):
                assert after.is_feasible(sigma)
                assert after.expected_cost <= before.expected_cost
                gains.append(before.expected_cost - after.expected_cost)
            if after.is_feasible(sigma):
                safe = rows[evaluator.chances_within(rows, np.array(bid)) >= sigma]
                assert after.expected_cost <= 1.005 * evaluator.expected_costs(safe, bid).min()
    assert gains


def test_moving_and_removing_syncs_does_improve_on_greedy():
    tried = [search for search, *_ in searches(PROGRAMS[0], 0, counts=[20, 60, 120])]
    greedy = [search.greedy(range(len(BIDS))) for search in tried]
    assert [search.improved(each) for search, each in zip(tried, greedy, strict=True)] != greedy


def test_the_second_phase_adds_syncs_that_cost_more_but_lower_the_risk():
    program = paper_rsvd_1()
    evaluator, _ = evaluator_for(workload_of(program, 3, 90), [0.3], 5.34, count=4000)
    both = (SyncSearch(evaluator, SyncPlaces.of(program.template), sigma) for sigma in (0, 1))
    cheapest, safest = (search.cells(search.greedy([0]))[0] for search in both)
    assert set(cheapest.syncs) < set(safest.syncs)
    assert cheapest.expected_cost < safest.expected_cost
    assert cheapest.p_within_budget < safest.p_within_budget


def test_cost_and_risk_match_closed_forms_within_the_stated_error():
    """One job: a hit at t keeps only the primary node's work, so it ends when it would alone."""
    machine, alone = replace(COMPUTE_ONLY, on_demand_price=1.0), 2 * 24_000**3 / 1e9 / 3600
    terms = {"machine": machine, "market": FlatMarket(0.2, 0.3), "primary": 1, "max_transient": 3}
    cost_scores, chance_scores = [], []
    for seed in range(12):
        advice = cm.optimize(square_chain(1, 24_000), **terms, sigma=0, seed=seed, one_bid=True)
        nodes = advice.transient
        lucky = np.exp(-0.3 * alone / (1 + nodes))
        cost = lucky * alone / (1 + nodes) + (1 - lucky) * alone + nodes * 0.2 * (1 - lucky) / 0.3
        chance = lucky + 1 - np.exp(-0.3 * 0.05 * alone / (nodes * 0.2))
        cost_scores.append((advice.expected_cost - cost) / advice.expected_cost_error)
        chance_scores.append((advice.p_within_budget - chance) / advice.p_within_budget_error)
    for scores in np.array([cost_scores, chance_scores]):
        assert abs(scores).max() < 3.5
        assert abs(scores.mean()) < 3 / np.sqrt(len(scores))
        assert 0.5 < scores.std() < 1.6


@pytest.mark.parametrize("seed", seeds(2, quick=1))
def test_the_promised_risk_holds_on_many_new_traces(seed):
    advice = plan_small("ec2-2014", seed=seed, max_transient=40, delta=0.02, simulations=1000)
    clusters = Clusters(advice.problem, survey(advice.problem).baseline)
    grid_search = CurveSearch(
        replace(advice.problem, simulations=20_000), clusters, advice.budget, rough=True
    )
    simulator = grid_search.run().fresh_simulator(np.random.default_rng(99))
    played = simulator.play(advice.workload, advice.bid, advice.spot.cell.syncs)
    assert 0.895 <= played.chance_within(advice.budget) < 1


def test_among_equals_the_plan_with_fewer_nodes_and_a_lower_bid_wins(brief_advice):
    safe = [cell for cell in brief_advice.grid if cell.is_feasible(0.91)]
    cheapest = min(safe, key=lambda cell: cell.expected_cost)
    lean = brief_advice.validator._chosen(brief_advice.problem.least_chance)
    chosen = lean.cell
    assert chosen[:2] < cheapest[:2]
    assert chosen.expected_cost < cheapest.expected_cost + 1.5 * brief_advice.expected_cost_error
    assert plan_small(FlatMarket(0.02, 0.1)).bid == 0.02
    # Here the fresh traces show another plan to be cheaper and clearly safer, so that one wins.
    assert brief_advice.expected_cost < lean.outcomes.expected_cost
    assert brief_advice.p_within_budget > lean.outcomes.chance_within(brief_advice.budget) + 0.01


def test_the_frontier_trades_cost_for_risk_and_has_the_baseline_and_the_advice(brief_advice):
    points = brief_advice.frontier
    assert [point.expected_cost for point in points] == sorted(p.expected_cost for p in points)
    assert points[0].p_within_budget < points[-2].p_within_budget
    assert (points[-1].transient, points[-1].cost_worst_5) == (0, pytest.approx(5.09, abs=0.005))
    assert brief_advice.expected_cost in [point.expected_cost for point in points]
    costs = np.sort(brief_advice.outcomes.cost)
    assert brief_advice.cost_worst_5 == pytest.approx(costs[-100:].mean())
    assert costs[1898] <= brief_advice.cost_p95 <= costs[1900]


def test_what_ifs_agree_with_planning_under_the_changed_assumptions():
    advice = plan_small(FlatMarket(0.02, 0.2), simulations=10_000)
    slow = C1_MEDIUM.slowed(1.25)
    for what_if, direct in zip(
        advice.sensitivity,
        (plan_small(FlatMarket(0.02, 0.4)), plan_small(FlatMarket(0.02, 0.2), machine=slow)),
        strict=True,
    ):
        assert what_if.baseline_cost == pytest.approx(direct.baseline.cost)
        assert what_if.best_expected_cost == pytest.approx(direct.expected_cost, rel=0.04)
        assert what_if.p_within_budget >= advice.problem.least_chance
        assert what_if.best_expected_cost <= what_if.expected_cost
        assert what_if.expected_cost > 1.05 * advice.expected_cost
    assert direct.baseline.cost == pytest.approx(1.25 * advice.baseline.cost)


def test_a_what_if_replaces_a_plan_that_is_no_longer_safe():
    advice = plan_small(FlatMarket(0.05, hits_per_hour=0.35), delta=0)
    more_hits = advice.sensitivity[0]
    assert advice.p_within_budget >= 0.9 > more_hits.p_within_budget
    assert (more_hits.transient, more_hits.syncs) != (advice.transient, advice.syncs)
    assert more_hits.best_expected_cost > more_hits.expected_cost


def test_tasks_that_vary_make_even_a_calm_run_uncertain():
    certain, varying = (plan_small(FlatMarket(0.02), task_spread=spread) for spread in (0, 0.2))
    assert certain.cost_p95 == pytest.approx(certain.expected_cost)
    assert varying.cost_p95 > 1.03 * varying.expected_cost > 1.1 * certain.expected_cost
    hours = varying.outcomes.hours
    assert hours.std() / hours.mean() == pytest.approx(varying.workload.time_spread, rel=0.1)


def test_the_baseline_is_recommended_when_spot_is_dearer():
    advice = plan_small(FlatMarket(0.16))
    assert (advice.transient, advice.bid, advice.syncs, advice.saving) == (0, None, [], 0)
    assert advice.expected_cost == advice.baseline.cost
    assert "spot price is $0.16" in advice.reason


def test_the_baseline_is_recommended_when_every_saving_is_too_risky():
    advice = plan_small(FlatMarket(0.05, hits_per_hour=1), delta=0, sigma=0.999)
    assert advice.plan.transient == 0
    assert "0.999 is required" in advice.reason


def test_the_reported_figures_come_from_traces_that_the_search_did_not_see():
    class Treacherous(FlatMarket):
        def sample(self, edges_hours, count, rng):
            paths = super().sample(edges_hours, count, rng)
            self.hits_per_hour = 1000 if count > 1 else self.hits_per_hour
            return paths

    advice = plan_small(Treacherous(0.02))
    assert advice.transient == 0
    assert "fresh traces" in advice.reason


def test_the_seed_decides_the_recommendation():
    first, again, other = (plan_small("ec2-2014", seed=seed) for seed in (1, 1, 2))
    assert (first.plan, first.expected_cost) == (again.plan, again.expected_cost)
    assert first.expected_cost != other.expected_cost


@pytest.mark.parametrize("traces", [200, 1000])
@pytest.mark.slow
def test_a_long_program_gets_a_coarser_search_that_says_so_and_is_near_the_thorough_one(traces):
    terms = {"machine": "c1.medium", "market": "ec2-2014", "primary": 3, "simulations": traces}
    terms |= {"one_bid": True}
    coarse, thorough = (
        cm.optimize(square_chain(26, 12_000), **terms, max_transient=20, thorough=thorough)
        for thorough in (False, True)
    )
    least = [
        min(cell.expected_cost for cell in advice.grid if cell.is_feasible(0.93))
        for advice in (coarse, thorough)
    ]
    assert least[0] == pytest.approx(least[1], rel=0.01)
    assert len(coarse.grid) < len(thorough.grid)
    best = min(coarse.grid, key=lambda cell: cell.expected_cost).transient
    assert {best - 1, min(best + 1, 20)} <= {cell.transient for cell in coarse.grid}
    assert ["regular patterns" in str(a.warnings) for a in (coarse, thorough)] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 90}, "sigma .* from 0 to 1"),
        ({"delta": -1}, "delta must be at least 0"),
        ({"delta": float("nan")}, "finite"),
        ({"primary": -1}, "primary must be at least 0"),
        ({"primary": 0}, "at least one primary node: with --one-bid"),
        ({"primary": 0, "one_bid": False, "max_delay": "1h"}, "primary node: with --max-delay"),
        ({"primary": 0, "one_bid": False, "io_policy": "write-home"}, "I/O policy .* apply only"),
        ({"primary": 0, "store": "nodes"}, "at least one primary node: --store nodes"),
        ({"store": "tape"}, "unknown store 'tape'"),
        ({"on_demand_price": -1}, "on_demand_price must be above 0"),
        ({"machine": "z9.huge"}, "unknown machine 'z9.huge'.*c1.medium"),
        ({"billing": "monthly"}, "unknown billing"),
        ({"billing": "per-second:60"}, "minimum .* with its unit"),
        ({"model_error": 1}, "model_error must be from 0 to 0.5"),
        ({"deadline": 6}, "deadline must be a time with its unit"),
        ({"deadline": "6"}, "deadline must be a time with its unit"),
        ({"deadline": "0h"}, "deadline must be above 0"),
        ({"max_delay": "-1h"}, "max_delay must be a time"),
        ({"task_spread": 2}, "task_spread must be from 0 to 0.3"),
        ({"io_policy": "write-through"}, "unknown I/O policy"),
        ({"machine": "t3.large"}, "burstable"),
        ({"machine": []}, "list of machines is empty"),
        ({"region": "Ohio"}, "not like AWS's"),
        ({"cycle": "daily"}, "history file"),
        ({"series": "us-east-1a"}, "history file"),
    ],
)
def test_nonsense_is_refused_with_its_cause(options, message):
    with pytest.raises(cm.CumulonError, match=message):
        plan_small("ec2-2014", **options)


@pytest.mark.parametrize(
    ("price", "message"), [(-0.02, "spot price must be above 0"), (float("nan"), "finite")]
)
def test_a_market_of_the_users_with_a_nonsense_price_is_refused(price, message):
    with pytest.raises(cm.CumulonError, match=message):
        plan_small(FlatMarket(price))


def test_a_market_that_samples_the_wrong_shape_is_told_the_right_one():
    class Transposed(FlatMarket):
        def sample(self, edges_hours, count, rng):
            _, mean, peak, _ = super().sample(edges_hours, count, rng)
            return cm.PricePaths(edges_hours, mean.T, peak.T)

    with pytest.raises(cm.CumulonError, match="by interval and trace"):
        plan_small(Transposed(0.02))


@pytest.mark.slow
def test_a_history_that_says_little_gets_warnings(tmp_path):
    records = [r | {"InstanceType": "m4.large"} for r in price_records([0, 1], [0.02, 0.021])]
    warnings = " ".join(plan_small(write_history(tmp_path / "h.json", records)).warnings)
    for part in ("that of m4.large", "ends on 2016-03-01", "no price spike", "short for a run"):
        assert part in warnings


def test_a_spike_under_way_is_not_assumed_to_end_soon(tmp_path):
    records = price_records(np.arange(501) / 10, [0.02] * 500 + [2.0])
    advice = plan_small(write_history(tmp_path / "h.json", records))
    assert advice.transient == 0
    assert any("ends in a price spike" in warning for warning in advice.warnings)


def test_node_counts_that_borrow_their_syncs_cost_about_the_same():
    terms = {"max_transient": 24, "simulations": 300}
    quick, full = (plan_small("ec2-2014", thorough=each, **terms) for each in (False, True))
    assert quick.plan == full.plan
    borrowed = {cell[:2]: cell.expected_cost for cell in quick.grid}
    for cell in (cell for cell in full.grid if cell.is_feasible(0.95) and cell[:2] in borrowed):
        assert borrowed[cell[:2]] == pytest.approx(cell.expected_cost, rel=0.01)
