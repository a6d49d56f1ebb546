"""`cumulon plan` with no flag, and the command that it ends with."""

import json
import shlex
import time
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest

import cumulon as cm
from cumulon.cli import venues
from cumulon.optimizer.catalog.saved import RegionPrices, data_folder, save_prices

PROGRAM = """
import cumulon as cm

def program(path):
    X = cm.load(path)
    return cm.Program(G=X.T @ X)
"""
X = np.arange(12.0).reshape(4, 3)
PLAN = "plan", "my program.py", "--set", "path=it's; $(X).npy", "--simulations", "100"


@pytest.fixture(autouse=True)
def files(cli):
    Path("my program.py").write_text(PROGRAM)
    np.save("it's; $(X).npy", X)


@pytest.mark.broad
def test_the_last_line_runs_the_plan(cli):
    printed = cli(*PLAN).out
    assert "limited by" in printed and "One machine" in printed
    command = printed.splitlines()[-1]
    assert max(map(len, printed[printed.index("To run the plan") :].splitlines()[:-1])) <= 100
    assert command == json.loads(cli(*PLAN, "--json").out)["command"]
    words = shlex.split(command)
    assert words[-4:] == ["--cloud", "cloud.toml", "--out", "results"]
    assert cli(*words[1:-4], *words[-2:]).status == 0
    assert (np.load("results/G.npy") == X.T @ X).all()


def test_a_data_folder_that_cannot_be_written_does_not_stop_the_plan(cli, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("my program.py").absolute()))
    printed = json.loads(cli(*PLAN, "--machine", "c7g.large", "--json").out)
    assert any("Plan again with --out" in text for text in printed["warnings"])


def test_a_run_that_cannot_meet_its_clock_deadline_does_not_start(cli):
    cli(*PLAN, "--machine", "c7g.large", "--primary", 1, "--deadline", "tomorrow 23:00", "--json")
    (path,) = data_folder().glob("plans/*")
    replace(cm.Plan.load(path), deadline_at=time.time() + 60).save("late.json")
    refused = cli("run", *PLAN[1:4], "--plan", "late.json", "--out", "results")
    assert (refused.status, "the run may need" in refused.err) == (2, True)
    assert not Path("results").exists()


def test_a_cloud_run_without_a_plan_is_planned_for_its_own_region(cli, monkeypatch):
    requests = []
    monkeypatch.setattr(venues, "run_in_cloud", lambda request, *_: requests.append(request) or {})
    for region, price in (("eu-west-1", 0.08), ("ap-south-1", 0.05)):
        save_prices(RegionPrices(region, date.today(), {"c7g.large": price}, {"c7g.large": 0.02}))
    Path("cloud.toml").write_text('zone = "eu-west-1a"')
    done = cli("run", *PLAN[1:], "--cloud", "cloud.toml", "--out", "results", "--json")
    assert done.status == 0, done.err
    assert requests[0].plan.profiles[0].on_demand_price == 0.08


LARGE_FACTOR = """
import numpy as np
import cumulon as cm

program = cm.Program(L=np.linalg.cholesky(cm.placeholder((200_000, 200_000))))
"""
LARGE_PROCESS = """
import cumulon as cm
from tests.support.textbook.learning import gaussian_process

outputs = gaussian_process(*map(cm.placeholder, [(50_000, 8), (50_000,), (2000, 8)]))
program = cm.Program(**dict(zip(["mean", "deviation", "likelihood"], outputs)))
"""


@pytest.mark.parametrize(
    ("text", "side", "machine"),
    [
        pytest.param(LARGE_FACTOR, 200_000, "m7a.16xlarge", marks=pytest.mark.slow, id="factor"),
        pytest.param(LARGE_PROCESS, 50_000, "c7i.2xlarge", marks=pytest.mark.slow, id="process"),
    ],
)
def test_a_cholesky_factor_is_planned_for_nodes_that_cannot_hold_it(cli, text, side, machine):
    Path("large.py").write_text(text)
    done = cli("plan", "large.py", "--machine", machine, "--simulations", 100, "--json")
    assert done.status == 0, done.err
    (path,) = data_folder().glob("plans/*")
    plan = cm.Plan.load(path)
    assert plan.profiles[-1].memory_bytes < 8 * side**2
    assert max(split.tasks for split in plan.splits) > 1
