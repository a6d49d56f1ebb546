"""A run's report says what there is to say, and what is missing."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.plan import Forecast
from cumulon.reports.runs.page import render
from cumulon.reports.text.progress import progress_to
from tests.support.helpers import hand_plan, text_of
from tests.support.settings import job_by_job
from tests.support.simulated import SimulatedCluster

pytestmark = pytest.mark.usefixtures("no_chart_library")

PROGRAM = cm.Program(Y=cm.iterate(lambda x: cm.tanh(x @ x), cm.eye(8) + 0.1, 12).state)
FORECAST = Forecast(3.0, 4.0, 0.5, 0.75, bill={"on_demand": 1.0, "spot": 1.75, "disks": 0.25})
PLAN = replace(hand_plan(PROGRAM, 4, lambda _: (2, 1, 1)), forecast=FORECAST)
BILL = {"items": {"on_demand": 1.5, "spot": 1.25, "disks": 0.25, "requests": 0.001}, "hours": 0.75}
BILL |= {"predicted_cost": 3.0, "run": "abc", "zones": ["us-east-1a"]}


def report_of(result, folder):
    result.report(folder / "run.html")
    return text_of((folder / "run.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def planned():
    return cm.run(PROGRAM, SimulatedCluster(1, 2), plan=PLAN)


def rented(result, bill=BILL, **stats):
    record = result._record._replace(venue="rented")
    return text_of(render(record, result.stats | {"bill": bill} | stats, None))


def test_a_local_run_says_that_it_has_no_bill_and_no_forecast(tmp_path):
    page = report_of(cm.run(cm.Program(A=cm.ones(3), B=np.ones(2))), tmp_path)
    assert "The run computed A and B in" in page and "on this computer, with 1 worker node." in page
    assert "There is no bill" in page and "There is no forecast" in page and "$" not in page


def test_an_attached_run_shows_only_its_plans_forecast(planned, tmp_path):
    page = report_of(planned, tmp_path)
    assert "a cluster that was already running" in page and "There is no bill" in page
    assert "Item Forecast On-demand nodes $1.00 Spot nodes $1.75 Disks $0.25 Total $3.00" in page
    assert "what the plan expects on 1 on-demand and 2 spot nodes" in page


def test_a_bill_stands_beside_its_forecast_item_by_item(planned):
    page = rented(planned)
    assert "It cost $3.00. Its plan had forecast $3.00 and 30.0 min, and at most $4.00" in page
    assert (
        "On-demand nodes $1.00 $1.50 +$0.50 Spot nodes $1.75 $1.25 \N{MINUS SIGN}$0.50 "
        "Disks $0.25 $0.25 $0.00"
    ) in page
    assert "Time 30.0 min 45.0 min +15.0 min" in page
    assert "This run stayed within that $4.00." in page
    assert "This run went over that $4.00." in rented(planned, BILL | {"items": {"spot": 4.5}})


def test_a_forecast_for_other_nodes_or_for_the_whole_of_a_resumed_run_is_not_compared(planned):
    other, resumed = rented(planned, BILL | {"predicted_cost": None}), rented(planned, resumed=True)
    assert "it does not hold" in other and "covers only this last part" in resumed
    assert not any(text in other + resumed for text in ("Difference", "had forecast"))


def test_a_later_run_on_a_rented_cluster_says_whose_bill_it_is_and_whether_it_was_in_time(planned):
    record = planned._record._replace(venue="rented", had_earlier_run=True, deadline_hours=2)
    page = text_of(render(record, planned.stats | {"bill": BILL}, None))
    assert "With its earlier runs, the cluster has cost $3.00." in page and "Difference" not in page
    assert "It met its deadline of 2.0 h" in page


def test_a_resumed_run_shows_its_catching_up(tmp_path, monkeypatch):
    job_by_job(monkeypatch)

    def interrupt(share):
        if share > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="is kept in"), progress_to(interrupt):
        cm.run(PROGRAM, SimulatedCluster(1, 2), plan=PLAN, workdir=tmp_path)
    result = cm.run(PROGRAM, SimulatedCluster(1, 1), workdir=tmp_path, resume=True)
    page = report_of(result, tmp_path)
    assert "went on from saved work" in page and "Catching up" in page
    assert "Redone work" not in page


def test_a_result_does_not_keep_its_programs_inputs_alive():
    program = cm.Program(y=cm.asarray(np.ones((5, 5))).sum())
    source, result = weakref.ref(program.template.inputs[0].source), cm.run(program)
    del program
    gc.collect()
    assert source() is None and result["y"] == 25
