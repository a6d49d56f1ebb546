"""The coordinator on simulated nodes, with real arithmetic."""

from collections import Counter

import numpy as np
import pytest

import cumulon as cm
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.protocol import Compute, Finished, Interrupted, ListTiles, NodeLost
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.kernels.products import Multiplier
from tests.support.helpers import assert_close, hand_plan, random_program, same_bits
from tests.support.marks import seeds
from tests.support.recovery_oracle import Witness
from tests.support.simulated import SimulatedCluster


def random_plan(rng, program, primary, transient):
    syncs = [job.number for job in program.template.jobs if rng.random() < 0.25]
    tile = int(rng.choice([2, 3, 4]))
    return hand_plan(program, tile, lambda _: rng.integers(1, 4, 3), syncs, primary, transient)


def chain(jobs, rows=12, width=4):
    rng = np.random.default_rng(0)
    X, W = cm.asarray(rng.normal(size=(rows, width))), cm.asarray(rng.normal(size=(width, width)))
    for _ in range(jobs):
        X = X @ W
    return cm.Program(X=X, rewrite=False)


@pytest.mark.parametrize("seed", seeds(100, quick=20))
def test_a_hit_anywhere_redoes_exactly_the_deficient_tiles_and_changes_no_bit(seed):
    rng = np.random.default_rng(seed)
    program, expected = random_program(rng, 10)
    shape = int(rng.integers(1, 3)), int(rng.integers(1, 5))
    plan, slots = random_plan(rng, program, *shape), int(rng.integers(1, 3))
    calm_cluster = SimulatedCluster(*shape, slots, seed)
    calm = cm.run(program, calm_cluster, plan=plan)

    victims = [f"t{n}" for n in range(shape[1])]
    losses = {int(rng.integers(calm_cluster.events)): victims}
    cluster = SimulatedCluster(*shape, slots, seed, losses)
    witness = Witness(cluster, lambda _: cluster.held())
    result = cm.run(program, witness, plan=plan)

    for name, array in expected.items():
        assert_close(calm[name], array)
        assert same_bits(result[name], calm[name])
    if witness.held is not None:
        repairs = witness.check_repairs(plan.layout(program.template))
        assert result.stats["hits"] == 1
        assert result.stats["tiles_recomputed"] == len(repairs & witness.finished_before)
        assert result.stats["tiles_written"] == (
            calm.stats["tiles_written"] + result.stats["tiles_recomputed"]
        )


@pytest.mark.parametrize("seed", seeds(60, quick=12))
def test_nodes_of_either_role_may_go_one_by_one_even_during_recovery(seed):
    rng = np.random.default_rng(seed)
    program, _ = random_program(rng, 10)
    plan = random_plan(rng, program, 2, 3)
    calm_cluster = SimulatedCluster(2, 3, seed=seed)
    calm = cm.run(program, calm_cluster, plan=plan)
    moments = rng.integers(calm_cluster.events) + np.cumsum(rng.integers(1, 8, 4)) - 1
    losses = dict(zip(moments, rng.permutation([["t0"], ["t1"], ["t2"], ["p0"]]), strict=True))
    result = cm.run(program, SimulatedCluster(2, 3, seed=seed, losses=losses), plan=plan)
    assert all(same_bits(result[name], calm[name]) for name in calm)


def test_one_plan_gives_the_same_bits_on_any_number_of_nodes():
    rng = np.random.default_rng(1)
    A = cm.asarray(rng.normal(size=(93, 201)))
    program = cm.Program(C=(A @ A.T) @ np.exp(A / 9), rewrite=False)
    plan = hand_plan(program, 37, lambda _: (2, 2, 3))
    results = [
        cm.run(program, cluster, plan=plan)["C"]
        for cluster in (None, SimulatedCluster(1, 2), SimulatedCluster(3, 9, slots=2))
    ]
    assert same_bits(results[0], results[1])
    assert same_bits(results[0], results[2])


def test_a_tile_read_by_many_leaves_the_primary_store_once():
    program = chain(3)
    cluster = SimulatedCluster(1, 5)
    result = cm.run(program, cluster, plan=hand_plan(program, 2, lambda _: (6, 1, 1), transient=5))
    sent = Counter(key for peer, key in cluster.fetches if peer == "p0")
    assert set(sent.values()) == {1}
    assert result.stats["bytes_to_transient"] == len(sent) * 2 * 2 * 8


def test_only_tiles_with_reads_to_come_are_cached_on_the_transient_side():
    program = chain(1)
    plan = hand_plan(program, 4, lambda _: (3, 1, 1))
    cluster = SimulatedCluster(1, 2)
    layout, splitter = plan.layout(program.template), Splitter(program.template, cluster.machine)
    coordinator = Coordinator(layout, cluster.nodes, splitter, CoordinatorConfig())
    commands = coordinator.start()
    while not isinstance(commands[0].work, Compute):
        commands = commands[1:] + coordinator.handle(Finished(commands[0].attempt))
    X, W = 0, 1
    routes = {
        (command.node, matrix): holdings.read(holdings.top, holdings.left).parts[0][1]
        for command in commands
        for matrix, (holdings,) in command.work.piece.reads.items()
    }
    assert routes["t0", X] == routes["t1", X] == (None, "p0")
    assert routes["t0", W] == routes["t1", W] == ("t0", "p0")


def test_a_sync_moves_what_only_the_transient_store_holds_and_shortens_recovery():
    program = chain(6, rows=40)
    stats = {}
    for syncs in ((), (4,)):
        plan = hand_plan(program, 4, lambda _: (10, 1, 1), syncs, transient=9)
        stats[syncs] = cm.run(program, SimulatedCluster(1, 9), plan=plan, hit_at=0.75).stats
    assert (stats[()]["syncs"], stats[4,]["syncs"]) == ([], [4])
    assert stats[4,]["bytes_to_primary"] > stats[()]["bytes_to_primary"]
    assert stats[4,]["tiles_recomputed"] < stats[()]["tiles_recomputed"]


def test_recovery_regroups_many_small_tasks_into_one_for_the_surviving_slot():
    program = chain(2, rows=64)
    plan = hand_plan(program, 4, lambda _: (16, 1, 1), transient=15)
    cluster = SimulatedCluster(1, 15)
    sent = []
    cluster.send = lambda command, send=cluster.send: (sent.append(command.work), send(command))
    cm.run(program, cluster, plan=plan, hit_at=0.5)
    after = sent[max(at for at, work in enumerate(sent) if isinstance(work, ListTiles)) :]
    assert [work.piece.block.size for work in after if isinstance(work, Compute)] == [15, 16]


def test_a_long_chain_on_primary_nodes_takes_constant_space():
    cluster = SimulatedCluster(1, 0)
    held = []
    cluster.send = lambda command, send=cluster.send: (
        held.append(len(cluster.held())),
        send(command),
    )
    cm.run(chain(400), cluster, tile=4)
    assert max(held) <= 1 + 3 * 2


def test_stale_events_are_ignored_and_endless_interruptions_end_the_run():
    program = chain(1)
    layout = hand_plan(program, 12, lambda _: (1, 1, 1)).layout(program.template)
    cluster = SimulatedCluster(1, 0)
    splitter = Splitter(program.template, cluster.machine)
    coordinator = Coordinator(layout, cluster.nodes, splitter, CoordinatorConfig())
    commands = coordinator.start()
    assert coordinator.handle(Finished(999)) == coordinator.handle(NodeLost("stranger")) == []
    with pytest.raises(cm.CumulonError, match="keep failing to get their tiles: no route"):
        for _ in range(50):
            command = commands.pop(0)
            answered = isinstance(command.work, ListTiles)
            event = (
                Finished(command.attempt) if answered else Interrupted(command.attempt, "no route")
            )
            commands += coordinator.handle(event)


def test_kernels_get_aligned_tiles_however_they_arrive(monkeypatch):
    """NumPy copies an unaligned transpose into another layout, and BLAS rounds by layout."""
    seen, add_product = [], Multiplier.add_product

    def watched(self, total, left, right):
        seen.extend(tile.flags.aligned for tile in (left, right))
        return add_product(self, total, left, right)

    monkeypatch.setattr(Multiplier, "add_product", watched)
    program, cluster = chain(2), SimulatedCluster(1, 2)
    cm.run(program, cluster, plan=hand_plan(program, 2, lambda _: (3, 1, 1)))
    assert cluster.fetches
    assert all(seen)
