"""Joins, freezes, stragglers and lost primaries: simulated where that is enough, else real."""

import dataclasses
import os
import signal
import threading

import numpy as np
import psutil
import pytest

import cumulon as cm
from cumulon.api.run import run_with
from cumulon.plans.lowering.template import MAX_UNSYNCED_JOBS
from cumulon.runtime.options import RunOptions
from cumulon.runtime.protocol import Load, Sync
from cumulon.runtime.scheduler.config import Timing
from tests.support import chaos
from tests.support.chaos_files import simulated_with_files
from tests.support.helpers import hand_plan, same_bits, wait_for_exit
from tests.support.marks import seeds, slow, slow_except
from tests.support.recovery_oracle import Witness
from tests.support.simulated import SimulatedCluster, jobs_in
from tests.support.simulator import Fault, Simulator

pytestmark = pytest.mark.usefixtures("long_jobs")

rng = np.random.default_rng(0)
X, W = rng.normal(size=(48, 6)), rng.normal(size=(6, 6)) / 2


def row_by_row(iterations, tasks=4, syncs=()):
    w = cm.asarray(W)
    program = cm.Program(X=cm.iterate(lambda x: cm.tanh(x @ w), X, iterations).state)
    plan = hand_plan(program, 6, lambda _: (tasks, 1, 1), syncs, transient=3)
    return program, plan, cm.run(program, plan=plan)["X"]


class Meddler(Witness):
    """Calls `meddle(command)` before each command goes out."""

    def __init__(self, cluster, meddle):
        super().__init__(cluster, lambda _: set())
        self._meddle = meddle

    def send(self, command):
        self._meddle(command)
        super().send(command)


def kill(cluster, address, ending=signal.SIGKILL):
    for node in cluster.nodes:
        if node.address == address:
            os.kill(node.pid, ending)


@pytest.mark.parametrize("seed", seeds(50, quick=8))
def test_a_simulated_fault_schedule_ends_with_the_same_bits(seed):
    assert "FAILED" not in str(chaos.simulated(seed))


@pytest.mark.parametrize("seed", seeds(50, quick=4))
def test_a_simulated_schedule_between_files_ends_with_the_right_values(seed):
    assert "FAILED" not in str(simulated_with_files(seed))


@pytest.mark.parametrize("seed", [slow(0), 1])
def test_a_real_fault_schedule_ends_with_the_same_bits_and_leaves_nothing(seed):
    found = chaos.real(seed)
    assert found
    assert "FAILED" not in str(found)


@pytest.mark.parametrize("iterations", [300, slow(1000)])
def test_a_loop_with_no_planned_sync_takes_constant_space_and_survives_a_late_hit(iterations):
    program, _, expected = row_by_row(iterations, tasks=2)
    cluster, held = SimulatedCluster(1, 1), []
    meddler = Meddler(cluster, lambda _: held.append(len(cluster.held())))
    result = cm.run(program, meddler, tile=6, hit_at=0.99)
    assert same_bits(result["X"], expected)
    assert result.stats["forced_syncs"] == pytest.approx(
        0.99 * iterations / MAX_UNSYNCED_JOBS, abs=2
    )
    assert max(held) <= 8 * (MAX_UNSYNCED_JOBS + 5)
    assert result.stats["tiles_recomputed"] <= 4 * (MAX_UNSYNCED_JOBS + 2)


def test_without_a_plan_a_task_goes_to_its_tiles():
    program, _, _ = row_by_row(20)
    stats = cm.run(program, Simulator(1, 3), tile=12).stats
    assert stats["flops_on_transient"] == pytest.approx(3 * stats["flops_on_primary"])
    # Nor does the output pass through the primary store.
    assert stats["bytes_to_primary"] == 0


def test_a_node_that_joins_takes_waiting_tasks_at_once():
    program, plan, expected = row_by_row(1, tasks=8)
    plan = dataclasses.replace(plan, transient=0)
    result = cm.run(program, Simulator(1, 0, faults={3: [Fault("join", "t0")]}), plan=plan)
    assert same_bits(result["X"], expected)
    assert result.stats["flops_on_transient"] > 0 == result.stats["hits"]


def test_a_stragglers_task_is_run_again_elsewhere():
    program, plan, expected = row_by_row(3)
    cluster = Simulator(1, 3, faults={0: [Fault("slow", "t1")]})
    result = cm.run(program, cluster, plan=plan)
    assert same_bits(result["X"], expected)
    assert (result.stats["tasks_rerun"], result.stats["hits"]) == (1, 0)
    assert cluster.now() < 5


@pytest.mark.parametrize("event", slow_except(range(10, 40, 3), 13, 28))
def test_with_two_primary_nodes_losing_one_loses_no_tile(event):
    program, plan, expected = row_by_row(20)
    result = cm.run(program, SimulatedCluster(2, 0, losses={event: ["p0"]}), plan=plan)
    assert same_bits(result["X"], expected)
    assert (result.stats["hits"], result.stats["tiles_lost"]) == (1, 0)


@pytest.mark.parametrize("event", slow_except(range(10, 40, 3), 13, 28))
@pytest.mark.parametrize("primary", [1, 3])
def test_second_copies_are_made_again_after_a_primary_node_goes_or_comes(primary, event):
    program, plan, expected = row_by_row(30)
    first = Fault("kill", "p1") if primary == 3 else Fault("join", "p1")
    cluster = SimulatedCluster(primary, 0, slots=4, faults={event: [first]})
    has_copied = []

    def kill_after_the_copies(command):
        if isinstance(command.work, Sync):
            has_copied.append(True)
        elif has_copied and jobs_in(command):
            cluster.kill(["p0"])

    result = cm.run(program, Meddler(cluster, kill_after_the_copies), plan=plan)
    assert same_bits(result["X"], expected)
    assert "p0" not in cluster.agents
    assert result.stats["tiles_lost"] == 0


def test_a_small_store_forces_a_sync_before_it_fills():
    program, _, expected = row_by_row(20)
    cluster, held = SimulatedCluster(1, 3), []
    cluster.primary_store_bytes = 10 * X.nbytes
    result = cm.run(program, Meddler(cluster, lambda _: held.append(len(cluster.held()))), tile=6)
    assert same_bits(result["X"], expected)
    assert result.stats["forced_syncs"] >= 3
    assert max(held) * 6 * 6 * 8 <= cluster.primary_store_bytes


def test_a_persisted_matrix_outlives_one_of_two_primary_nodes():
    cluster = SimulatedCluster(2, 0)
    kept = cm.asarray(X).persist(cluster, tile=6)
    cluster.kill(["p1"])
    assert same_bits((kept + 0).compute(), X)


@pytest.mark.parametrize("first", ["t0", "p0", "p1"])
@pytest.mark.parametrize("event", slow_except(range(2, 20, 3), 5, 14))
def test_a_persisted_matrix_outlives_one_loss_after_another(event, first):
    cluster = SimulatedCluster(4, 1, losses={event: [first]})
    kept = cm.tanh(cm.asarray(X) @ W).persist(cluster, tile=6)
    for doomed in ([first], ["p2"], ["p3"]):
        cluster.kill(doomed)
        cluster.close()
        np.testing.assert_allclose((kept + 0).compute(), np.tanh(X @ W))


def test_a_damaged_tile_of_a_persisted_matrix_is_read_from_its_second_copy():
    cluster = SimulatedCluster(2, 0)
    kept = cm.asarray(X).persist(cluster, tile=48)
    source = kept.node.op.source
    first, second = (cluster.agents[node].runs[source.run].store for node in source.holders[0, 0])
    first.put(*first.tile_keys(), None, lambda: None)
    assert same_bits((kept + 0).compute(), X)
    second.put(*second.tile_keys(), None, lambda: None)
    for agent in cluster.agents.values():
        agent._memory.spares.shrink_to(0)
    with pytest.raises(cm.CumulonError, match="every copy of a tile of a persisted matrix"):
        (kept + 0).compute()


def test_losing_the_only_primary_node_late_in_a_loop_takes_constant_space():
    program, _, expected = row_by_row(300, tasks=2)
    cm.run(program, calm := SimulatedCluster(1, 1), tile=24)
    cluster, held = SimulatedCluster(1, 1, losses={calm.events * 9 // 10: ["p0"]}), []
    meddler = Meddler(cluster, lambda _: held.append(len({key.matrix for key in cluster.held()})))
    result = cm.run(program, meddler, tile=24)
    np.testing.assert_allclose(result["X"], expected)
    assert result.stats["tiles_recomputed"] > 200
    assert max(held) < 3 * MAX_UNSYNCED_JOBS


def test_nodes_added_before_a_run_share_its_work():
    A = cm.random.normal(size=(1500, 1500), seed=0)
    with cm.LocalCluster(primary=1, threads=1) as cluster:
        cluster.add(transient=1)
        assert cm.run(cm.Program(Y=A @ A @ A), cluster).stats["flops_on_transient"] > 0


def test_without_a_primary_node_a_transient_one_takes_its_place():
    program, plan, expected = row_by_row(5)
    result = cm.run(program, SimulatedCluster(1, 2, losses={12: ["p0"]}), plan=plan)
    assert same_bits(result["X"], expected)


def test_a_task_is_never_blamed_for_six_nodes_that_die_under_it():
    program, plan, expected = row_by_row(12, tasks=2)
    killed = []
    with cm.LocalCluster(primary=1, transient=1, threads=1) as cluster:
        primary = cluster.nodes[0].address

        def kill_and_replace(command):
            if jobs_in(command) and command.node not in (primary, *killed) and len(killed) < 6:
                killed.append(command.node)
                kill(cluster, command.node)
                cluster.add(transient=1)

        result = cm.run(program, Meddler(cluster, kill_and_replace), plan=plan)
    assert same_bits(result["X"], expected)
    assert (len(killed), result.stats["hits"]) == (6, 6)


@pytest.mark.parametrize("replaced", [True, False])
def test_losing_every_node_needs_one_to_join_and_is_never_a_hang(replaced):
    program, plan, expected = row_by_row(5)
    options = RunOptions(plan, timing=Timing(join_seconds=200 if replaced else 0))
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        doomed = cluster.nodes

        def kill_all(command):
            if jobs_in(command) and doomed:
                while doomed:
                    kill(cluster, doomed.pop().address)
                if replaced:
                    threading.Thread(target=cluster.add, args=[0, 1]).start()

        if replaced:
            assert same_bits(run_with(program, Meddler(cluster, kill_all), options)["X"], expected)
        else:
            with pytest.raises(cm.CumulonError, match="every node was lost, and none joined"):
                run_with(program, Meddler(cluster, kill_all), options)


def test_a_node_killed_while_an_input_is_sent_to_it():
    large = rng.normal(size=(3000, 1000))
    with cm.LocalCluster(primary=2, transient=0) as cluster:
        victim, loads = cluster.nodes[1].address, []

        def kill_at_second_upload(command):
            if isinstance(command.work, Load) and command.node == victim:
                loads.append(command)
                if len(loads) == 2:
                    kill(cluster, victim)

        lazy = cm.asarray(large) - cm.asarray(2 * large)
        result = cm.run(cm.Program(Y=lazy), Meddler(cluster, kill_at_second_upload), tile=500)
    assert same_bits(result["Y"], -large)
    assert result.stats["hits"] == 1


def test_a_frozen_node_is_given_up_and_ended():
    program, plan, expected = row_by_row(5)
    with cm.LocalCluster(primary=1, transient=1, frozen_after=3) as cluster:
        victim = cluster.nodes[1]
        process = psutil.Process(victim.pid)

        def freeze(command):
            # From the second job on, the node holds tiles that others need.
            if jobs_in(command) and command.work.piece.output > 2:
                kill(cluster, victim.address, signal.SIGSTOP)

        result = cm.run(program, Meddler(cluster, freeze), plan=plan)
        wait_for_exit(process)
    assert same_bits(result["X"], expected)
