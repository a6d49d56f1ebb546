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


def differing(found: Any, expected: Any) -> float:
    return float(np.mean(found != expected))


def compare(G: sparse.csr_array, repeats: int) -> dict[str, Any]:
    gb.ss.config["nthreads"] = CORES
    A, source = gb.io.from_scipy_sparse(G), int(np.diff(G.indptr).argmax())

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


def small_frontier(side: int, n_nodes: int, repeats: int) -> dict[str, Any]:
    """Shortest paths across a square grid, in a graph whose other nodes they never reach."""

    def grid(height: int, width: int) -> Any:
        down, across = (
            sparse.eye_array(n, k=1) + sparse.eye_array(n, k=-1) for n in (height, width)
        )
        return sparse.kronsum(down, across)

    G = sparse.block_diag([grid(side, side), grid(side, n_nodes // side - side)], "csr")
    A = gb.io.from_scipy_sparse(G)
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        program = cm.Program(x=shortest_paths(cm.asarray(G).persist(cluster), 0).distances)
        row = in_turns(
            lambda: graphblas_paths(A, 0), lambda: cm.run(program, cluster)["x"], differing, repeats
        )
    return row | {"iterations": 2 * side - 1}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Medians of five runs in turns. cumulon's include compiling and fetching the result."""
    if quick:
        return compare(rmat(10), 1) | {"grid": small_frontier(4, 100, 1)}
    grids = {f"grid among {n:,}": small_frontier(200, n, 5) for n in (10**6, 4 * 10**6, 16 * 10**6)}
    return compare(rmat(20), 5) | grids


if __name__ == "__main__":
    main()
