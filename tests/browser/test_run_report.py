"""A run's report. The runs are simulated, and the bill is given."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.api.kept_work import tracking_kept_work
from cumulon.api.report_file import ReportRequest
from cumulon.api.result import Result
from cumulon.api.stop_report import stop_page
from cumulon.plans.plan import Forecast
from cumulon.reports.text.progress import progress_to
from cumulon.runtime.scheduler.timeline import Activity
from cumulon.tiles.errors import RunError
from tests.support import simulator
from tests.support.browser import MARKUP
from tests.support.helpers import hand_plan
from tests.support.marks import slow_except
from tests.support.settings import job_by_job
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import Fault

pytestmark = pytest.mark.browser

ITEMS = {"on_demand": 1.61, "spot": 2.9, "disks": 0.213, "addresses": 0.05, "requests": 0.0004}
FORECAST = Forecast(4.2, 5.5, 0.12, 0.18, bill={name: 0.88 * cost for name, cost in ITEMS.items()})


def well_predicted(record):
    """The simulated cluster's tasks take a fixed time, of which the model knows nothing."""
    return [job._replace(predicted_seconds=0.9 * job.seconds) for job in record.jobs]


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
    first, *others = well_predicted(ran._record)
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
    dashed = ".role-mark line[stroke-dasharray]"
    rules = [
        [rule.bounding_box()["x"] for rule in tab.page.locator(f"{chart} {dashed}").all()]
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
    jobs = [job._replace(predicted_seconds=seconds, seconds=seconds) for job in result._record.jobs]
    record = result._record._replace(jobs=jobs)
    Result(result, result.stats | {"seconds": seconds}, record).report(tmp_path / "run.html")
    tab = visit(tmp_path / "run.html")
    tab.check("run-local")
    assert "there is no bill" in tab.page.locator("#summary").inner_text()


@pytest.mark.slow
@pytest.mark.parametrize("has_begun", [True, False])
def test_a_run_that_did_not_finish(has_begun, visit, tmp_path, monkeypatch):
    job_by_job(monkeypatch)
    monkeypatch.setattr(simulator, "TASK_SECONDS", 10)
    A = cm.random.normal(size=(24, 24), seed=0) / 5
    program = cm.Program(Y=cm.iterate(lambda x: cm.tanh(x @ A), A @ A.T, 12).state @ A)
    plan = replace(hand_plan(program, 4, lambda _: (6, 1, 1), [1], 1, 4), forecast=FORECAST)
    error = RunError(f"stopped to stay within max_cost of $4.80.\nFrom i-0abc: {MARKUP}")

    def stop(share):
        if share > 0.7:
            raise error

    cluster = SimulatedCluster(1, 4, faults={30: [Fault("kill", "t0")]})
    with tracking_kept_work() as kept, progress_to(stop), suppress(RunError):
        if has_begun:
            cm.run(program, cluster, plan=plan, workdir=tmp_path / "work")
    hours = 0.1
    if has_begun:
        record, stats = kept.describe()
        hours = record.timeline.seconds / 3600
        kept.describe = lambda: (
            record._replace(venue="rented", jobs=well_predicted(record)),
            stats,
        )
    kept.bill = {"items": ITEMS, "hours": hours, "predicted_cost": 4.2, "run": "3f", "zones": ["a"]}
    kept.fate_of_nodes = "All rented nodes were ended, and cost nothing more."
    typed = ["run", "job.py", "--cloud", "ec2.toml", "--out", "s3://me:secret@bucket/results"]
    page = stop_page(kept, error, ReportRequest("", "job.py", typed), {"plan": plan, "out": None})
    (tmp_path / "run.html").write_text(page, "utf-8")

    tab = visit(tmp_path / "run.html")
    tab.check("run-stopped" if has_begun else "run-never-began")
    assert tab.page.locator("#cause").inner_text() == f"Error: {error}"
    assert tab.rows("bill")[2] == ["Spot nodes", "$2.55", "$2.90"]
    if has_begun:
        assert tab.page.locator("#command").inner_text().endswith("s3://bucket/results --resume")
