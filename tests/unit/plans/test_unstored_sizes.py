"""A matrix that is never stored may have any number of tiles, and a sparse one long tiles."""

import json
import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_array

import cumulon as cm
from cumulon.language.graph_json import from_graph, to_graph
from cumulon.language.routines import values
from cumulon.plans.physical import pieces
from cumulon.plans.physical.lineage import lineage
from cumulon.plans.physical.tilings import MAX_TILES, candidate_tilings
from tests.support.helpers import same_bits
from tests.support.simulator import Fault, Simulator
from tests.support.textbook.analysis import near_duplicates
from tests.support.textbook.learning import nearest_neighbours

NEAR_DUPLICATES = """
import numpy as np
import cumulon as cm

E = cm.placeholder((10_000_000, 768), dtype=np.float32)
unit = E / np.linalg.norm(E, axis=1, keepdims=True)
S = unit @ unit.T
program = cm.Program(pairs=cm.sparse(np.where(np.triu(S, 1) > 0.9, S, 0), density=1e-7))
"""


def program_of(results):
    return cm.Program(**{f"Y{number}": result for number, result in enumerate(results)})


@pytest.mark.parametrize(
    "search",
    [
        lambda X: cm.algorithms.nearest_neighbors(X, 10),
        lambda X: cm.algorithms.nearest_neighbors(X, 10, metric="cosine"),
        lambda X: nearest_neighbours(X, cm.placeholder(len(X)), 10),
    ],
)
def test_the_ten_neighbours_of_two_million_rows_cost_one_product(search):
    X = cm.placeholder((2_000_000, 768), dtype=np.float32)
    program = program_of(search(X))
    assert 1 <= program.template.flops / (2 * X.size * len(X)) < 1.01
    assert max(matrix.nbytes for matrix in program.template.matrices) == X.node.nbytes
    assert " PFLOP, split for" in cm.explain(program, machine="m7i.4xlarge", transient=15)


def test_near_duplicates_among_ten_million_rows_are_planned(cli, tmp_path):
    (path := tmp_path / "duplicates.py").write_text(NEAR_DUPLICATES)
    flags = "--machine m7i.4xlarge --primary 64 --max-transient 1 --simulations 100 --json"
    result = cli("plan", path, *flags.split())
    assert result.status == 0, result.err
    assert json.loads(result.out)["recommendation"]["expected_cost"] > 0


def test_lineage_makes_no_mask_of_a_grid_that_is_not_stored():
    X = cm.placeholder((10**8, 64))
    template = cm.Program(best=cm.topk(X[:, 1:] @ X[:, :-1].T, 5)[1]).template
    tiling, job = candidate_tilings(template, 2)[0], max(template.jobs, key=lambda job: job.flops)
    assert tiling.count(len(X)) ** 2 > 500 * MAX_TILES
    wanted = np.zeros((4, *tiling.grid(job.shape).counts), bool)
    wanted[0, 0, -1] = True
    tracemalloc.start()
    needed, (_, peak_bytes) = lineage(job, tiling, wanted), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10**7
    assert np.flatnonzero(sum(needed.values())).tolist() == [
        *range(tiling.count(len(X)) // 4),
        tiling.count(len(X)) - 1,
    ]


def test_a_stored_matrix_of_too_many_tiles_is_still_refused():
    X = cm.placeholder((10**7, 64))
    with pytest.raises(MemoryError, match="the limit is 1,000,000"):
        cm.explain(cm.Program(order=cm.argsort(X @ X.T)))


@pytest.mark.parametrize("wrap", [np.array, csr_array])
def test_a_long_sparse_tile_is_made_in_pieces_through_a_hit(wrap, monkeypatch, long_jobs):
    monkeypatch.setattr(pieces, "PIECE_EDGE", 4)
    pieces.tiling_of_pieces.cache_clear()
    rng = np.random.default_rng(0)
    A, B = rng.integers(-2, 3, (23, 5)).astype(float), rng.integers(-2, 3, (26, 5)).astype(float)

    def thresholded(A, B):
        S = A @ B[1:].T + np.arange(25)
        return np.where(np.triu(S, 1) > 20, S, 0)

    program = cm.Program(S=cm.sparse(thresholded(cm.asarray(wrap(A)), cm.asarray(B))))
    sent = from_graph(json.loads(json.dumps(to_graph(program))), None)
    result = cm.run(sent, Simulator(1, 2, seed=0, faults={3: [Fault("kill", "t0")]}), tile=10)
    pieces.tiling_of_pieces.cache_clear()
    assert result.stats["hits"] == 1
    assert same_bits(result["S"].toarray(), thresholded(A, B))
    assert result["S"].nnz == np.count_nonzero(thresholded(A, B))


def test_a_density_is_only_an_estimate():
    X = np.array([[1, np.nan], [-0.0, 3]])
    np.testing.assert_equal(cm.sparse(X, density=0).compute().toarray(), X)
    assert cm.sparse(cm.placeholder((10**6, 10**5))).node.density == 1e-4
    with pytest.raises(ValueError, match="density must be from 0 to 1"):
        cm.sparse(X, density=2)


def test_nonzero_of_a_large_mask_keeps_only_its_entries(monkeypatch):
    monkeypatch.setattr(values, "MAX_DENSE_MASK", 100)
    E = np.random.default_rng(0).normal(size=(40, 3))
    found, expected = near_duplicates(cm.asarray(E)), near_duplicates(E)
    np.testing.assert_equal(found[:2], expected[:2])
    np.testing.assert_allclose(found[2].compute(), expected[2])
