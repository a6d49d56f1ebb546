"""A deadline counts from the command, and a plan knows the disk that it needs."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.plans.disks import GB, MAX_DISK_GB, SYSTEM_GB, USUAL_DISK_GB
from tests.unit.optimizer.support import FlatMarket, plan_small

BOOT_HOURS = 0.5
QUICK = {"max_transient": 3, "simulations": 200}


@dataclass
class SlowToStart(FlatMarket):
    boot_hours: float = BOOT_HOURS


@pytest.mark.parametrize("one_bid", [True, False])
def test_a_deadline_leaves_time_for_the_first_nodes_to_start(one_bid):
    deadline = BOOT_HOURS + 1.02 * plan_small(FlatMarket(0.01, 0.5), **QUICK).baseline.hours
    terms = {"deadline": timedelta(hours=deadline), "one_bid": one_bid, **QUICK}
    advice = plan_small(SlowToStart(0.01, 2), **terms)
    with pytest.raises(cm.CumulonError, match="no cluster meets"):
        plan_small(SlowToStart(0.01, 2, boot_hours=2 * BOOT_HOURS), **terms)
    assert max(advice.baseline.hours, BOOT_HOURS + advice.outcomes.hours.max()) <= deadline + 1e-6
    assert (advice.plan.deadline_hours, advice.plan.start_up_hours) == (
        pytest.approx(deadline),
        0.5,
    )


@pytest.mark.parametrize("deadline", ["10m", "31m"])
def test_the_shortest_deadline_includes_the_start(deadline):
    market = SlowToStart(0.01, 0.5)
    with pytest.raises(cm.CumulonError, match="includes 30 min for the nodes to start") as refusal:
        plan_small(market, deadline=deadline)
    (shortest,) = re.findall(r"shortest possible is (\S+),", str(refusal.value))
    advice = plan_small(market, deadline=shortest, **QUICK)
    assert 0 <= advice.plan.deadline_hours - advice.baseline.hours < 1 / 60


def plan_for(rows, primary, **terms):
    program = cm.Program(Y=cm.sqrt(cm.placeholder((rows, 2**17))))
    machine = replace(C1_MEDIUM, disk_bytes=None)
    terms |= {"market": FlatMarket(1.0, 0.01), "one_bid": True, **QUICK}
    return cm.optimize(program, machine=machine, primary=primary, **terms)


@pytest.mark.parametrize(("primary", "copies"), [(1, 2), (4, 3)])
def test_a_plan_asks_for_a_disk_that_holds_its_tiles(primary, copies, tmp_path):
    # An input and a result of 400 GB each. Several primary nodes keep the result twice.
    advice, node_gb = plan_for(400 * GB // 2**20, primary), 400 * copies / primary
    assert node_gb + SYSTEM_GB < advice.disk_gb < 2 * node_gb
    assert f"disk of {advice.disk_gb:,} GB" in " ".join(str(advice).split())
    advice.plan.save(tmp_path / "plan.json")
    storage = cm.Plan.load(tmp_path / "plan.json").storage
    assert storage.least_disk_gb(primary, 0) == node_gb + SYSTEM_GB


def test_a_small_plan_has_the_usual_disk():
    assert plan_for(100, 1).disk_gb == USUAL_DISK_GB


def test_no_plan_counts_on_a_disk_that_cannot_be_rented():
    with pytest.raises(cm.CumulonError, match="of tiles at once"):
        plan_for(MAX_DISK_GB * GB // 2**20, 1)
