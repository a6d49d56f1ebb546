"""What the plan's page says of one thing agrees with what it says elsewhere."""

from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.search.alternatives import Alternative
from cumulon.optimizer.search.plan_map import plan_map
from cumulon.reports import wording
from cumulon.reports.assumptions import all_assumptions
from cumulon.reports.plan_page import charts, maps, prose
from tests.unit.optimizer.support import FlatMarket, plan_small

TERMS = {"machine": "c7g.large", "simulations": 100, "max_transient": 1}
PROGRAM = cm.Program(Y=cm.placeholder((20_000, 20_000)) @ cm.ones((20_000, 20_000)))


@pytest.fixture(scope="module")
def no_spot():
    return cm.optimize(PROGRAM, spot_price=1, **TERMS)


@pytest.fixture(scope="module")
def spot_only():
    return cm.optimize(PROGRAM, delta=1, **TERMS)


def test_a_limit_on_risk_that_no_plan_meets_is_said_to_be_eased(no_spot, spot_only):
    eased = f"so {wording.format_chance(no_spot.required_chance)} is required instead"
    assert eased in dict(all_assumptions(no_spot))["Budget"]
    assert "instead" not in dict(all_assumptions(spot_only))["Budget"]


def test_the_chart_of_hits_names_a_plan_that_is_not_the_recommended_one(no_spot, spot_only):
    cost = wording.dollars_of(no_spot)(no_spot.examined.outcomes.expected_cost)
    assert f"1 spot node and no on-demand worker, for an expected {cost}" in prose.hit_note(no_spot)
    assert not prose.hit_note(spot_only)


def test_the_lead_gives_the_true_reason_for_taking_no_spot_nodes(no_spot):
    tiny = replace(C1_MEDIUM, name="tiny", memory_bytes=1e5)
    advice = plan_small(FlatMarket(0.02), transient_machine=tiny, simulations=100)
    assert "too small" in prose.summary(advice)[1] and "too small" in advice.reason
    assert "no plan with them is cheaper" in prose.summary(no_spot)[1]


def test_a_cell_that_is_slow_and_risky_says_both(spot_only):
    cell = plan_map(spot_only)[-1]._replace(transient=9, is_in_time=False, p_within_budget=0.1)
    tag, verdict = maps._verdict(spot_only, cell)
    assert tag == "slow risky" and "twice the baseline's time" in verdict and "90%" in verdict


def test_cells_next_to_the_limit_show_their_side():
    shades = maps._shades(np.array([0, 0.099, 0.1, 0.101, 0.9]), 0.1)
    assert shades == sorted(shades) and shades[2] <= -0.3 and shades[3] >= 0.3


def test_a_cost_is_shortened_to_fit_its_cell(spot_only):
    labels = maps._cost_labels(spot_only, [0.0031, 0.0971, 1.438, 9.9999, 123.45, 4321])
    assert labels == [".0031", "0.097", "1.438", "10.00", "123.5", "4321"]


def test_the_last_bar_is_labelled_only_if_it_holds_runs_beyond_the_chart(spot_only):
    def title(longest_hours):
        hours = np.r_[np.full(999, spot_only.outcomes.hours.min()), longest_hours]
        outcomes = spot_only.outcomes._replace(hours=hours, was_hit=np.zeros(1000, bool))
        chart = charts.time_distribution(replace(spot_only, outcomes=outcomes))
        return chart["layer"][0]["encoding"]["x"]["axis"]["title"]

    assert title(50 - spot_only.problem.start_up_hours)[1].endswith("to 50.0 h")
    assert title(spot_only.outcomes.hours.min()).endswith("until the run ends")


def test_the_schedulers_machine_stands_beside_the_workers(spot_only, no_spot):
    row = "On-demand node for the scheduler", "-", spot_only.node_pools.steady.machine.name
    assert row in wording.cluster_rows(spot_only)
    assert "scheduler" not in str(wording.cluster_rows(no_spot))


def test_an_alternative_that_is_expected_to_pass_the_deadline_is_late(spot_only):
    advice = replace(spot_only, problem=replace(spot_only.problem, deadline_hours=1.5))
    rows = [Alternative("one-machine", "m", 1, 1, hours, 1, False) for hours in (1.4, 3.8)]
    times = [row[3] for row in wording.alternatives(advice, rows)]
    assert times == ["1.4 h, may be late", "3.8 h, late"]
