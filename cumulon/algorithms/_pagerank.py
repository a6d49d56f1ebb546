"""PageRank by power iteration."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import (
    data_matrix,
    expected_iterations,
    iteration_limit,
    non_negative,
    vector,
)
from cumulon.algorithms._common.centring import EPSILON
from cumulon.algorithms._common.guards import require, require_converged
from cumulon.algorithms._graphs.arguments import graph_matrix, node_ids
from cumulon.language.building import with_labels
from cumulon.language.functions import concat, where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import Labels, known, labels_of, match
from cumulon.language.sources import full, zeros
from cumulon.language.ufuncs import isfinite
from cumulon.plans.operators.loops import MAX_ITERATIONS
from cumulon.tiles.errors import BadValueError

MIN_MAX_ITER = 100
UNDAMPED_MAX_ITER = 10_000
"""With alpha=1, no number of iterations is sure to be enough."""
USUAL_ALPHA = 0.85
TINY_TOTAL, TINY_UNIT = 1e-300, 2.0**60
"""If a vertex's weights add up to less, all count in this unit, so that no inverse overflows."""


class PageRankResult(NamedTuple):
    """The lazy result of `pagerank`.

    Attributes
    ----------
    scores : Matrix
        The score of each vertex. They add up to 1.
    ids : Matrix
        The vertices' ids, or their positions if the ids are text, which no matrix can hold.
    n_iter, converged : Matrix
        The number of iterations, and whether they met the tolerance.

    Examples
    --------
    >>> cm.algorithms.pagerank(np.ones((2, 2)), nodelist=[7, 9]).ids.compute()
    array([7, 9])
    """

    scores: Matrix
    ids: Matrix
    n_iter: Matrix
    converged: Matrix


def pagerank(
    G: Any,
    alpha: float = 0.85,
    personalization: Any = None,
    max_iter: int | None = None,
    tol: float = 1e-6,
    nstart: Any = None,
    weight: str | None = "weight",
    dangling: Any = None,
    *,
    nodelist: Any = None,
    expected_iter: int | None = None,
) -> PageRankResult:
    """Score the vertices of a directed graph, as NetworkX's `pagerank` does.

    Parameters
    ----------
    G : array_like
        G[i, j] is the weight of the edge from i to j. It may be lazy or sparse.
    alpha : float
        The probability of following an edge instead of restarting.
    personalization, nstart, dangling : array_like, dict or pandas.Series, optional
        Weights by position or by id: of the restarts, of the first scores, and of where a
        vertex without outgoing edges passes its score.
    max_iter : int, optional
        For `alpha` below 1, the default is enough for any graph.
    tol : float
        It stops once the changes of all scores add up to less than this, or to less still for
        an `alpha` above 0.85, so that the scores are as accurate.
    weight : str or None
        None gives every edge the weight 1.
    nodelist : array_like, optional
        The vertices' ids; by default `G.row_labels`, or else positions.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default the worst case.

    Returns
    -------
    PageRankResult

    Examples
    --------
    >>> cm.algorithms.pagerank([[0, 1], [0, 0]]).scores.compute().round(2)
    array([0.35, 0.65])
    """
    G, own_labels = graph_matrix(G)
    edges, _ = data_matrix("G", G != 0 if weight is None else G)
    n_vertices = len(edges)
    labels = _vertex_labels(own_labels, nodelist, n_vertices)
    alpha, tol = non_negative("alpha", alpha, 1), non_negative("tol", tol)
    tol = _max_change(alpha, tol)
    enough = _enough_iterations(alpha, tol)
    max_iter, must_converge = iteration_limit(max_iter, max(enough, MIN_MAX_ITER), tol)
    restart = _distribution("personalization", personalization, n_vertices, labels)
    escape = _distribution("dangling", dangling, n_vertices, labels)
    start = _distribution("nstart", nstart, n_vertices, labels)

    outgoing = edges.sum(axis=1)
    is_valid = isfinite(outgoing.sum()) & (edges.min() >= 0)
    damping = require(full((), alpha), is_valid, "G holds negative values, NaN or infinity")
    is_dangling = outgoing == 0
    unit = where((~is_dangling & (outgoing < TINY_TOTAL)).any(), TINY_UNIT, 1)
    share = where(is_dangling, 0, damping / where(is_dangling, 1, unit * outgoing))

    def step(scores: Matrix) -> Matrix:
        stranded = alpha * (scores @ is_dangling.astype(float))
        followed = unit * ((scores * share) @ edges)
        # With the sum first, its parts travel while the product runs.
        if dangling is None:
            return (stranded + (1 - alpha)) * restart + followed
        return stranded * escape + (1 - alpha) * restart + followed

    scores, n_iter, converged = iterate(
        step,
        full(n_vertices, start) if isinstance(start, float) else start,
        max_iter,
        # With tol=0, the loop runs to its limit.
        (lambda old, new: abs(new - old).sum() < tol) if tol else None,
        expected_iterations(expected_iter, enough if tol else max_iter, max_iter),
    )
    # Otherwise the default is enough for any graph, and the check would only cost jobs.
    if must_converge and (alpha == 1 or enough == MAX_ITERATIONS):
        (scores,) = require_converged([scores], converged, "pagerank")
    return PageRankResult(
        with_labels(scores, labels), node_ids(labels, n_vertices), n_iter, converged
    )


def _max_change(alpha: float, tol: float) -> float:
    """The scores' errors add up to at most alpha / (1 - alpha) times their last changes."""
    if not USUAL_ALPHA < alpha < 1:
        return tol
    rounding = EPSILON / (1 - alpha)
    return min(tol, max(tol * (1 - alpha) / (1 - USUAL_ALPHA), rounding))


def _enough_iterations(alpha: float, tol: float) -> int:
    """For any graph: the first changes add up to at most 2, and each step shrinks them by alpha."""
    if not tol:
        return MIN_MAX_ITER
    if alpha == 1:
        return UNDAMPED_MAX_ITER
    steps = math.log(tol / 2, alpha) if alpha else 1
    return min(max(math.ceil(steps), 0) + 2, MAX_ITERATIONS)


def _vertex_labels(own: Labels | None, nodelist: Any, n_vertices: int) -> Labels | None:
    if (listed := labels_of(nodelist)) is None:
        return own
    if listed.ids.shape != (n_vertices,):
        raise BadValueError(
            f"{user_line()}: nodelist must list {n_vertices} ids, not {listed.ids.shape}"
        )
    if own and not own.are_row_numbers and match(own, listed, strict=False).order is not None:
        raise BadValueError(
            f"{user_line()}: nodelist has G's own ids in another order, and would give each node "
            "another's id. Leave it out"
        )
    return listed


def _by_vertex(name: str, given: Matrix, n_vertices: int, labels: Labels | None) -> Matrix:
    """A vector in vertex order. If it has ids, the vertices that it leaves out get 0."""
    own = known(given.labels[0]) if given.ndim else None
    if own is None:
        return vector(name, given, n_vertices)
    given, labels = vector(name, given, len(given)), labels or labels_of(np.arange(n_vertices))
    if len(given) == n_vertices:
        return aligned(given, 0, labels)[0]
    assert labels
    places = {vertex: place for place, vertex in enumerate(own.ids.tolist())}
    # The place after the last holds a zero.
    order = np.array([places.get(vertex, len(given)) for vertex in labels.ids.tolist()])
    if (unused := np.setdiff1d(np.arange(len(given)), order)).size:
        raise BadValueError(
            f"{user_line()}: {name} has the id {own.ids[unused].tolist()[0]!r}, which repeats or "
            "is no node of G"
        )
    return concat([given.drop_labels(), zeros(1, given.dtype)])[order]


def _distribution(name: str, given: Any, n_vertices: int, labels: Labels | None) -> Matrix | float:
    """By default an even one, as a number: no step then has to read it."""
    if given is None:
        return 1 / n_vertices
    if isinstance(given, Mapping):
        ids = range(n_vertices) if labels is None else labels.ids.tolist()
        given = [given.get(vertex, 0) for vertex in ids]
    weights = _by_vertex(name, asarray(given), n_vertices, labels).drop_labels().astype(float)
    total = weights.sum()
    is_valid = isfinite(total) & (total > 0) & (weights.min() >= 0)
    message = f"{name} needs a positive weight on some node of G, and none negative or infinite"
    return weights / require(total, is_valid, message)
