"""Tiles without entries are never loaded, computed, stored or sent."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import cumulon as cm
from cumulon.runtime.protocol import Collect, Compute, Load, Sync
from cumulon.tiles.formats import limits
from tests.support.helpers import assert_close
from tests.support.marks import slow
from tests.support.simulated import SimulatedCluster
from tests.unit.tiles.loading import dense

TILE = 4
BLOCKS = np.random.default_rng(0).random((6, TILE, TILE)) + 1
# Blocks above the diagonal, so that a transpose or a product has others.
S = sp.csr_array(np.roll(sp.block_diag(BLOCKS).toarray(), TILE, axis=1))
X = np.random.default_rng(1).random((len(BLOCKS) * TILE, 2))


class Counting(SimulatedCluster):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.tiles = {Load: 0, Compute: 0, Sync: 0, Collect: 0}

    def send(self, command):
        match command.work:
            case Load(keys=keys):
                self.tiles[Load] += len(keys)
            case Compute(_, piece):
                self.tiles[Compute] += piece.block.size
            case Sync(reads=keys) | Collect(keys=keys):
                self.tiles[type(command.work)] += len(keys)
        super().send(command)


@pytest.fixture(params=["array", "file"])
def lazy(request, tmp_path, monkeypatch):
    if request.param == "array":
        return cm.asarray(S)
    monkeypatch.setattr(limits, "MAX_HELD_ENTRIES", 0)
    scipy.io.mmwrite(tmp_path / "S.mtx", S)
    return cm.load(tmp_path / "S.mtx")


@pytest.mark.usefixtures("long_jobs")
@pytest.mark.parametrize(
    ("program", "filled"),
    [(lambda A: 2 * A, 6), (lambda A: A + A.T, 12), (lambda A: A * A.T, 0), (lambda A: A @ A, 6)],
)
def test_only_tiles_with_entries_cost_anything(program, filled, lazy):
    cluster = Counting(1, 2)
    found = cm.run(cm.Program(Y=program(lazy)), cluster, tile=TILE)["Y"]
    assert_close(found.toarray(), program(S).toarray())
    assert (cluster.tiles[Load], cluster.tiles[Collect]) == (6, filled)
    assert cluster.tiles[Compute] == filled
    assert all(S[key.row * TILE, key.column * TILE] for _, key in cluster.fetches if not key.matrix)


@pytest.mark.parametrize("store", ["nodes", "bucket"])
@pytest.mark.parametrize("step", [9, slow(1)])
def test_they_are_never_missing_after_a_loss(store, step, lazy, tmp_path):
    G = lazy.T @ lazy + lazy * (X @ cm.asarray(X).T)
    program = cm.Program(G=G, y=G @ X, none=lazy * lazy.T)
    expected = (S.T @ S + S * (X @ X.T)).toarray()
    cm.run(program, whole := SimulatedCluster(2, 1), tile=TILE, store=store)
    for at in range(1, whole.events, step):
        cluster = SimulatedCluster(2, 1, seed=at, losses={at: ["t0", "p1"]})
        saving = {"out": tmp_path / str(at), "format": "npy"} if at % 2 else {}
        result = cm.run(program, cluster, tile=TILE, store=store, **saving)
        for name, values in {"G": expected, "y": expected @ X, "none": 0 * expected}.items():
            assert_close(dense(result[name].compute() if saving else result[name]), values)


@pytest.mark.parametrize("tile", [TILE, 3, 10])
def test_a_persisted_matrix_keeps_none_and_is_read_at_any_tiling(tile, lazy):
    cluster = SimulatedCluster(2, 1)
    kept = (2 * lazy).persist(cluster, tile=TILE)
    assert len({key.at for key in cluster.held()}) == len(BLOCKS)
    assert_close((kept @ X).compute(tile=tile), 2 * S @ X)
    assert_close((kept + kept.T).compute(tile=tile).toarray(), 2 * (S + S.T).toarray())
