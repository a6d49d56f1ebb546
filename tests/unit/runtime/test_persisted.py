"""A persisted matrix is not copied by its runs, and transient nodes keep what they got of it."""

import numpy as np
import pytest
import scipy.sparse

import cumulon as cm
from cumulon.runtime.protocol import Compute, Load, LoadPersisted
from cumulon.tiles.grid import Grid
from cumulon.tiles.store.tile_store import TileKey, TileMemory, TileStore
from tests.support.helpers import same_bits
from tests.support.simulated import SimulatedCluster

X = np.random.default_rng(0).normal(size=(48, 24))
TILE, GRID = np.ones((10, 10)), Grid((0, 10), (0, 10))


class Watched(SimulatedCluster):
    def on_send(self, command):
        pass

    def send(self, command):
        self.on_send(command)
        super().send(command)


def row_sums(kept, cluster, tile=12):
    return cm.run(cm.Program(y=cm.tanh(kept).sum(axis=1)), cluster, tile=tile)


def spare_bytes(cluster):
    return {node: agent._memory.spares.nbytes for node, agent in cluster.agents.items()}


@pytest.mark.parametrize("transient", [1, 3])
@pytest.mark.parametrize("tile", [12, 8])
@pytest.mark.parametrize(
    "data", [X, scipy.sparse.csr_array(X * (X > 1.5))], ids=["dense", "sparse"]
)
def test_a_second_run_moves_none_of_the_matrix(data, tile, transient):
    cluster = SimulatedCluster(1, transient)
    kept = cm.asarray(data).persist(cluster, tile=12)
    first, second = (row_sums(kept, cluster, tile) for _ in range(2))
    assert first.stats["bytes_to_transient"] > 0
    assert second.stats["bytes_to_transient"] == 0 < second.stats["flops_on_transient"]
    assert same_bits(first["y"], second["y"])
    kept.unpersist()
    assert not any(spare_bytes(cluster).values())


def test_what_transient_nodes_computed_of_it_stays_there_as_a_spare_copy():
    cluster = SimulatedCluster(1, 1)
    kept = cm.tanh(X).persist(cluster, tile=12)
    assert spare_bytes(cluster)["t0"] == X.nbytes / 2
    assert not cluster.agents["t0"].runs[kept.node.op.source.run].store.tile_keys()
    assert row_sums(kept, cluster).stats["bytes_to_transient"] == 0


def test_a_run_takes_up_all_inputs_with_one_command_a_node_and_no_memory():
    cluster, loads, held = Watched(1, 1), [], []
    a, b = (cm.asarray(each).persist(cluster, tile=12) for each in (X, 2 * X))

    def look(command):
        if isinstance(command.work, Load | LoadPersisted):
            loads.append(command.node)
        elif isinstance(command.work, Compute):
            held.append(cluster.agents["p0"]._memory._held_bytes)

    cluster.on_send = look
    assert same_bits((a - b).compute(tile=12), -X)
    assert sorted(loads) == ["p0", "t0"]
    assert held[0] == 2 * X.nbytes


def test_a_spare_copy_that_goes_during_a_run_is_fetched_again():
    cluster = Watched(1, 2)

    def evict(command):
        if isinstance(command.work, Compute):
            cluster.agents[command.node]._memory.spares.shrink_to(0)

    cluster.on_send = evict
    kept = cm.asarray(X).persist(cluster, tile=12)
    for _ in range(3):
        result = row_sums(kept, cluster)
        np.testing.assert_allclose(result["y"], np.tanh(X).sum(axis=1))
        assert result.stats["bytes_to_transient"] > 0 == result.stats["tiles_recomputed"]


def test_spare_copies_go_before_any_tile_spills():
    store = TileStore(memory := TileMemory(4 * TILE.nbytes))
    old, new = store.spares[0], store.spares[1] = [memory.spares.open(run, GRID) for run in "ab"]
    for matrix, row in [(0, 0), (0, 1), *((1, row) for row in range(6))]:
        store.keep_spare(TileKey(matrix, 0, row, 0), TILE)
    assert (list(old.tiles), list(new.tiles)) == ([], [(row, 0) for row in range(4)])
    for row in range(4):
        store.put(TileKey(2, 0, row, 0), TILE)
    assert memory.spares.nbytes == 0
    assert not memory.has_spilled


def test_a_run_keeps_its_input_when_that_is_unpersisted(tmp_path):
    memory, key = TileMemory(0, str(tmp_path)), TileKey(0, 0, 0, 0)
    durable, run = TileStore(memory), TileStore(memory)
    run.spares[0] = memory.spares.open("durable", GRID)
    durable.put(key, TILE)
    assert run.share(key, durable, key)
    durable.drop([0])
    memory.spares.free("durable")
    assert same_bits(run.get(key), TILE)
    run.drop([0])
    assert not list(tmp_path.rglob("*.arrow"))


def test_the_larger_of_two_matrices_keeps_its_cuts():
    cluster = SimulatedCluster(1, 0)
    large, small = (
        cm.asarray(X).persist(cluster, tile=12),
        cm.ones((48, 1)).persist(cluster, tile=5),
    )
    for result in (large * small, small * large):
        assert same_bits(result.compute(), X)
    assert spare_bytes(cluster) == {"p0": 48 * 8}
