"""Tiles get the memory that tasks do not need: in the model, in the disks and on the nodes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cumulon as cm
from cumulon.optimizer.catalog.aws import aws_offer
from cumulon.optimizer.catalog.estimates import estimated_machine
from cumulon.optimizer.model.timing import build_workload
from cumulon.plans.disks import USUAL_DISK_GB
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.memory import working_bytes
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime import host
from cumulon.runtime.backends.in_process import InProcessCluster
from cumulon.runtime.host import local_machine
from cumulon.runtime.protocol import Command, FreeTiles
from cumulon.runtime.worker.agent import NodeAgent
from cumulon.tiles.store.tile_store import TileKey, TileMemory, TileStore
from tests.support.helpers import assert_close

GIB = 2**30
TILE = np.ones((10, 10))
KEYS = [TileKey(0, 0, row, 0) for row in range(10)]


def on_one_node(program, machine, store="nodes"):
    splitter = Splitter(program.template, machine, False, None, StorePolicy(store=store), True)
    return build_workload(splitter, ClusterSize(1, 0))


@pytest.mark.parametrize(
    ("shape", "rank", "store"),
    [
        ((250_000_000, 1000), 10, "bucket"),
        pytest.param((25_000_000, 10_000), 50, "nodes", marks=pytest.mark.slow),
        pytest.param((25_000_000, 10_000), 10, "bucket", marks=pytest.mark.slow),
        pytest.param((2_500_000, 100_000), 50, "bucket", marks=pytest.mark.slow),
    ],
)
def test_a_pca_of_2_tb_is_priced_near_its_flops_and_one_read(shape, rank, store):
    machine = aws_offer("us-east-1").machines["x2idn.32xlarge"]
    program = cm.Program(V=cm.algorithms.pca(cm.placeholder(shape), rank, random_state=0)[0])
    flops = sum(job.flops * job.runs for job in program.template.jobs)
    least = flops / machine.flops_per_second + 2e12 / machine.bucket_speed.node_bytes_per_second
    assert least < 3600 * on_one_node(program, machine, store).unsynced_hours < 2 * least


def test_a_disk_is_rented_only_for_what_the_memory_cannot_hold():
    machine = estimated_machine("large", "", (1, None), (16, 1024 * GIB))

    def disk_gb(gib):
        X = cm.placeholder((gib * 2**17, 1024))
        return on_one_node(cm.Program(y=X.T @ cm.tanh(X.sum(axis=1))), machine).disk_gb

    assert disk_gb(600) == USUAL_DISK_GB
    assert 3000 - 1024 < disk_gb(2000) < 3000 - 900


def test_a_sparse_task_is_given_all_that_it_may_grow_to():
    machine = local_machine(1, 64 * GIB)
    S, D = cm.placeholder((5000, 5000), 1e-3), cm.placeholder((5000, 5000))
    sparse, dense = (on_one_node(cm.Program(Y=A @ A), machine).layout for A in (S, D))
    assert working_bytes(sparse, machine) > machine.task_memory_bytes
    assert working_bytes(dense, machine) < machine.task_memory_bytes / 10


def test_nodes_leave_room_for_whatever_shares_their_computer(monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 16 * GIB)

    def most_gib(machine):
        return (machine.tile_memory_bytes(0) + host.PROCESS_BYTES) / GIB

    assert most_gib(host.node_machine(ClusterSize(1, 0))) < 8
    assert 7 < most_gib(host.node_machine(ClusterSize(1, 0), memory_limit="8GiB")) < 8
    assert most_gib(host.node_machine(ClusterSize(2, 0), memory_limit="8GiB")) < 7
    assert 13 < most_gib(host.worker_machine(4, 16 * GIB)) < 14
    assert most_gib(host.worker_machine(4, 10 * GIB, usable_share=0.8)) < 8


def test_each_run_on_a_node_takes_its_room_from_the_tiles_of_all(tmp_path):
    memory = TileMemory(lambda reserved: 10 * TILE.nbytes - reserved, str(tmp_path))
    agent = NodeAgent("node", None, memory)
    kept = agent.tiles_of("persisted").store
    for key in KEYS:
        kept.put(key, TILE * key.row)

    def spilled_after(run, tiles):
        agent.perform(run, Command("node", 0, FreeTiles(), working_bytes=tiles * TILE.nbytes))
        return sum(map(kept.is_on_disk, KEYS))

    assert [spilled_after(*each) for each in [("a", 2), ("a", 2), ("b", 3)]] == [2, 2, 5]
    agent.release("a")
    # A command that comes too late reserves nothing.
    spilled_after("a", 2)
    assert memory.memory_bytes == 7 * TILE.nbytes
    assert all(kept.get(key)[0, 0] == key.row for key in KEYS)


def test_a_spent_tile_makes_way_without_a_spill_and_can_be_read_again():
    store = TileStore(memory := TileMemory(10 * TILE.nbytes))
    for key in KEYS:
        store.put(key, TILE * key.row, read_source=lambda key=key: TILE * key.row)
    store.spent.add(0)
    for key in reversed(KEYS):
        assert not store.is_on_disk(key)
        store.put(key._replace(matrix=1), store.get(key) + 1)
    assert not memory.has_spilled
    assert all(store.is_on_disk(key) and store.get(key)[0, 0] == key.row for key in KEYS)


def test_centring_a_file_needs_room_for_one_copy(tmp_path):
    array = np.random.default_rng(0).normal(size=(4000, 50))
    columns = {str(at): column for at, column in enumerate(array.T)}
    pq.write_table(pa.table(columns), tmp_path / "X.parquet", row_group_size=200)
    X = cm.load(tmp_path / "X.parquet")
    cluster, centred = InProcessCluster(), X - X.mean(axis=0)
    cluster._agent._memory = memory = TileMemory(1.4 * array.nbytes)
    program = cm.Program(y=centred.T @ cm.tanh(centred.sum(axis=1) + centred.max()))
    found, expected = cm.run(program, cluster, tile=200), array - array.mean(axis=0)
    assert_close(found["y"], expected.T @ np.tanh(expected.sum(axis=1) + expected.max()))
    assert not memory.has_spilled
    assert found.stats["bytes_from_store"] < 1.5 * (tmp_path / "X.parquet").stat().st_size
