"""Plans that bid again, lose some of their nodes, or add on-demand ones for a deadline."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.simulation.outcomes import OneBidSimulator
from cumulon.optimizer.simulation.replay import ReplaySimulator
from cumulon.optimizer.simulation.traces import Traces, draw_paths, time_edges
from cumulon.reports.charts import heatmaps
from tests.support.paper import rsvd_chain
from tests.unit.optimizer.support import (
    COMPUTE_ONLY,
    NODE_EXTRAS,
    FlatMarket,
    bucket_cost,
    plan_small,
    square_chain,
)

DOLLAR_MACHINE = replace(COMPUTE_ONLY, on_demand_price=1.0)
ALONE_HOURS = 2 * 24_000**3 / 1e9 / 3600
CLOUD = {"market": "aws", "spot_price": 0.04, "interruptions_per_hour": 0.3, "one_bid": False}


@dataclass
class Scripted:
    """The share of nodes to be had from each time on."""

    shares: dict
    boot_hours: float = 0
    spell_hours: float = 0.1
    start_price: float = 0.1
    has_bidding: bool = False
    description: str = "Scripted."

    def sample(self, edges_hours, count, rng):
        at = np.searchsorted(list(self.shares), edges_hours[:-1], "right") - 1
        shares = np.array(list(self.shares.values()), float)[at, None] * np.ones(count)
        return cm.PricePaths(edges_hours, 0 * shares + 0.1, 0 * shares + 0.1, shares)


def one_job(market, **terms):
    """No work is ever lost that a primary node has not still to do."""
    terms = {
        "machine": DOLLAR_MACHINE,
        "primary": 1,
        "max_transient": 3,
        "simulations": 100,
        "model_error": 0,
    } | terms
    return cm.optimize(square_chain(1, 24_000), market=market, **terms)


@pytest.mark.parametrize("billing", ["fractional", "per-second:20m", "pay-bid", "hourly"])
def test_the_replay_agrees_with_the_curves_where_both_apply(billing):
    market = "ec2-2014" if billing in ("fractional", "pay-bid") else FlatMarket(0.02, 1)
    advice = plan_small(market, billing=billing, simulations=100, max_transient=1)
    problem, workload, rng = advice.problem, advice.clusters[9], np.random.default_rng(0)
    paths = draw_paths(problem.market, time_edges([workload], problem.billing), 500, rng)
    for syncs in ((), (Sync(2),)):
        curves = OneBidSimulator(Traces(paths, problem.prices, [0.2])).play(workload, 0.2, syncs)
        replayed = ReplaySimulator(problem, advice.clusters, paths, None).play(workload, 0.2, syncs)
        assert 0.2 < curves.was_hit.mean() < 0.9
        np.testing.assert_allclose(replayed.hours, curves.hours, rtol=0.02)
        assert replayed.expected_cost == pytest.approx(curves.expected_cost, rel=0.01)


def test_a_run_through_an_outage_by_hand():
    """The spot nodes' hour is lost. New ones are paid from hour 2, and work from 2.25."""
    advice = one_job(Scripted({0: 1, 1: 0, 2: 1}, boot_hours=0.25))
    hours = 2.25 + (ALONE_HOURS - 2.25) / 4
    assert (advice.transient, advice.bid, advice.expected_hits) == (3, None, 1)
    assert advice.expected_hours == pytest.approx(0.25 + hours, rel=0.01)
    assert advice.spot_cost == pytest.approx(3 * 0.1 * (0.25 + hours - 1), rel=0.02)


def test_a_partial_loss_by_hand():
    """Of the three node-hours, one is lost; then three nodes in all go on."""
    advice = one_job(Scripted({0: 1, 1: 2 / 3}), one_bid=True)
    assert advice.expected_hours == pytest.approx(1 + (ALONE_HOURS - 3) / 3, rel=0.01)


def test_nodes_that_come_too_late_to_pay_are_not_taken():
    assert one_job(Scripted({0: 0, 1: 1}, boot_hours=1)).saving > 0.4
    assert one_job(Scripted({0: 0, ALONE_HOURS - 0.9: 1}, boot_hours=1)).transient == 0


def test_a_user_with_only_a_price_and_a_rate_of_zero_pays_the_closed_form():
    advice = one_job("gcp", spot_price=0.25, interruptions_per_hour=0)
    assert advice.expected_cost - bucket_cost(advice) == pytest.approx(
        (1 + 3 * 0.25 + 4 * NODE_EXTRAS) * (0.05 + ALONE_HOURS / 4), rel=0.002
    )
    assert (advice.p_hit, advice.to_dict()["recommendation"]["bid"]) == (0, None)


def test_bidding_again_saves_more_than_one_bid():
    once, again = (plan_small("ec2-2014", one_bid=flag, simulations=1000) for flag in (True, False))
    assert again.saving > 1.05 * once.saving
    assert again.outcomes.hits.max() > 1
    assert (once.plan.provisioning, again.plan.provisioning.reserve) == (None, 0)


@pytest.mark.slow
def test_syncs_follow_the_hazard():
    counts = [
        len(
            plan_small(
                **CLOUD | {"interruptions_per_hour": rate}, simulations=200, max_transient=6
            ).syncs
        )
        for rate in (1e-4, 1)
    ]
    assert counts[0] == 0 < counts[1]


@pytest.fixture(scope="module")
def with_deadline():
    terms = CLOUD | {"machine": "c1.medium", "max_transient": 8, "simulations": 300}
    return cm.optimize(rsvd_chain(4), **terms, deadline="3h", task_spread=0.1)


def test_a_deadline_is_met_with_fewer_on_demand_nodes_than_the_baseline(with_deadline):
    advice = with_deadline
    assert advice.primary < advice.baseline.primary < advice.primary + advice.reserve
    assert advice.saving > 0.2
    assert advice.outcomes.hours.max() <= 3


@pytest.mark.parametrize("seed", range(4))
def test_the_deadline_holds_in_any_market_however_wrong_the_plan_was_about_it(with_deadline, seed):
    advice, rng = with_deadline, np.random.default_rng(seed)
    edges = np.linspace(0, 3, rng.integers(60, 200))
    turns = rng.random((len(edges) - 1, 500)) < rng.random(500) ** 4
    shares = rng.integers(0, 3, turns.shape)[turns.cumsum(axis=0) - turns[0], np.arange(500)] / 2
    paths = cm.PricePaths(edges, 0 * shares + 0.04, 0 * shares + 0.04, shares)
    simulator, cell = ReplaySimulator(advice.problem, advice.clusters, paths, rng), advice.spot.cell
    outcomes = simulator.play(advice.workload, cell.bid, cell.syncs, advice.spot.provisioning)
    assert outcomes.misses(3) == 0
    # Only the fastest runs can do without it.
    assert outcomes.used_reserve[shares.max(axis=0) == 0].mean() > 0.75
    # With all spot nodes at hand, only the slowest need it.
    assert outcomes.used_reserve[shares.min(axis=0) == 1].mean() < 0.25


@pytest.mark.slow
def test_without_bidding_the_reports_set_primary_against_transient_nodes(with_deadline, tmp_path):
    axes = heatmaps.cost_heatmap(with_deadline).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Spot nodes", "On-demand nodes")
    with_deadline.save(tmp_path)
    rows = [line.split(",") for line in (tmp_path / "grid.csv").read_text().splitlines()[1:]]
    assert len({row[0] for row in rows}) > 1
    assert {row[2] for row in rows} == {""}
    assert "bid of" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert cm.Plan.load(tmp_path / "plan.json") == with_deadline.plan


def test_a_catalogues_spot_price_is_used_and_a_missing_one_is_never_free(tmp_path):
    catalog = tmp_path / "c.csv"
    catalog.write_text("type,price,spot,vcpus,memory\na,0.09,,2,8\nb,0.09,0,2,8\nc,0.1,0.03,2,8\n")
    terms = CLOUD | {"spot_price": None, "catalog": catalog, "simulations": 100, "max_transient": 2}
    advice = plan_small(**terms, machine=None)
    assert (advice.machine, advice.problem.market.start_price) == ("c", 0.03)
    with pytest.raises(cm.CumulonError, match=r"none for b.*--spot-price"):
        plan_small(**terms, machine="b")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"spot_price": None}, "--spot-price"),
        ({"spot_price": 0}, "spot_price must be above 0"),
        ({"spot_price": -1}, "spot_price must be at least 0"),
        ({"interruptions_per_hour": -1}, "interruptions_per_hour must be from 0 to 60"),
        ({"boot_time": 3}, "boot_time must be a time with its unit"),
        ({"market": "ec2-2014"}, "has its own spot price"),
    ],
)
def test_nonsense_is_refused_with_its_cause(terms, message):
    with pytest.raises(cm.CumulonError, match=message):
        plan_small(**CLOUD | terms)
