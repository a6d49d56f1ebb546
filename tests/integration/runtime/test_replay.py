"""Real workers, killed and started by a history. Its clock moves with the run's events."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from scipy.sparse import random_array

import cumulon as cm
from cumulon.runtime.autoscale import pool_scaler, replayer
from cumulon.runtime.autoscale.backlog import backlog_of
from cumulon.runtime.scheduler.batches.batcher import Batcher
from cumulon.runtime.scheduler.coordinator import Coordinator
from tests.support.helpers import AtOnce, assert_pinned_keys, hand_plan, text_of
from tests.support.marks import slow
from tests.support.paper import small_gnmf
from tests.support.simulated import SimulatedCluster


@pytest.fixture
def history(monkeypatch, tmp_path):
    """An event is a minute of the history, and nodes start in no time."""
    monkeypatch.setattr(replayer, "monotonic", count().__next__)
    monkeypatch.setattr(pool_scaler, "ThreadPoolExecutor", AtOnce)

    def write(counts, **options):
        rows = (f"{minutes},{nodes}" for minutes, nodes in counts.items())
        (tmp_path / "h.csv").write_text("\n".join(["minutes,nodes", *rows]))
        return cm.Replay(tmp_path / "h.csv", speed=60, **options)

    return write


def pagerank():
    links = random_array((400, 400), density=0.05, rng=np.random.default_rng(0), format="csr")
    return cm.Program(ranks=cm.algorithms.pagerank(cm.asarray(links), tol=1e-14)[0])


@pytest.mark.parametrize("program", [slow(pagerank), lambda: small_gnmf(400, 400, 0.05, 8, 5)])
def test_partial_losses_and_rejoins_leave_the_bits_alone(program, history, monkeypatch):
    # The policy has its own tests; so small a run would not pay for a new node.
    monkeypatch.setattr(replayer.Provisioner, "wanted", lambda *given: (given[-1].nodes, 0))
    replay = history({0: 4, 15.5: 2, 20: 4, 35.5: 2, 40: 4, 1e5: 4})
    with cm.LocalCluster(1, 2, threads=1) as cluster:
        calm = cm.run(program(), cluster, tile=100)
        result = cm.run(program(), cluster, tile=100, replay=replay)
        assert len(cluster.nodes) == 3
    assert all(np.array_equal(result[name], calm[name]) for name in calm)
    assert_pinned_keys("run, replay", facts := result.stats["replay"])
    assert (facts["partial_losses"], facts["rejoins"], facts["reserve_node_hours"]) == (2, 2, 0)
    assert result.stats["hits"] >= 1


@pytest.mark.usefixtures("no_chart_library")
def test_on_demand_nodes_come_for_a_deadline_and_go_with_the_run(history, tmp_path):
    program = small_gnmf(400, 400, 0.05, 8, 3)
    replay = history({0: 1, 5: 0, 1e5: 0}, deadline="20m")
    with cm.LocalCluster(1, 1, threads=1) as cluster:
        calm = cm.run(program, cluster, tile=100)
        with pytest.warns(RuntimeWarning, match="missed its deadline of 20 min"):
            result = cm.run(program, cluster, tile=100, replay=replay)
        assert ([node.role for node in cluster.nodes], cluster.size) == (["primary"], (1, 1))
        cluster.add(transient=1)
        brief = cm.Program(y=cm.ones((4, 4)).sum())
        plan = replace(hand_plan(brief, 4, lambda _: (1, 1, 1), transient=1), start_up_hours=9.0)
        with pytest.warns(RuntimeWarning, match=r"took 9\S* h.*missed its deadline of 8"):
            cm.run(brief, cluster, plan=plan, replay=history({0: 1, 1e5: 1}, deadline="8h"))
    assert np.array_equal(result["W"], calm["W"])
    assert result.stats["replay"]["reserve_node_hours"] > 0
    result.report(tmp_path / "run.html")
    page = text_of((tmp_path / "run.html").read_text())
    assert "It missed its deadline of 20 min" in page and "no plan with prices" in page
    assert "The reserve is on-demand nodes" in page


def test_with_no_primary_node_a_run_ends_though_the_spot_nodes_never_return(history):
    program = small_gnmf(400, 400, 0.05, 8, 2)
    plan = hand_plan(program, 200, lambda _: (1, 1, 1), transient=1)
    with cm.LocalCluster(0, 1, threads=1) as cluster:
        result = cm.run(program, cluster, plan=plan, replay=history({0: 1, 5: 0, 60: 0}))
    assert np.array_equal(result["W"], cm.run(program, plan=plan)["W"])
    assert result.stats["replay"]["losses"] == 1
    assert result.stats["replay"]["reserve_node_hours"] > 0


def test_the_backlog_falls_to_nothing_and_is_never_less_at_worst(monkeypatch):
    seen, handle = [], Coordinator.handle

    def watching(coordinator, *event):
        commands = handle(coordinator, *event)
        seen.append([runs.sum() for runs in backlog_of(coordinator)])
        return commands

    monkeypatch.setattr(Coordinator, "handle", watching)
    A = cm.random.normal(size=(200, 200), seed=0)
    program = cm.Program(Y=cm.iterate(lambda X: cm.tanh(X @ A), A, 6).state)
    cm.run(program, SimulatedCluster(1, 3), tile=50)
    left, at_worst = np.array(seen).T
    assert left[0] > sum(job.runs for job in program.template.jobs) - 1
    assert (np.diff(left) <= 1e-9).all()
    assert (at_worst >= left).all()
    assert (at_worst > left + 0.5).any()
    assert left[-1] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"start": "9h"}, "covers only 2.0 h"), ({"deadline": 6}, "with its unit")],
)
def test_a_replay_that_cannot_be_is_refused(options, message, history):
    with pytest.raises(cm.CumulonError, match=message):
        history({0: 1, 120: 0}, **options)


@pytest.mark.slow
def test_the_policy_learns_that_a_loop_outlasts_its_estimate(history, monkeypatch):
    monkeypatch.setattr(Batcher, "find", lambda *_: None)
    priced, profile_of = [], replayer.work_profile_of

    def noting(splitter, layout, *others):
        priced.append(layout.template.loops[0].expected_iter)
        return profile_of(splitter, layout, *others)

    monkeypatch.setattr(replayer, "work_profile_of", noting)
    A = cm.random.normal(size=(200, 200), seed=0)
    program = cm.Program(Y=cm.iterate(lambda X: cm.tanh(X @ A), A, 9, expected_iter=4).state)
    with cm.LocalCluster(1, 1, threads=1) as cluster:
        cm.run(program, cluster, tile=100, replay=history({0: 1, 1e5: 1}))
    assert list(dict.fromkeys(priced)) == [4, 6, 9]
