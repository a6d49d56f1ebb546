"""A plan's report, opened as a file with the network off."""

import shlex
from dataclasses import replace

import pytest

import cumulon as cm
from cumulon.api.next_step import commands_for
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.optimizer.search.plan_map import plan_map
from tests.support.browser import MARKUP
from tests.support.helpers import ROOT
from tests.unit.optimizer.support import FlatMarket, plan_small

pytestmark = pytest.mark.browser


def show_map(tab, name):
    tab.page.get_by_role("button", name=f"{name} map").press("Enter")
    tab.settle()
    return tab.page.locator(f"#chart-{name}")


def test_the_report_fits_answers_and_keeps_text_as_text(visit, tmp_path):
    A = cm.placeholder((40_000, 40_000), name=MARKUP[:40])
    machine = replace(C1_MEDIUM, name=MARKUP[:20], description=MARKUP)
    terms = {"primary": 3, "one_bid": True, "max_transient": 20, "simulations": 500, "sigma": 0.95}
    advice = cm.optimize(cm.Program(Y=A @ A @ A), market="ec2-2014", machine=machine, **terms)
    typed = shlex.join(["cumulon", "plan", MARKUP])
    advice.commands = commands_for(advice, MARKUP, plan_command=typed)
    advice.report(tmp_path / "report.html")
    tab = visit(tmp_path / "report.html")
    page = tab.page
    page.locator("summary").press("Enter")
    tab.check("plan")

    assert page.title() == page.locator("h1").text_content() == f"Plan for {MARKUP}"
    assert page.locator("#command").inner_text() == advice.command
    assert MARKUP[:40] in tab.rows("jobs")[1][1]
    assert MARKUP[:20] in page.locator("#cell-name").text_content()
    assert page.locator("#cell-verdict").text_content() == "This is the recommended plan."

    cells = plan_map(advice)
    labels = page.locator("#chart-Cost .role-mark text").all_text_contents()
    assert labels[: len(cells)] == [f"${cell.expected_cost:.2f}" for cell in cells]
    first = cells[0]
    page.locator("#chart-Cost .role-mark path").first.click(force=True)
    assert tab.rows("cell-figures")[0] == ["Expected cost", f"${first.expected_cost:.2f}"]
    pick = f"--pick 3,{first.transient},{first.bid} --out picked"
    assert page.locator("#cell-command").inner_text() == f"{typed} {pick}"
    assert MARKUP[:20] in page.locator("#vg-tooltip-element").text_content()

    page.locator("#map-column").press("ArrowDown")
    assert tab.rows("cell-figures")[0][1] == f"${cells[1].expected_cost:.2f}"
    shown = show_map(tab, "Time").locator(".role-mark text").nth(1).text_content()
    assert ["Expected time", shown] in tab.rows("cell-figures")
    shown = show_map(tab, "Risk").locator(".role-mark text").nth(1).text_content()
    assert float(shown.strip("<>%")) == pytest.approx(100 - 100 * cells[1].p_within_budget, abs=0.3)
    assert not page.locator("#chart-Cost").is_visible()
    assert not tab.errors


KINDS = {
    "aws": "",
    "ec2-2014": "--market ec2-2014",
    "one-bid": "--market ec2-2014 --primary 3 --one-bid",
    "deadline": "--machine c7g.xlarge --deadline 90m --interruptions-per-hour 0.5",
    "pools": "--machine m7i.xlarge --primary 2 --zones a,b --stand-ins any",
    "no-spot": "--machine c7g.xlarge --spot-price 1",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_plan_fits(name, visit, cli, tmp_path):
    request = ROOT / "examples" / "rsvd_paper.py", "--simulations", 1000, *KINDS[name].split()
    assert cli("plan", *request, "--out", "plan").status == 0
    tab = visit(tmp_path / "plan" / "report.html")
    tab.check(name)
    show_map(tab, "Risk")
    tab.page.locator("summary").click()
    tab.check(f"{name}-risk")


@pytest.mark.slow
def test_a_report_without_a_map_and_one_of_a_picked_plan(visit, tmp_path):
    tiny = replace(C1_MEDIUM, name="tiny", memory_bytes=1e5)
    plan_small(FlatMarket(0.02), transient_machine=tiny).report(tmp_path / "alone.html")
    tab = visit(tmp_path / "alone.html")
    tab.check("no-map")
    assert not tab.page.locator("#cell-name").count()

    advice = cm.optimize(paper_rsvd_1(), machine="c7g.xlarge", simulations=200, max_transient=8)
    advice.pick(2, 4).report(tmp_path / "picked.html")
    tab = visit(tmp_path / "picked.html")
    tab.check("picked")
    assert tab.rows("bill")[0][-1] == "Picked"
