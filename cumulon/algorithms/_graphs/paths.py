"""Shortest paths by Bellman and Ford's method, in which only improved distances are passed on."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import boolean
from cumulon.algorithms._common.guards import require, require_all
from cumulon.algorithms._graphs.arguments import edge_pattern, graph_matrix, node_ids
from cumulon.algorithms._graphs.rounds import Rounds, frontier_share, path_rounds
from cumulon.language.building import apply_operator, with_labels
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.routines.values import sparse
from cumulon.language.semantics.labels import Labels, labels_of
from cumulon.language.sources import full
from cumulon.language.ufuncs import minimum
from cumulon.plans.operators.graphs.frontiers import (
    LeastDistance,
    NextFrontier,
    Settle,
    StillRecent,
)
from cumulon.plans.operators.loops import MAX_ITERATIONS
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.sparse import from_entries

ROUNDING_ALLOWANCE = 1 + 1e-6


class ShortestPathsResult(NamedTuple):
    """The lazy result of `shortest_paths`.

    Attributes
    ----------
    distances : Matrix
        A vector for one source, and a row for each of a list. Infinity where there is no path.
    ids : Matrix
        The nodes' ids, or their positions if the ids are text, which no matrix can hold.
    n_iter : Matrix
        The number of iterations: one more than the most edges that a shortest path needs.

    Examples
    --------
    >>> print(cm.algorithms.shortest_paths([[0, 2], [0, 0]], 0).n_iter.compute())
    2
    """

    distances: Matrix
    ids: Matrix
    n_iter: Matrix


class _Search(NamedTuple):
    settled: Matrix
    recent: Matrix
    """Sparse, like the frontier: the distances that have fallen below the settled ones."""
    frontier: Matrix
    """Those that fell in the last iteration."""


def shortest_paths(
    G: Any, sources: Any, unweighted: bool = False, *, expected_iter: int | None = None
) -> ShortestPathsResult:
    """The lengths of the shortest directed paths from some nodes to all others.

    Weights may be negative. The run fails if a source reaches a cycle of negative length.

    Parameters
    ----------
    G : array_like
        G[i, j] is the length of the edge from i to j. In a sparse matrix every stored entry is an
        edge, even a zero. In a dense one, zero and infinity are no edge.
    sources : id or list of ids
        Of `G.row_labels`, or positions if it has none.
    unweighted : bool
        Count the edges instead of adding their weights.
    expected_iter : int, optional
        The iterations that costs and a deadline assume, such as `n_iter` of an earlier run.

    Returns
    -------
    ShortestPathsResult

    Examples
    --------
    >>> cm.algorithms.shortest_paths([[0, 2, 9], [0, 0, 3], [0, 0, 0]], 0).distances.compute()
    array([0., 2., 5.])
    """
    G, labels = graph_matrix(G)
    n_nodes, unweighted = len(G), boolean("unweighted", unweighted)
    wanted = _source_ids(sources)
    shape, columns = (wanted.size, n_nodes), _positions(wanted, labels, n_nodes)
    ones = from_entries(np.ones(wanted.size), np.arange(wanted.size), columns, shape)
    at_source = asarray(ones)
    if not G.node.is_sparse:
        G = sparse(edge_pattern(G) if unweighted else G.astype(float), 1)
    # Only a negative cycle leads below this, and it is found long before the last iteration.
    floor = 0 if unweighted else _least_length(G)
    rounds = Rounds.of(expected_iter, path_rounds(G, unweighted), min(n_nodes, MAX_ITERATIONS))
    advance = NextFrontier(unweighted, frontier_share(rounds.expected_iter, unweighted))

    def step(old: _Search) -> _Search:
        frontier = apply_operator(advance, shape, old.frontier, old.settled, old.recent, G)
        settled = apply_operator(Settle(), shape, old.settled, old.recent, frontier)
        recent = apply_operator(StillRecent(), shape, old.recent, frontier)
        return _Search(settled, recent, frontier)

    def least(frontier: Matrix) -> Matrix:
        return apply_operator(LeastDistance(), (shape[0], 1), frontier, at_source).min()

    def is_over(_: _Search, new: _Search) -> Matrix:
        distance = least(new.frontier)
        return (distance == np.inf) | (distance < floor)

    start = _Search(full(shape, np.inf), zeros := asarray(0 * ones), zeros)
    last, n_iter, _ = iterate(step, start, until=is_over, **rounds._asdict())
    distances = apply_operator(Settle(is_last=True), shape, *last)
    problem = "G has a cycle of negative length that a source reaches"
    if n_nodes > MAX_ITERATIONS:
        problem += f", or a shortest path of {MAX_ITERATIONS:,} edges or more"
    distances, n_iter = require_all([distances, n_iter], least(last.frontier) == np.inf, problem)
    if wanted.ndim:
        distances = with_labels(distances, labels_of(wanted) if labels else None, labels)
    else:
        distances = with_labels(distances[0], labels)
    return ShortestPathsResult(distances, node_ids(labels, n_nodes), n_iter)


def _least_length(G: Matrix) -> Matrix:
    """No path without a cycle is shorter: it enters each node at most once."""
    total = minimum(G.min(axis=0).astype(float), 0).sum()
    problem = "G holds NaN or minus infinity, or its negative weights add up to minus infinity"
    floor = total * ROUNDING_ALLOWANCE
    return require(floor, floor > -np.inf, problem)


def _source_ids(sources: Any) -> Any:
    is_ragged = isinstance(sources, list | tuple) and any(map(np.ndim, sources))
    ids = np.asarray([] if is_ragged else sources)
    is_hashable = ids.dtype != object or all(isinstance(each, Hashable) for each in ids.flat)
    if ids.ndim > 1 or not ids.size or ids.dtype.kind == "b" or not is_hashable:
        raise BadValueError(f"{user_line()}: sources must be an id, or a list of one or more")
    return ids


def _positions(sources: Any, labels: Labels | None, n_nodes: int) -> Any:
    ids = sources.reshape(-1).tolist()
    if labels:
        is_text = labels.ids.dtype.kind not in "iuf"
        alike = [each for each in ids if isinstance(each, str) == is_text]
        found = np.flatnonzero(np.isin(labels.ids, np.array(alike)))
        places = dict(zip(labels.ids[found].tolist(), found.tolist(), strict=True))
    else:
        places = {each: each for each in ids if isinstance(each, int) and 0 <= each < n_nodes}
    if missing := [each for each in ids if each not in places]:
        hint = "" if labels else f", whose nodes are the positions 0 to {n_nodes - 1:,}"
        raise BadValueError(f"{user_line()}: the source {missing[0]!r} is no node of G{hint}")
    return np.array([places[each] for each in ids])
