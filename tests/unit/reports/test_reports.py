import csv
import re
from html import unescape

import numpy as np
import pytest
from matplotlib.image import imread

import cumulon as cm
from cumulon.reports.charts import heatmaps
from cumulon.reports.plan_page import charts
from cumulon.reports.wording import format_chance
from tests.support.marks import slow
from tests.support.report_text import ReportText
from tests.unit.optimizer.support import FlatMarket, plan_small


@pytest.mark.usefixtures("blank_charts")
def test_the_report_names_the_program_and_has_every_part(brief_advice, tmp_path):
    brief_advice.report(tmp_path / "report.html")
    page = ReportText(tmp_path / "report.html")
    for text in (
        f"the program that computes Y One run should cost ${brief_advice.expected_cost:.2f}",
        "than the baseline of $5.09",
        brief_advice.command,
        "a margin, which --delta sets.",
        f"{brief_advice.transient} spot nodes with a bid of ${brief_advice.bid:.2f}",
        "Y = T10 @ A",
        "published figures",
        "They leave out",
        "the profile of c1.medium is estimated",
        "Hits come twice as often",
        "(recommended)",
    ):
        assert text in page.text
    assert [int(row[0]) for row in page.tables["jobs"][1:] if row[-1]] == brief_advice.syncs


def test_the_histograms_hold_every_run_and_show_those_with_a_hit_apart(brief_advice):
    hours = brief_advice.expected_hours
    for chart, mean in (
        (charts.cost_distribution(brief_advice), brief_advice.expected_cost),
        (charts.time_distribution(brief_advice), hours),
    ):
        bars = chart["layer"][0]["data"]["values"]
        shares = np.array([bar["top"] - bar["bottom"] for bar in bars])
        was_hit = [bar["kind"] == "With a hit" for bar in bars]
        assert (shares.sum(), shares[was_hit].sum()) == pytest.approx((1, brief_advice.p_hit))
        middles = [(bar["from"] + bar["to"]) / 2 for bar in bars]
        assert shares @ middles == pytest.approx(mean, abs=bars[0]["to"] - bars[0]["from"])


def test_the_heatmap_marks_the_optimum_and_exactly_the_infeasible_cells(brief_advice):
    axes = heatmaps.cost_heatmap(brief_advice).axes[0]
    bids = sorted({cell.bid for cell in brief_advice.grid})
    assert axes.lines[0].get_xydata().tolist() == [
        [brief_advice.transient, bids.index(brief_advice.bid)]
    ]
    hatched = {
        (round(patch.get_x() + 0.5) + step, bids[round(patch.get_y() + 0.5)])
        for patch in axes.patches
        for step in range(round(patch.get_width()))
    }
    assert hatched == {(c.transient, c.bid) for c in brief_advice.grid if c.p_within_budget < 0.9}


@pytest.mark.parametrize(
    "market", [slow(FlatMarket(0.02)), slow(FlatMarket(0.02, 1)), FlatMarket(5)]
)
def test_every_file_is_written_whatever_the_advice(market, tmp_path, no_chart_library):
    advice = plan_small(market, max_transient=4, simulations=500)
    advice.save(tmp_path)
    assert imread(tmp_path / "heatmap.png").shape[1] > 1000
    assert cm.Plan.load(tmp_path / "plan.json") == advice.plan
    with (tmp_path / "grid.csv").open() as file:
        header, *rows = csv.reader(file)
    assert ",".join(header) == "primary,transient,bid,syncs,expected_cost,p_within_budget,feasible"
    assert [float(row[4]) for row in rows] == [cell.expected_cost for cell in advice.grid]
    assert advice.reason in unescape((tmp_path / "report.html").read_text(encoding="utf-8"))


@pytest.mark.usefixtures("blank_charts")
def test_users_text_stays_text(tmp_path):
    name = "<b>[red]x[/blue]{{7*7}}"
    program = cm.Program(Y=cm.placeholder((9, 9), name=name) @ cm.ones((9, 9)))
    market = FlatMarket(0.02, description="<script>alert(1)</script>")
    advice = cm.optimize(program, machine="c1.medium", market=market, primary=1, max_transient=1)
    advice.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search("<b>|<script>alert", page)
    assert name in unescape(page)
    assert name in cm.explain(program)


@pytest.mark.parametrize(
    ("deadline", "limit"), [(None, "time limit of"), ("1h", "deadline of 1.0 h")]
)
def test_a_refusal_of_spot_nodes_names_the_time_that_they_had(deadline, limit):
    program = cm.Program(Y=cm.placeholder((900, 900)) @ cm.ones((900, 900)))
    terms = {"machine": "c7g.medium", "spot_price": 0.03, "simulations": 100, "max_transient": 1}
    reason = cm.optimize(program, primary=0, deadline=deadline, **terms).reason
    assert f"within the {limit}" in reason and "A later --deadline may allow" in reason


def test_a_chance_is_never_rounded_to_certainty():
    shown = [format_chance(p) for p in (0, 0.0001, 0.9, 0.9034, 0.9999, 1)]
    assert shown == ["0%", "<0.1%", "90%", "90.3%", ">99.9%", "100%"]


def test_a_market_that_never_hit_still_shows_what_a_hit_would_cost():
    advice = plan_small(FlatMarket(0.02))
    assert (advice.p_hit, advice.p_within_budget) == (0, 1)
    assert ">99.9%" in repr(advice)
    curve = charts.cost_by_hit_time(advice, advice.spot)["layer"][-1]["data"]["values"]
    costs = [point["cost"] for point in curve]
    assert costs[0] == pytest.approx(advice.baseline.cost, rel=0.05)
    assert advice.expected_cost < costs[-1] < advice.baseline.cost


def test_a_plan_without_spot_nodes_does_not_lead_with_their_market(brief_advice):
    advice = plan_small(FlatMarket(5), max_transient=2, simulations=100)
    assert not advice.spot and advice.problem.market.description not in advice.assumptions
    assert brief_advice.problem.market.description in brief_advice.assumptions
