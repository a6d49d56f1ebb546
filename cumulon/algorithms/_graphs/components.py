"""Connected components by hooking and pointer jumping, as in Zhang, Azad and Hu's FastSV."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.guards import require_all
from cumulon.algorithms._graphs.arguments import (
    edge_pattern,
    graph_matrix,
    node_ids,
    undirected_sparse_edges,
)
from cumulon.algorithms._graphs.rounds import Rounds, component_rounds
from cumulon.language.building import with_labels
from cumulon.language.functions import concat, matmul, where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.sources import arange, full
from cumulon.language.ufuncs import minimum
from cumulon.plans.rewrites.parts import graph_in_parts

_State = tuple[Matrix, Matrix, Matrix, Matrix]


class ComponentsResult(NamedTuple):
    """The lazy result of `connected_components`.

    Attributes
    ----------
    labels : Matrix
        For each node, the lowest position in its component.
    n_components : Matrix
    ids : Matrix
        The nodes' ids, or their positions if the ids are text, which no matrix can hold.
    n_iter : Matrix
        The number of rounds.

    Examples
    --------
    >>> print(cm.algorithms.connected_components(np.eye(3)).n_components.compute())
    3
    """

    labels: Matrix
    n_components: Matrix
    ids: Matrix
    n_iter: Matrix


def connected_components(G: Any, *, expected_iter: int | None = None) -> ComponentsResult:
    """Find the weakly connected components: those of the graph without its directions.

    Parameters
    ----------
    G : array_like
        The adjacency matrix. In a sparse matrix every stored entry is an edge, even a zero. In a
        dense one, zero, infinity and NaN are no edge.
    expected_iter : int, optional
        The rounds that costs and a deadline assume, such as `n_iter` of an earlier run.

    Returns
    -------
    ComponentsResult

    Examples
    --------
    >>> cm.algorithms.connected_components([[0, 0, 0], [0, 0, 0], [1, 0, 0]]).labels.compute()
    array([0, 1, 0])
    """
    G, labels = graph_matrix(G)
    n_nodes = len(G)
    if not G.node.is_sparse:
        G = where(edge_pattern(G), 0.0, np.inf)
    if in_parts := graph_in_parts(G.node):
        # With the user's positions as pointers, each round would reorder its vectors.
        G = G[in_parts.order][:, in_parts.order]
    roots, n_iter = _lowest_reachable(
        n_nodes,
        lambda values: minimum(
            matmul(G, values, semiring="min_second"), matmul(G.T, values, semiring="min_second")
        ),
        component_rounds(G),
        expected_iter,
    )
    count = (roots == arange(n_nodes)).sum()
    if in_parts:
        lowest = full(n_nodes, n_nodes, np.int64)
        np.minimum.at(lowest, roots, asarray(in_parts.order))
        roots = lowest[roots][asarray(in_parts.places)]
    return ComponentsResult(with_labels(roots, labels), count, node_ids(labels, n_nodes), n_iter)


def bipartition(G: Matrix) -> tuple[Matrix, Matrix]:
    """Each node's side, 0 or 1, and whether all edges but self-loops join the two sides.

    Each node gets a twin, and each edge leads to its end's twin instead. Only a cycle of odd length
    then connects a node with its own.
    """
    n_nodes = len(G)
    if in_parts := graph_in_parts(G.node):
        G = G[in_parts.order][:, in_parts.order]
    edges = undirected_sparse_edges(G)

    def least_neighbor(values: Matrix) -> Matrix:
        halves = values[n_nodes:], values[:n_nodes]
        return concat([matmul(edges.T, half, semiring="min_second") for half in halves])

    roots, _ = _lowest_reachable(2 * n_nodes, least_neighbor, component_rounds(G), None)
    own, twins = roots[:n_nodes], roots[n_nodes:]
    sides = (own > twins).astype(np.int64)
    return sides[asarray(in_parts.places)] if in_parts else sides, (own != twins).all()


def _lowest_reachable(
    n_nodes: int,
    least_neighbor: Callable[[Matrix], Matrix],
    estimated_iter: float,
    expected_iter: int | None,
) -> tuple[Matrix, Matrix]:
    """The lowest position in each node's component, and the number of rounds."""
    dtype = np.int32 if n_nodes < 2**31 - 1 else np.int64
    positions, nothing = arange(n_nodes, dtype=dtype), np.iinfo(dtype).max

    def step(state: _State) -> _State:
        # Each node points at a lower one. `least` is the lowest grandparent among its neighbours.
        parents, grandparents, changed, least = state
        least = minimum(least, least_neighbor(changed))
        hooked = minimum(grandparents, least)
        np.minimum.at(hooked, parents, least)
        jumped = hooked[hooked]
        return hooked, jumped, where(jumped < grandparents, jumped, nothing), least

    halvings = math.ceil(math.log2(n_nodes))
    max_iter = 4 * halvings + 8
    (_, roots, _, _), n_iter, converged = iterate(
        step,
        (positions,) * 4,
        until=lambda _, new: new[2].min() == nothing,
        **Rounds.of(expected_iter, estimated_iter, max_iter)._asdict(),
    )
    problem = f"the search for components did not finish in {max_iter} rounds"
    (roots,) = require_all([roots.astype(np.int64)], converged, problem)
    return roots, n_iter
