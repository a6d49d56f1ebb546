"""Learning how long bursts last, and waiting for a stalled node or leaving it."""

import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import cumulon as cm
from cumulon.optimizer.provisioning.bursts import BurstHistory
from cumulon.runtime import load_meter
from cumulon.runtime.messages import ClusterNode, NodeFacts, NodeStalled, Reading
from cumulon.runtime.stalls import StallWatch
from experiments import notices
from tests.runtime.simulated import SimulatedCluster
from tests.runtime.test_faults import row_by_row
from tests.support import same_bits


def outlook(past, age=0, level=1.0, cause=None, node="a"):
    """`past` has a row (node, seconds, level, cause) for each burst."""
    history = BurstHistory()
    for name, seconds, *state in past:
        history.note(name, 0, *state)
        history.note(name, seconds, 0)
    for at in (0, age):
        history.note(node, at, level, cause)
    return history.outlook(node, 1)


@pytest.mark.parametrize("age", [1, 30, 1000])
def test_with_no_history_it_waits_about_as_long_as_leaving_costs(age):
    assert outlook([], age).break_even_seconds == pytest.approx(age, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_the_break_even_is_that_of_the_best_time_to_give_up(seed):
    lengths = np.random.default_rng(seed).pareto(1.2, 1000) * 20 + 30
    left = lengths[lengths > 35] - 35
    best = min(np.minimum(left, limit).mean() / (left <= limit).mean() for limit in left)
    found = outlook([("a", seconds, 1.0) for seconds in lengths], 35)
    assert found.break_even_seconds == pytest.approx(best, rel=0.1)
    assert found.left_seconds == pytest.approx(np.median(left), rel=0.05)


def test_bursts_are_told_apart_by_level_cause_and_node():
    past = [("a", 5, 1.0, "cron"), ("a", 500, 1.0, "build"), ("a", 50, 0.6, "cron")] * 30
    past += [("b", 9, 1.0, "cron")] * 30
    asked = [(1.0, "cron", "a"), (1.0, "build", "a"), (0.6, "cron", "a"), (1.0, "cron", "b")]
    assert [outlook(past, 0, *each).left_seconds for each in asked] == [5, 500, 50, 9]
    assert outlook(past, 0, 1.0, "build", "new").left_seconds == 500


def test_bursts_that_were_never_seen_to_end_do_not_count_as_short():
    history = BurstHistory()
    for _ in range(50):
        history.note("a", 0, 1)
        history.note("a", 20, 1)
        history.forget("a")
    history.note("a", 0, 1)
    history.note("a", 10, 1)
    assert history.outlook("a", 1).break_even_seconds > 2.5 * 10


@pytest.mark.parametrize(("break_even_seconds", "hits"), [(0.05, 0), (100, 1)])
def test_a_stalled_node_is_left_only_if_its_tiles_cost_less_than_the_wait(break_even_seconds, hits):
    program = notices.chain()
    cluster, plan = SimulatedCluster(1, 3), notices.plan_by_rows(program)
    with notices.after_job(
        5, lambda _: cluster._answers.append(NodeStalled("t1", break_even_seconds))
    ):
        assert cm.run(program, cluster, plan=plan).stats["hits"] == hits


@pytest.mark.parametrize(
    ("slow", "is_stall"),
    [(["t1"], True), (["p0"], False), (["t1", "t2", "p0"], False), (["t1", "t1-twin"], True)],
)
def test_load_is_a_stall_only_on_a_transient_node_among_calm_ones(slow, is_stall):
    roles = {"p": "primary", "t": "transient"}
    nodes = {
        name: NodeFacts(ClusterNode(name, roles[name[0]], 1, 0), name, name[:2], 0, 0)
        for name in ("p0", "t1", "t1-twin", "t2")
    }
    watch = StallWatch(10)
    for at in (0, 9, 10):
        found = [watch.note(Reading(name, at, 0.9, "backup", False), nodes) for name in slow]
        assert bool(found[0]) == (is_stall and at == 10)


def test_the_load_is_the_share_of_its_slots_that_others_take(monkeypatch):
    def process(name, seconds):
        return SimpleNamespace(info={"pid": -len(name), "name": name, "cpu_times": (seconds, 0)})

    # Seconds, busy, stolen and own, on 4 cores with 2 slots.
    counters = iter(
        [(0, 0, 0, 0), (1, 4, 0, 2), (2, 8, 0, 2.5), (3, 12, 0, 3), (4, 12.5, 3.5, 3.5)]
    )
    listings = iter(
        [[process("db", 900), process("make", 1)], [process("db", 901), process("make", 4)]]
    )
    monkeypatch.setattr(load_meter.psutil, "cpu_count", lambda: 4)
    monkeypatch.setattr(load_meter.psutil, "process_iter", lambda _: next(listings))
    monkeypatch.setattr(load_meter.LoadMeter, "_counters", lambda _: next(counters))
    meter = load_meter.LoadMeter(2)
    expected = [(0, None), (0.75, None), (0.75, "make"), (0.75, "hypervisor")]
    assert [meter.read() for _ in expected] == expected


def test_a_real_worker_that_is_paused_for_two_seconds_is_waited_for():
    """`test_faults` leaves one that is paused for good."""
    program, plan, expected = row_by_row(5)
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        pid = cluster.nodes[1].pid

        def pause(_):
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(2, os.kill, [pid, signal.SIGCONT]).start()

        with notices.after_job(0, pause):
            result = cm.run(program, cluster, plan=plan)
        assert len(cluster.nodes) == 2
    assert same_bits(result["X"], expected)
    assert (result.stats["hits"], result.stats["tiles_recomputed"]) == (0, 0)
