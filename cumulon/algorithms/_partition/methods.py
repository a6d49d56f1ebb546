"""The partitioners. Each gives every vertex the number of its part.

METIS and FENNEL halve the graph again and again, and number the parts in that order. So a half or
a quarter of the parts is as good as if the graph had been cut into only two or four.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
from scipy.sparse import csr_array

from cumulon.algorithms._partition import edges as edge_batches
from cumulon.algorithms._partition.edges import Edges
from cumulon.language.origins import user_line
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.formats.graph_parts.buckets import Buckets
from cumulon.tiles.grid import Tile
from cumulon.tiles.units import format_bytes

METIS_BYTES = 200
"""About the most memory that it takes for an edge."""
METIS_IMBALANCE_PER_MILLE = 10
"""In each halving."""
FENNEL_PASSES = 3
FENNEL_EXPONENT, FENNEL_SLACK_RATIO = 1.5, 1.1
"""The paper's gamma and nu."""
STEPS_A_PART, LEAST_STEPS = 32, 256
"""The vertices of one step are placed at once, blind to each other. So it must be a small share
of a part."""
MAX_STEP_CELLS = 2**20


def by_hash(edges: Edges, n_parts: int) -> Tile:
    """SplitMix64's mixing, so that no pattern in the positions crowds a part."""
    mixed = np.arange(edges.n_vertices, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> shift) * np.uint64(factor)
    return ((mixed ^ mixed >> 31) % n_parts).astype(np.int16)


def by_metis(edges: Edges, n_parts: int, by_halves: bool = True) -> Tile:
    import pymetis

    if (needed := METIS_BYTES * edges.count) > (memory := psutil.virtual_memory().total):
        raise TooLargeError(
            f"{user_line()}: METIS needs about {format_bytes(needed)} for {edges.count:,} edges, "
            f'and this computer has {format_bytes(memory)}. Use method="fennel"'
        )
    pairs = [(np.empty(0, np.int32),) * 2, *edges.both_ways()]
    ends = [np.concat(side) for side in zip(*pairs, strict=True)]
    del pairs
    graph = _neighbors(ends.pop(0), ends.pop(), (edges.n_vertices, edges.n_vertices))
    # Given any other integers, it would copy them one by one.
    starts, neighbors, counts, weights = (
        array.astype(pymetis.zero_copy_dtype())
        for array in (graph.indptr, graph.indices, graph.data, _work(graph.sum(axis=1), n_parts))
    )
    del graph
    options = pymetis.Options(seed=0, ufactor=METIS_IMBALANCE_PER_MILLE if by_halves else -1)
    given: dict[str, Any] = {"vweights": weights, "eweights": counts, "options": options}
    adjacency = pymetis.CSRAdjacency(starts, neighbors)
    found = pymetis.part_graph(n_parts, adjacency, recursive=by_halves, **given)
    return np.asarray(found.vertex_part, np.int16)


def by_fennel(edges: Edges, n_parts: int, by_halves: bool = True) -> Tile:
    """It holds a few numbers for each vertex, and one batch of edges. The rest waits on disk.

    Each vertex goes where most of its neighbours are, less a penalty for full parts. Later passes
    also see where the pass before has put the vertices that are still to come.
    """
    length, degrees = edges.n_vertices, np.zeros(edges.n_vertices, np.int64)
    for vertices, _ in edges.both_ways():
        np.add.at(degrees, vertices, 1)
    work = _work(degrees, n_parts)
    work = work / work.mean()
    step = min(length / max(STEPS_A_PART * n_parts, LEAST_STEPS), MAX_STEP_CELLS / n_parts)
    penalty = FENNEL_EXPONENT * max(degrees.mean() / 2, 1 / length)
    cuts = _cuts_by_weight(degrees + 1, edge_batches.BATCH_ENTRIES)
    # The number after the last part stands for none yet.
    part_of = np.full(length, n_parts, np.int16)
    with closing(Buckets(len(cuts) - 1, [np.dtype(np.int32)] * 2)) as buckets:
        for vertices, neighbors in edges.both_ways():
            buckets.add(np.searchsorted(cuts, vertices, "right") - 1, vertices, neighbors)
        for _ in range(FENNEL_PASSES):
            fill = np.zeros(n_parts)
            for at, rows, neighbors, counts in _steps(buckets, cuts, work, step):
                places = rows * (n_parts + 1) + part_of[neighbors]
                near = np.bincount(places, counts, len(work[at]) * (n_parts + 1))
                near = near.reshape(-1, n_parts + 1)[:, :-1]
                part_of[at] = _chosen(near, penalty * work[at], fill, 2 if by_halves else n_parts)
                fill += np.bincount(part_of[at], work[at], n_parts) * (n_parts / length)
    return part_of


METHODS = {"metis": by_metis, "fennel": by_fennel, "hash": by_hash}


def _neighbors(vertices: Tile, neighbors: Tile, shape: tuple[int, int]) -> Any:
    """With the number of edges that join each pair."""
    return csr_array((np.ones(len(vertices), np.int32), (vertices, neighbors)), shape)


def _work(degrees: Tile, n_parts: int) -> Tile:
    """What the parts share evenly. Half of it is edges and half vertices, so that no part has over
    twice its share of either. A hub counts for less than a part, or others would stay empty."""
    work = degrees + max(round(degrees.mean()), 1)
    capped: Tile = np.minimum(work, max(work.sum() // (4 * n_parts), 1))
    return capped


def _cuts_by_weight(weights: Tile, each: float) -> list[int]:
    before = np.cumsum(weights) - weights
    return [0, *(np.flatnonzero(np.diff(before // each)) + 1).tolist(), len(weights)]


def _steps(
    buckets: Buckets, cuts: list[int], work: Tile, step: float
) -> Iterator[tuple[slice, Tile, Tile, Tile]]:
    """Some vertices, and for each of their edges its row among them, neighbour and count."""
    for number, (first, last) in enumerate(pairwise(cuts)):
        vertices, neighbors = buckets.read(number)
        graph = _neighbors(vertices - first, neighbors, (last - first, cuts[-1]))
        for start, stop in pairwise(_cuts_by_weight(work[first:last], step)):
            rows = np.arange(stop - start).repeat(np.diff(graph.indptr[start : stop + 1]))
            own = slice(graph.indptr[start], graph.indptr[stop])
            yield slice(first + start, first + stop), rows, graph.indices[own], graph.data[own]


def _chosen(near: Tile, penalties: Tile, fill: Tile, branches: int) -> Tile:
    """The part of each vertex, given its neighbours in each part and how full those are. It takes
    the best of so many ranges of parts, then the best range within that, and so on."""
    count, n_parts = near.shape
    near_before, fill_before = np.zeros((count, n_parts + 1)), np.append(0, fill.cumsum())
    near.cumsum(axis=1, out=near_before[:, 1:])
    rows, low, width = np.arange(count), np.zeros(count, np.intp), np.full(count, n_parts)
    while width.max() > 1:
        ends = low[:, None] + width[:, None] * np.arange(branches + 1) // branches
        widths = np.diff(ends)
        fills = np.diff(fill_before[ends]) / np.maximum(widths, 1)
        scores = np.diff(near_before[rows[:, None], ends])
        scores -= penalties[:, None] * fills ** (FENNEL_EXPONENT - 1)
        # If all are full, the least full is taken.
        scores = np.where(fills > FENNEL_SLACK_RATIO, -1e300 * fills, scores)
        best = np.where(widths > 0, scores, -np.inf).argmax(axis=1)
        low, width = ends[rows, best], widths[rows, best]
    return low
