"""Short jobs that the nodes go through without the driver, on simulated nodes with real tiles."""

import random
from concurrent.futures import Future
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.runtime.options import RunOptions
from cumulon.runtime.protocol import Batch, Compute, Halt, ListTiles, NodeStalled, Tick
from cumulon.runtime.scheduler.batches.planning import share_out
from cumulon.runtime.scheduler.config import Timing
from cumulon.runtime.worker.batches.relays import MAX_DIRECT_NODES
from cumulon.runtime.worker.mail.inbox import Wait
from tests.support.helpers import hand_plan, same_bits
from tests.support.marks import slow, slow_except
from tests.support.simulated import SimulatedCluster
from tests.support.simulator import Fault, SimulatedLink

A = np.random.default_rng(0).random((12, 12))


class Watched(SimulatedCluster):
    def __init__(self, *size, **options):
        super().__init__(*size, **options)
        self.sent, self.links, self.most_held = [], [], 0

    def send(self, command):
        self.sent.append(command)
        super().send(command)

    def link(self, peer, run, batch, crosses):
        self.links.append(peer)
        return super().link(peer, run, batch, crosses)

    def go_on_with_batches(self):
        self.most_held = max(self.most_held, len(self.held()))
        return super().go_on_with_batches()

    def count(self, kind):
        return sum(isinstance(command.work, kind) for command in self.sent)


def power(steps, a=A):
    matrix = cm.asarray(a)
    loop = cm.iterate(lambda x: (y := matrix @ x) / y.sum(), cm.ones(len(a)), steps)
    return cm.Program(x=loop.state)


def power_by_numpy(steps, a=A):
    x = np.ones(len(a))
    for _ in range(steps):
        x = (y := a @ x) / y.sum()
    return x


@cache
def nested():
    """Two loops with verdicts, a state that is only passed on, a count, and random numbers."""
    matrix = cm.asarray(A / 8)

    def step(state):
        x, _, kept, total = state
        inner = cm.iterate(
            lambda v: cm.tanh(matrix @ v), x, 9, lambda old, new: abs(new - old).max() < 0.08
        )
        noise = cm.random.uniform(size=x.shape, seed=1)
        return matrix.T @ (inner.state + noise) + kept, x, kept, total + inner.n_iter

    start = cm.asarray(A[:, :5])
    state = start, start, start / 9, cm.zeros((), np.int64)
    outer = cm.iterate(step, state, 9, lambda _, new: new[3] > 14)
    x, before, _, total = outer.state
    return cm.Program(G=x.T @ before, total=total, n_iter=outer.n_iter)


def run(program, cluster, split=(3, 1, 1), batch_seconds=2.0, syncs=(), tile=4, **options):
    plan = replace(hand_plan(program, tile, lambda _: split, syncs), sync_every=dict(syncs))
    if cluster.size.primary:
        plan = replace(plan, primary=cluster.size.primary, transient=cluster.size.transient)
    timing = Timing(batch_seconds=batch_seconds)
    return run_with(program, cluster, RunOptions(plan, timing=timing, **options))


@cache
def job_by_job(split):
    return run(nested(), SimulatedCluster(1, 0), split, batch_seconds=0)


def test_a_loop_costs_the_driver_the_same_however_long_it_is():
    short, long = Watched(1, 2), Watched(1, 2)
    run(power(20), short, batch_seconds=60)
    result = run(power(200), long, batch_seconds=60)
    np.testing.assert_allclose(result["x"], power_by_numpy(200))
    assert (len(long.sent), long.count(Batch), long.count(Compute)) == (len(short.sent), 3, 0)
    assert long.most_held == pytest.approx(short.most_held, abs=8)


def test_a_loop_of_jobs_with_one_task_is_one_command_to_one_node():
    cluster = Watched(1, 3)
    result = run(power(200), cluster, (1, 1, 1))
    np.testing.assert_allclose(result["x"], power_by_numpy(200))
    assert cluster.events < 20 and cluster.count(Batch) == 1


def test_the_counts_are_those_of_a_run_job_by_job():
    found, expected = run(nested(), Watched(1, 2)).stats, job_by_job((3, 1, 1)).stats
    assert found["batches"] and not expected["batches"]
    assert found["tiles_written"] == expected["tiles_written"]
    flops = found["flops_on_primary"] + found["flops_on_transient"]
    assert flops == pytest.approx(expected["flops_on_primary"])
    assert found["bytes_to_primary"] > 0 and found["bytes_to_transient"] > 0
    assert all(job["seconds"] > 0 for job in found["job_times"])


@pytest.mark.parametrize("seed", slow_except(range(150), *range(12)))
def test_nested_loops_keep_their_bits_on_any_cluster_and_through_any_fault(seed):
    rng = random.Random(seed)
    split, size = rng.choice([(3, 1, 1), (2, 2, 3)]), (rng.randint(0, 2), rng.randint(1, 4))
    faults = {10**9: [Fault("join", "t9")]}
    for kind in rng.choices(["kill", "kill", "freeze", "notice", "damage", "join"], k=seed % 4):
        node = "t8" if kind == "join" else f"{rng.choice('ptt')}{rng.randrange(2)}"
        faults[rng.randrange(150)] = [Fault(kind, node)]
    cluster = Watched(*size, slots=rng.randint(1, 2), seed=seed, faults=faults)
    result = run(nested(), cluster, split, rng.choice([0.02, 0.1, 2]))
    assert all(same_bits(result[name], each) for name, each in job_by_job(split).items())
    assert result["n_iter"] > 2 and not cluster.held()


def test_a_loss_halts_the_other_nodes_and_the_batch_is_run_again_without_its_leavings():
    cluster = Watched(1, 2, losses={60: ["t1"]})
    result = run(power(50), cluster)
    assert same_bits(result["x"], run(power(50), Watched(1, 0))["x"])
    kinds = [type(command.work) for command in cluster.sent]
    assert kinds.index(Batch) < kinds.index(Halt) < kinds.index(ListTiles)
    assert (result.stats["hits"], result.stats["batches"], cluster.count(Batch)) == (1, 1, 3 + 2)
    assert result.stats["flops_recomputed"] > 0


def test_a_node_that_freezes_in_a_batch_is_given_up_once_the_wait_has_cost_more_than_the_batch():
    class Freezing(Watched):
        """It never answers its batch, and waiting pays only while a loss would cost more."""

        frozen_at = None

        def send(self, command):
            if isinstance(command.work, Batch) and command.node == "t0":
                self.frozen_at = self.now()
            else:
                super().send(command)

        def next_event(self):
            event = super().next_event()
            is_stalled = isinstance(event, Tick) and self.frozen_at and "t0" in self.agents
            return NodeStalled("t0", (self.now() - self.frozen_at) / 2) if is_stalled else event

    cluster = Freezing(1, 1)
    result = run(power(20), cluster)
    np.testing.assert_allclose(result["x"], power_by_numpy(20))
    assert result.stats["hits"] == 1 and cluster.now() < 10


def test_a_notice_lets_a_batch_end(monkeypatch):
    monkeypatch.setattr("tests.support.simulator.NOTICE_TASKS", 1000)
    cluster = Watched(1, 2, faults={30: [Fault("notice", "t1")]})
    result = run(power(60), cluster, batch_seconds=0.2)
    np.testing.assert_allclose(result["x"], power_by_numpy(60))
    assert (result.stats["notices"], result.stats["flops_recomputed"]) == (1, 0)
    assert "t1" not in cluster.agents and not cluster.count(Halt)


def test_a_batch_ends_where_the_plan_syncs():
    cluster = Watched(1, 2)
    result = run(program := power(20), cluster, syncs={len(program.template.jobs): 5})
    np.testing.assert_allclose(result["x"], power_by_numpy(20))
    assert (result.stats["batches"], result.stats["syncs"]) == (4, [len(program.template.jobs)])


def test_a_long_batch_is_made_durable_so_that_a_later_hit_does_not_reach_behind_it():
    program = cm.Program(X=cm.iterate(lambda X: cm.tanh(X @ A), A, 300).state)
    result = run(program, Watched(1, 2), batch_seconds=0.2, hit_at=0.9)
    assert same_bits(result["X"], run(program, Watched(1, 0))["X"])
    assert result.stats["forced_syncs"] >= 3
    assert 0 < result.stats["tiles_recomputed"] < 0.1 * result.stats["tiles_written"]


def test_its_results_have_second_copies_on_two_primary_nodes():
    cluster, send = Watched(2, 0), Watched.send

    def kill_between_batches(command):
        send(cluster, command)
        if cluster.count(Batch) == 3:
            cluster.kill(["p1"])

    cluster.send = kill_between_batches
    result = run(power(60), cluster, batch_seconds=0.2)
    np.testing.assert_allclose(result["x"], power_by_numpy(60))
    assert (result.stats["hits"], result.stats["tiles_lost"]) == (1, 0)


def test_a_straggler_ends_the_batches_and_its_tasks_go_to_others():
    cluster = Watched(1, 2, faults={0: [Fault("slow", "t0")]}, seed=3)
    result = run(power(10), cluster, batch_seconds=0.2)
    np.testing.assert_allclose(result["x"], power_by_numpy(10))
    assert cluster.count(Halt) and result.stats["tasks_rerun"]


@pytest.mark.parametrize("store_bytes", [0, 2**20])
def test_only_a_node_without_room_waits_for_its_tiles_to_leave(monkeypatch, store_bytes):
    unsent, waits, send = [], [], SimulatedLink.send

    def keep(link, letter):
        assert len(letter.mail) == 1
        send(link, letter)
        unsent.append(Future())
        return unsent[-1]

    def let_go(wait):
        waits.append(len(unsent))
        assert not wait.is_over()
        unsent.pop().set_result(None)
        assert wait.is_over()

    for module in ("mail.outbox", "batches.batch_run"):
        monkeypatch.setattr(f"cumulon.runtime.worker.{module}.FULL_LETTER_BYTES", 1)
    monkeypatch.setattr(SimulatedLink, "send", keep)
    monkeypatch.setattr(Wait, "block", let_go)
    program = cm.Program(X=cm.iterate(lambda X: X - X.T / 2, A, 2).state)
    result = run(program, Watched(1, 1, store_bytes=store_bytes), (2, 1, 1))
    np.testing.assert_allclose(result["X"], 1.25 * A - A.T)
    assert (set(waits), bool(unsent)) == ((set(), True) if store_bytes else ({1}, False))


def test_an_error_on_one_node_ends_the_run_with_the_users_line():
    def step(X):
        return cm.linalg.inv(cm.zeros((12, 12)) * (X @ X))

    with pytest.raises(np.linalg.LinAlgError, match=r"test_batches\.py:\d+"):
        run(cm.Program(X=cm.iterate(step, A, 5).state), Watched(1, 2))


@pytest.mark.parametrize("split", [slow((64, 1, 1)), (8, 1, 8)])
def test_sums_and_verdicts_of_many_nodes_go_through_relays(split):
    a, nodes = np.random.default_rng(1).random((64, 64)), 64
    matrix = cm.asarray(a)
    loop = cm.iterate(
        lambda x: (y := matrix @ x) / y.sum(), cm.ones(64), 3, lambda _, x: x.max() > 9
    )
    cluster = Watched(1, nodes - 1)
    cluster.go_on_with_batches = super(Watched, cluster).go_on_with_batches
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = run(cm.Program(x=loop.state), cluster, split, tile=1)
    np.testing.assert_allclose(result["x"], power_by_numpy(3, a))
    assert cluster.count(Batch) == nodes
    assert max(map(cluster.links.count, set(cluster.links))) <= MAX_DIRECT_NODES


def test_a_tree_also_carries_sparse_parts_and_integers_too_large_for_one_word():
    counts = np.repeat([2**62, -(2**62)], 60) + np.arange(120)
    S = scipy.sparse.random_array((120, 5), density=0.3, rng=np.random.default_rng(0))
    x, s = cm.asarray(counts), cm.asarray(S)

    def step(state):
        total, _ = state
        return (x + total % 2).sum(), (s * total).T @ s

    total, G = cm.iterate(step, (cm.ones((), np.int64), (s.T @ s)), 2).state
    cluster = SimulatedCluster(1, 29)
    result = run(cm.Program(total=total, G=G), cluster, (1, 1, 30))
    assert result["total"] == sum(range(120)) and result.stats["batches"]
    np.testing.assert_allclose(result["G"].toarray(), sum(range(121)) * (S.T @ S).toarray())


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_gets_much_more_than_its_share_and_tasks_stay_near_if_they_can(seed):
    rng = np.random.default_rng(seed)
    nodes, waves = rng.integers(1, 6), rng.integers(1, 4)
    near = rng.integers(nodes, size=2 * nodes * waves).tolist()
    placed = share_out([1.0] * len(near), near, [2] * nodes)
    assert np.bincount(placed).tolist() == [2 * waves] * nodes
    assert np.equal(placed, near).sum() == np.minimum(np.bincount(near), 2 * waves).sum()
