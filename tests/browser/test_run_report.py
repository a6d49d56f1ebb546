"""A run's report. The runs are simulated, and the bill is given."""

from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.api.result import Result
from cumulon.plans.plan import Forecast
from cumulon.runtime.scheduler.timeline import Activity
from tests.support import simulator
from tests.support.browser import MARKUP
from tests.support.helpers import hand_plan
from tests.support.marks import slow_except
from tests.support.settings import job_by_job
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import Fault

pytestmark = pytest.mark.browser

ITEMS = {"on_demand": 1.61, "spot": 2.9, "disks": 0.213, "addresses": 0.05, "requests": 0.0004}
FORECAST = Forecast(4.2, 5.5, 0.4, 0.6, bill={name: 0.88 * cost for name, cost in ITEMS.items()})


def test_a_rented_run_through_losses(visit, tmp_path, monkeypatch):
    job_by_job(monkeypatch)
    monkeypatch.setattr(simulator, "TASK_SECONDS", 10)
    A = cm.random.normal(size=(24, 24), seed=0) / 5
    x = cm.iterate(lambda x: cm.tanh(cm.tanh(x @ A) @ A.T), A @ A.T, 6).state
    program = cm.Program(Y=cm.tanh(x @ x.T) @ A)
    plan = replace(hand_plan(program, 4, lambda _: (6, 1, 1), [1], 1, 4), forecast=FORECAST)
    faults = {
        30: [Fault("kill", f"t{n}") for n in range(4)],
        38: [Fault("join", f"t{n}") for n in range(4, 8)],
        70: [Fault("kill", "t4")],
    }
    ran = cm.run(program, SimulatedCluster(1, 4, faults=faults), plan=plan)
    bill = {"items": ITEMS, "hours": ran._record.timeline.seconds / 3600, "predicted_cost": 4.2}
    stats = ran.stats | {"bill": bill | {"run": "3fa09c21d7", "zones": ["us-east-1a"]}}
    stats |= {"warnings": [MARKUP], "outputs": {"Y": f"s3://{'bucket' * 12}/{MARKUP}"}}
    first, *others = ran._record.jobs
    jobs = [first._replace(formula=MARKUP, origin=MARKUP), *others]
    record = ran._record._replace(venue="rented", outputs=[MARKUP], jobs=jobs)
    Result(ran, stats, record).report(tmp_path / "run.html", name=MARKUP)

    tab = visit(tmp_path / "run.html")
    tab.check("run")
    assert tab.page.title() == f"Run of {MARKUP}"
    assert tab.page.locator("main").inner_text().count(MARKUP) == 6
    assert tab.rows("bill")[2] == ["Spot nodes", "$2.55", "$2.90", "+$0.35"]
    assert [row[1] for row in tab.rows("losses")[1:]] == ["4", "1"]
    lanes = tab.page.locator("#activity-chart .role-axis-label text").all_text_contents()
    assert {"Job 1", "Syncs", "Redone work"} < set(lanes)
    rules = [
        [rule.bounding_box()["x"] for rule in tab.page.locator(f"{chart} .role-mark line").all()]
        for chart in ("#nodes-chart", "#activity-chart")
    ]
    assert len(rules[0]) == 2 and rules[0] == pytest.approx(rules[1], abs=2)
    tab.page.locator("#activity-chart .role-mark path[aria-label*='Job 1']").first.hover()
    assert tab.page.locator("#vg-tooltip-element").text_content().startswith("Job 1: ")


@pytest.mark.parametrize("seconds", slow_except([0.0036, 0.0103, 0.26, 1.43, 103, 12_700], 0.0036))
def test_a_local_run_without_a_plan(seconds, visit, tmp_path):
    """Each time puts the axis's last label close to its end."""
    result = cm.run(cm.Program(Y=cm.asarray(np.eye(50)) @ cm.ones((50, 50))))
    timeline = result._record.timeline
    timeline.spans.clear()
    timeline.add_span(Activity.JOB, 1, 0, seconds)
    timeline.seconds, timeline.node_counts = seconds, [timeline.node_counts[0]._replace(at=0)]
    result.report(tmp_path / "run.html")
    tab = visit(tmp_path / "run.html")
    tab.check("run-local")
    assert "there is no bill" in tab.page.locator("#summary").inner_text()
