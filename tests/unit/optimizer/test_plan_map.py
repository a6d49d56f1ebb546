"""The frontier, the map of plans around a recommendation, and picking one of them."""

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.search import plan_map
from cumulon.optimizer.search.frontier import FrontierPoint, frontier
from cumulon.reports.charts.heatmaps import cost_heatmap
from cumulon.tiles.errors import BadValueError
from tests.unit.optimizer.support import FlatMarket, plan_small, square_chain


def point(cost, chance, transient=1):
    return FrontierPoint(transient, None, [], cost, chance, cost, cost, 1.0)


def test_the_frontier_keeps_only_real_steps_on_both_sides():
    kept = [point(2, 0.5), point(2.5, 0.8), point(3.5, 0.97), point(5, 1, transient=0)]
    beaten = [point(2.2, 0.4), point(3.2, 0.92), point(3.501, 0.96), point(6, 1)]
    ties = [point(2.99, 0.91), point(3.001, 0.931), point(4, 0.9701)]
    found = frontier(point(3, 0.93), beaten + ties + kept[::-1], 0.9)
    assert found == [*kept[:2], point(3, 0.93)._replace(is_recommended=True), *kept[2:]]


@pytest.mark.slow
def test_no_contender_is_cheaper_and_clearly_safer_than_the_papers_plan(paper_advice):
    plans = [outcomes for _, outcomes in paper_advice.validator._contenders()]
    assert len(plans) > 6
    for plan in plans:
        is_cheaper = plan.expected_cost < paper_advice.expected_cost
        gain = plan.chance_within(paper_advice.budget) - paper_advice.p_within_budget
        assert not (is_cheaper and gain > 0.006)


def test_the_frontier_has_both_sides_and_each_row_can_be_picked_with_its_figures():
    advice = plan_small("ec2-2014", delta=0.02, sigma=0.95, simulations=1000)
    chances = [row.p_within_budget for row in advice.frontier]
    assert chances[0] < 0.95 < advice.p_within_budget < chances[-2]
    for row in advice.frontier[:-1]:
        picked = advice.pick(3, row.transient, row.bid)
        figures = picked.syncs, picked.expected_cost, picked.p_within_budget
        assert figures == (row.syncs, row.expected_cost, row.p_within_budget)
        assert any("overruns" in text for text in picked.warnings) == (row.p_within_budget < 0.95)
        assert (picked.plan.transient, picked.plan.bid) == (row.transient, row.bid)


def test_planning_and_printing_price_no_map(monkeypatch):
    monkeypatch.delattr(plan_map, "_priced")
    advice = plan_small(FlatMarket(0.02, 0.2), max_transient=2, simulations=100)
    assert advice.to_dict()["frontier"] and "Expect to pay" in repr(advice)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ((3, 0, 0.2), "spot nodes to pick"),
        ((3, 41, 0.2), "max-transient"),
        ((0, 5, 0.2), "on-demand nodes to pick"),
        ((3, 5), "needs a bid"),
        ((3, 5, 0.205), "one of the bids 0.02, 0.03"),
    ],
)
def test_a_pick_that_is_no_plan_is_refused(brief_advice, nodes, complaint):
    with pytest.raises(BadValueError, match=complaint):
        brief_advice.pick(*nodes)


@pytest.mark.parametrize("text", ["3", "a,b", "3,4,5,6", ""])
def test_the_flag_says_what_it_takes(text, cli):
    done = cli("plan", "program.py", "--pick", text)
    assert done.status == 2 and "as in 3,40,0.13" in done.err


@pytest.mark.slow
def test_a_pick_that_can_miss_the_deadline_is_refused():
    advice = plan_small(FlatMarket(0.02, 0.2), primary=None, deadline="3h", simulations=100)
    with pytest.raises(BadValueError, match="can miss the deadline"):
        advice.pick(1, 12, 0.02)


@pytest.mark.slow
def test_other_primary_nodes_cost_what_a_search_of_their_own_finds():
    terms = {"machine": "c7g.large", "store": "bucket", "max_transient": 6, "simulations": 2000}
    program = square_chain(2, 30_000)
    direct = cm.optimize(program, primary=2, **terms)
    picked = cm.optimize(program, **terms).pick(2, direct.transient)
    assert picked.expected_cost == pytest.approx(direct.expected_cost, rel=0.03)


@pytest.mark.slow
def test_the_picture_has_a_price_in_every_cell_where_the_search_skipped_some():
    advice = cm.optimize(paper_rsvd_1(), primary=2, simulations=200)
    assert len({len(grid) for grid in advice.rival_grids.values()}) > 1
    costs = np.ma.filled(cost_heatmap(advice).axes[0].collections[0].get_array(), np.nan)
    cells = plan_map.plan_map(advice)
    assert costs[:, 1:].ravel().tolist() == [cell.expected_cost for cell in cells]
    assert np.isfinite(costs).all()


@pytest.mark.slow
@pytest.mark.parametrize("market", ["aws", "ec2-2014"])
def test_no_cell_is_clearly_cheaper_than_the_papers_plan_and_passes_its_checks(market):
    advice = cm.optimize(paper_rsvd_1(), market=market)
    clearly_less = advice.expected_cost - 2 * advice.outcomes.cost_error
    cells = plan_map.plan_map(advice)
    assert len(cells) > 20
    assert all(cell.is_in_doubt for cell in cells if cell.expected_cost < clearly_less)
