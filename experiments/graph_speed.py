"""Shortest paths and components of an R-MAT graph, beside python-graphblas and SciPy's csgraph."""

import statistics
import timeit
from typing import Any

import graphblas as gb
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

import cumulon as cm
from cumulon.algorithms import connected_components, shortest_paths
from experiments._support.common import experiment
from experiments._support.in_turns import in_turns

CORES, EDGES_PER_NODE = 2, 16


def rmat(scale: int) -> sparse.csr_array:
    """Graph500's: quadrants of 57, 19, 19 and 5 percent, shuffled ids, uniform weights."""
    rng, n = np.random.default_rng(0), 2**scale
    rows, columns = np.zeros((2, EDGES_PER_NODE * n), np.int32)
    for _ in range(scale):
        drawn = rng.integers(0, 100, len(rows), np.uint8)
        rows = 2 * rows + (drawn >= 76)
        columns = 2 * columns + (((drawn >= 57) & (drawn < 76)) | (drawn >= 95))
    ids = rng.permutation(n).astype(np.int32)
    return sparse.csr_array((rng.random(len(rows)), (ids[rows], ids[columns])), (n, n))


def graphblas_paths(A: Any, source: int) -> Any:
    """Bellman and Ford's method, with a sparse frontier."""
    distances = gb.Vector.from_scalar(np.inf, A.nrows)
    distances[source] = 0
    frontier = gb.Vector.from_coo([source], [0.0], size=A.nrows)
    while frontier.nvals:
        frontier << gb.semiring.min_plus(frontier @ A)
        improved = gb.binary.lt(frontier & distances).new()
        frontier(improved.V, replace=True) << frontier
        distances(gb.binary.min) << frontier
    return distances.to_dense()


def graphblas_components(A: Any) -> Any:
    """FastSV along both directions of each edge. GraphBLAS has no scatter with repeated positions,
    so NumPy does the steps on vectors."""
    parents = np.arange(A.nrows, dtype=np.int32)
    grandparents, changed = parents, np.ones(A.nrows, bool)
    least, min_second = gb.Vector.from_dense(parents), gb.semiring.min_second[np.int32]
    while changed.any():
        # With a sparse vector in place of a bitmap, it takes twice as long.
        news = gb.Vector.ss.import_bitmap(bitmap=changed, values=grandparents)
        least(gb.binary.min) << min_second(A @ news)
        least(gb.binary.min) << min_second(A.T @ news)
        lowest = least.to_dense()
        hooked = np.minimum(grandparents, lowest)
        np.minimum.at(hooked, parents, lowest)
        parents, jumped = hooked, hooked[hooked]
        changed, grandparents = jumped < grandparents, jumped
    return grandparents


def compare(G: sparse.csr_array, repeats: int) -> dict[str, Any]:
    gb.ss.config["nthreads"] = CORES
    A, source = gb.io.from_scipy_sparse(G), int(np.diff(G.indptr).argmax())

    def differing(found: Any, expected: Any) -> float:
        return float(np.mean(found != expected))

    with cm.LocalCluster(primary=1, transient=1) as cluster:
        lazy = cm.asarray(G).persist(cluster)
        paths = in_turns(
            lambda: graphblas_paths(A, source),
            lambda: cm.run(cm.Program(x=shortest_paths(lazy, source).distances), cluster)["x"],
            differing,
            repeats,
        )
        components = in_turns(
            lambda: graphblas_components(A),
            lambda: cm.run(cm.Program(x=connected_components(lazy).labels), cluster)["x"],
            differing,
            repeats,
        )
    for row, by_scipy in (
        (paths, lambda: csgraph.dijkstra(G, indices=[source])),
        (components, lambda: csgraph.connected_components(G, connection="weak")),
    ):
        row["csgraph_seconds"] = statistics.median(timeit.repeat(by_scipy, number=1, repeat=3))
    return {"nodes": G.shape[0], "edges": G.nnz, "shortest_paths": paths, "components": components}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Medians of five runs in turns. cumulon's include compiling and fetching the result."""
    return compare(rmat(10), 1) if quick else compare(rmat(20), 5)


if __name__ == "__main__":
    main()
