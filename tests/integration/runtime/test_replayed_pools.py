"""Real workers of two paced types, killed and started by the histories of several pools."""

import json
from dataclasses import replace
from itertools import count

import pytest
from click.testing import CliRunner

import cumulon as cm
from cumulon.cli.main import cumulon
from cumulon.optimizer.policy.zones import assumed_outlook
from cumulon.plans.provisioning import Provisioning, SpotPool
from cumulon.reports.text.run_summaries import run_summary
from cumulon.reports.text.terminal import show
from cumulon.runtime.autoscale import pool_scaler, replayer
from tests.support.helpers import AtOnce, assert_pinned_keys, hand_plan, same_bits
from tests.support.settings import check_at_every_event

FAST = cm.Machine("fast", "Paced.", 1.0, 1, 2**30, 6e6, *[1e9] * 5, 0.005, 1e-5)
SLOW = replace(FAST.slowed(2), name="slow")
X = cm.random.normal(size=(80, 80), seed=0)
PROGRAM = cm.Program(Y=cm.iterate(lambda Y: cm.tanh(Y @ X), X, 12).state)
# By minute, of two nodes. The slow type is cheaper, but there is only one until long after the run.
POOLS = {
    ("a", "fast"): {0: 2, 15: 0},
    ("a", "slow"): {0: 1, 15: 0},
    ("b", "fast"): {0: 0, 12: 2, 35: 0},
    ("b", "slow"): {0: 0, 12: 1, 35: 0},
    ("c", "fast"): {0: 0, 32: 2},
    ("c", "slow"): {0: 0, 32: 1, 9000: 2},
}
PRICES = {"fast": 0.3, "slow": 0.1}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "pools").mkdir()
    for (zone, name), counts in POOLS.items():
        counts = counts | {10_000: 0}
        rows = [f"{minute},{zone},{name},{PRICES[name]},{n}" for minute, n in counts.items()]
        text = "\n".join(["minutes,zone,instance_type,price,nodes", *rows])
        (folder / f"{zone}-{name}.csv").write_text(text)
    return folder


@pytest.fixture
def clock_of_progress(monkeypatch):
    """The whole run is a second, however busy the computer is. Nodes start in no time."""
    readings, progress, observe = count(), [0.0], replayer.Replayer.observe

    def observing(self, coordinator):
        progress[0] = max(progress[0], coordinator.progress)
        observe(self, coordinator)

    monkeypatch.setattr(replayer, "monotonic", lambda: progress[0] + 2e-4 * next(readings))
    check_at_every_event(monkeypatch)
    monkeypatch.setattr(replayer.Replayer, "observe", observing)
    monkeypatch.setattr(pool_scaler, "ThreadPoolExecutor", AtOnce)


def test_a_run_moves_twice_on_two_types_and_keeps_its_bits_and_its_deadline(
    folder, clock_of_progress, capsys
):
    zones = tuple(assumed_outlook(zone, 0.2) for zone in "abc")
    plan = replace(
        hand_plan(PROGRAM, 20, lambda _: (2, 1, 1), syncs=[1, 2], transient=2),
        machine="fast",
        primary=0,
        store="bucket",
        profiles=(FAST,),
        pool_profiles=(SLOW,),
        pools=tuple(SpotPool(*pool) for pool in POOLS),
        provisioning=Provisioning(zones[0].spells, 0.2, 0, zones=zones),
        deadline_hours=12,
    )
    with cm.LocalCluster(0, 2, pace=FAST, frozen_after=120) as cluster:
        cluster.boot_seconds = 0
        result = cm.run(PROGRAM, cluster, plan=plan, replay=cm.Replay(folder, speed=3600))
    assert same_bits(result["Y"], cm.run(PROGRAM, plan=plan, store="nodes")["Y"])
    assert_pinned_keys("run, replay", facts := result.stats["replay"])
    assert (facts["moves"], facts["zones"], facts["met_deadline"]) == (2, ["a", "b", "c"], True)
    assert result.stats["hits"] >= 2 and not result.stats["mixed_arithmetic"]
    flops = {each["name"]: each["flops"] for each in result.stats["node_types"]}
    assert flops.keys() == PRICES.keys() and min(flops.values()) > 0
    head_cost = facts["hours"] * plan.node_pools.head.machine.on_demand_price
    assert facts["cost"] == pytest.approx(head_cost + 0.2 * facts["spot_node_hours"], rel=0.05)
    show(run_summary(result.stats))
    assert "moved 2 times: its nodes were in a, then b, then c" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_folder", [True, False])
def test_the_command_takes_a_folder_or_several_files(is_folder, folder, tmp_path):
    (file := tmp_path / "program.py").write_text(
        "import cumulon as cm\nprogram = cm.Program(Y=cm.ones((8, 8)) @ cm.ones((8, 8)))"
    )
    first, second, *others = map(str, sorted(folder.iterdir()))
    paths = [str(folder)] if is_folder else [f"{first},{second}", *others]
    flags = [f"--replay={path}" for path in paths]
    flags += ["--primary=0", "--transient=2", "--speed=1", "--replay-from=20m", "--json"]
    outcome = CliRunner().invoke(cumulon, ["run", str(file), *flags], catch_exceptions=False)
    facts = json.loads(outcome.stdout)["replay"]
    assert (facts["moves"], facts["zones"]) == (0, ["b"])
