from dataclasses import dataclass, replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.demo import paper_rsvd_1
from cumulon.optimizer.billing import Fractional
from cumulon.optimizer.curves import CurveEvaluator
from cumulon.optimizer.machines import C1_MEDIUM
from cumulon.optimizer.markets import find_market
from cumulon.optimizer.plain_search import PlainCell
from cumulon.optimizer.search import Goal, best_syncs, bid_ladder
from cumulon.optimizer.splitting import ClusterSize, Splitter
from cumulon.optimizer.traces import Traces, time_edges
from cumulon.optimizer.workload import build_workload
from tests.optimizer.test_models import COMPUTE_ONLY, square_chain, unit_chain
from tests.support import price_records, write_history


@dataclass
class FlatMarket:
    """One price, until a spike that no bid survives comes after an exponential time."""

    start_price: float
    hits_per_hour: float = 1e-12
    description: str = "Flat."

    def sample(self, edges_hours, count, rng):
        spiked = rng.exponential(1 / self.hits_per_hour, count) < edges_hours[1:, None]
        prices = np.where(spiked, 99.0, self.start_price)
        return cm.PricePaths(edges_hours, prices, prices)


def gnmf(iterations=2):
    V, W, H = (cm.placeholder(s) for s in ((200_000, 90_000), (200_000, 2000), (2000, 90_000)))
    for _ in range(iterations):
        H = H * (W.T @ V) / (W.T @ W @ H)
        W = W * (V @ H.T) / (W @ H @ H.T)
    return cm.Program(W=W, H=H)


def plan_small(market, **options):
    options = {"machine": "c1.medium", "primary": 3, "max_transient": 12, **options}
    return cm.optimize(square_chain(4, 20_000), market=market, simulations=2000, **options)


def test_the_papers_rsvd_1_saves_at_least_15_percent(paper_advice):
    assert paper_advice.baseline.cost == pytest.approx(5.09, abs=0.005)
    assert paper_advice.baseline.hours == pytest.approx(11.7, abs=0.05)
    assert paper_advice.saving >= 0.15
    assert paper_advice.p_within_budget >= 0.9
    assert paper_advice.budget == pytest.approx(1.05 * paper_advice.baseline.cost)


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


@pytest.mark.parametrize("program", [paper_rsvd_1(), gnmf(), square_chain(6, 30_720)])
def test_the_fast_search_agrees_with_the_plain_oracle(program):
    slow_links = replace(C1_MEDIUM, egress_bytes_per_second=60e6)
    splitter = Splitter(program.template, slow_links)
    budget = 1.05 * 3 * 0.145 * build_workload(splitter, ClusterSize(3, 0)).unsynced_hours
    goal = Goal(budget, 0.9, tuple(range(1, len(program.template.jobs))))
    workloads = [build_workload(splitter, ClusterSize(3, n)) for n in (1, 9, 40, 120)]
    paths = find_market("ec2-2014").sample(time_edges(workloads), 1500, np.random.default_rng(0))
    traces, cells = Traces(paths, Fractional()), []
    for workload in workloads:
        evaluator = CurveEvaluator(workload, traces, 0.145)
        for bid in (0.02, 0.06, 0.15, 0.4, 1.3):
            plain = PlainCell(workload, paths, 0.145, bid)
            cell = best_syncs(evaluator, workload.size.transient, bid, goal)
            syncs, cost, chance = plain.search(budget, 0.9)
            assert (cell.syncs, cell.p_within_budget) == (syncs, chance)
            assert cell.expected_cost == pytest.approx(cost, rel=1e-9)
            np.testing.assert_allclose(evaluator.outcomes(bid, syncs).cost, plain.costs(set(syncs)))
            cells.append(cell)
    assert any(cell.syncs for cell in cells)
    assert any(cell.p_within_budget < 0.9 for cell in cells)


def test_the_second_phase_adds_syncs_that_cost_more_but_lower_the_risk():
    splitter = Splitter(paper_rsvd_1().template, C1_MEDIUM)
    workload = build_workload(splitter, ClusterSize(3, 70))
    paths = find_market("ec2-2014").sample(time_edges([workload]), 4000, np.random.default_rng(0))
    evaluator = CurveEvaluator(workload, Traces(paths, Fractional()), 0.145)
    cheapest, safest = (
        best_syncs(evaluator, 70, 0.25, Goal(5.34, sigma, tuple(range(1, 11)))) for sigma in (0, 1)
    )
    assert set(cheapest.syncs) < set(safest.syncs)
    assert cheapest.expected_cost < safest.expected_cost
    assert cheapest.p_within_budget < safest.p_within_budget


def test_two_hours_of_one_on_demand_and_eight_spot_nodes_cost_two_forty():
    workload = replace(
        unit_chain(1, ClusterSize(1, 8), 1),
        full_hours=np.array([2.0]),
        copy_hours=np.array([1e-12]),
    )
    paths = FlatMarket(0.10).sample(time_edges([workload]), 10, np.random.default_rng(0))
    evaluator = CurveEvaluator(workload, Traces(paths, Fractional()), 0.40)
    assert evaluator.expected_costs(0.2, [()]) == pytest.approx([0.80 + 1.60])


def test_cost_and_risk_match_closed_forms_for_exponential_hits():
    """One job of T hours: a hit at t keeps only the primary nodes' work, so they end at W."""
    machine = replace(COMPUTE_ONLY, on_demand_price=1.0)
    advice = cm.optimize(
        square_chain(1, 24_000),
        machine=machine,
        market=FlatMarket(0.2, hits_per_hour=0.3),
        primary=1,
        max_transient=3,
        sigma=0,
        simulations=50_000,
    )
    nodes, alone = advice.transient, 2 * 24_000**3 / 1e9 / 3600
    lucky = np.exp(-0.3 * alone / (1 + nodes))
    cost = lucky * alone / (1 + nodes) + (1 - lucky) * alone + nodes * 0.2 * (1 - lucky) / 0.3
    affordable_hours = 0.05 * alone / (nodes * 0.2)
    assert advice.expected_cost == pytest.approx(cost, rel=0.01)
    assert advice.p_hit == pytest.approx(1 - lucky, abs=0.01)
    assert advice.p_within_budget == pytest.approx(
        lucky + 1 - np.exp(-0.3 * affordable_hours), abs=0.01
    )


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
            self.hits_per_hour = 1000
            return paths

    advice = plan_small(Treacherous(0.02))
    assert advice.transient == 0
    assert "fresh price traces" in advice.reason


def test_the_seed_decides_the_recommendation():
    first, again, other = (plan_small("ec2-2014", seed=seed) for seed in (1, 1, 2))
    assert (first.plan, first.expected_cost) == (again.plan, again.expected_cost)
    assert first.expected_cost != other.expected_cost


def test_a_long_program_gets_a_coarser_search_and_says_so():
    advice = cm.optimize(
        square_chain(60, 4000),
        machine="c1.medium",
        market=FlatMarket(0.02),
        primary=1,
        max_transient=2,
    )
    assert advice.transient == 2
    assert any("50 places for syncs" in warning for warning in advice.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 90}, "sigma .* from 0 to 1"),
        ({"delta": -1}, "delta must be at least 0"),
        ({"delta": float("nan")}, "finite"),
        ({"primary": 0}, "primary must be at least 1"),
        ({"on_demand_price": -1}, "on_demand_price must be above 0"),
        ({"machine": "z9.huge"}, "unknown machine 'z9.huge'.*c1.medium"),
        ({"billing": "monthly"}, "unknown billing"),
        ({"series": "us-east-1a"}, "price history file"),
    ],
)
def test_nonsense_is_refused_with_its_cause(options, message):
    with pytest.raises(cm.CumulonError, match=message):
        plan_small("ec2-2014", **options)


def test_a_history_that_says_little_gets_warnings(tmp_path):
    records = [r | {"InstanceType": "m4.large"} for r in price_records([0, 1], [0.02, 0.021])]
    warnings = " ".join(plan_small(write_history(tmp_path / "h.json", records)).warnings)
    for part in ("those of m4.large", "ends on 2016-03-01", "no price spike", "short for a run"):
        assert part in warnings


def test_a_spike_under_way_is_not_assumed_to_end_soon(tmp_path):
    records = price_records(np.arange(501) / 10, [0.02] * 500 + [2.0])
    advice = plan_small(write_history(tmp_path / "h.json", records))
    assert advice.transient == 0
    assert any("ends in a price spike" in warning for warning in advice.warnings)
