"""PageRank by power iteration."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import amount, count, data_matrix, expected_count, vector
from cumulon.algorithms._common.guards import guarded
from cumulon.language.functions import concat, where
from cumulon.language.linalg import labelled
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.labels import Labels, known, labels_of, match
from cumulon.language.sources import arange, full, zeros
from cumulon.language.ufuncs import isfinite
from cumulon.plans.operators.loops import MAX_ITERATIONS
from cumulon.tiles.errors import BadValueError

MAX_LISTED_POSITIONS = 10**7
LEAST_MAX_ITER = 100
UNDAMPED_MAX_ITER = 10_000
"""With alpha=1, no number of iterations is sure to be enough."""


class PageRankResult(NamedTuple):
    scores: Matrix
    ids: Matrix
    """Positions if the ids are text, which no matrix can hold."""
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
    """As NetworkX's `pagerank`. G[i, j] is the weight of the edge from i to j.

    It stops once the changes of all scores add up to less than `tol`. The default `max_iter` is
    enough for that on any graph. `weight=None` gives every edge the weight 1.

    `personalization`, `nstart` and `dangling` are vectors, or dicts or pandas Series by id. The ids
    are `nodelist`, or else `G.row_labels`, or else positions.
    """
    G = asarray(G)
    if G.ndim != 2 or G.shape[0] != G.shape[1]:
        raise BadValueError(f"{user_line()}: G must be square, not of shape {G.shape}")
    G, shared = aligned(G, 1, G.labels[0])
    edges, _ = data_matrix("G", G != 0 if weight is None else G)
    nodes = len(edges)
    labels = _node_labels(known(shared) or known(G.labels[0]), nodelist, nodes)
    alpha, tol = amount("alpha", alpha, 1), amount("tol", tol)
    enough = _enough_iterations(alpha, tol)
    max_iter = max(enough, LEAST_MAX_ITER) if max_iter is None else count("max_iter", max_iter)
    restart = _distribution("personalization", personalization, nodes, labels)
    escape = restart if dangling is None else _distribution("dangling", dangling, nodes, labels)

    outgoing = edges.sum(axis=1)
    is_valid = isfinite(outgoing.sum()) & (edges.min() >= 0)
    damping = guarded(full((), alpha), is_valid, "G holds negative values, NaN or infinity")
    is_dangling = outgoing == 0
    share = where(is_dangling, 0, damping / where(is_dangling, 1, outgoing))

    def step(scores: Matrix) -> Matrix:
        stranded = where(is_dangling, scores, 0).sum()
        return (scores * share) @ edges + alpha * stranded * escape + (1 - alpha) * restart

    scores, n_iter, converged = iterate(
        step,
        _distribution("nstart", nstart, nodes, labels),
        max_iter,
        lambda old, new: abs(new - old).sum() < tol,
        # With tol=0, the loop runs to its limit.
        expected_count(expected_iter, enough if tol else max_iter, max_iter),
    )
    return PageRankResult(labelled(scores, labels), _ids(labels, nodes), n_iter, converged)


def _enough_iterations(alpha: float, tol: float) -> int:
    """For any graph: the first changes add up to at most 2, and each step shrinks them by alpha."""
    if not tol:
        return LEAST_MAX_ITER
    if alpha == 1:
        return UNDAMPED_MAX_ITER
    steps = math.log(tol / 2, alpha) if alpha else 1
    return min(max(math.ceil(steps), 0) + 2, MAX_ITERATIONS)


def _node_labels(own: Labels | None, nodelist: Any, nodes: int) -> Labels | None:
    if (listed := labels_of(nodelist)) is None:
        return own
    if listed.ids.shape != (nodes,):
        raise BadValueError(
            f"{user_line()}: nodelist must list {nodes} ids, not {listed.ids.shape}"
        )
    if own and not own.are_row_numbers and match(own, listed, strict=False).order is not None:
        raise BadValueError(
            f"{user_line()}: nodelist has G's own ids in another order, and would give each node "
            "another's id. Leave it out"
        )
    return listed


def _by_node(name: str, given: Matrix, nodes: int, labels: Labels | None) -> Matrix:
    """A vector in the nodes' order. If it has ids, the nodes that it leaves out get 0."""
    own = known(given.labels[0]) if given.ndim else None
    if own is None:
        return vector(name, given, nodes)
    given, labels = vector(name, given, len(given)), labels or labels_of(np.arange(nodes))
    if len(given) == nodes:
        return aligned(given, 0, labels)[0]
    assert labels
    places = {node: place for place, node in enumerate(own.ids.tolist())}
    # The place after the last holds a zero.
    order = np.array([places.get(node, len(given)) for node in labels.ids.tolist()])
    if (unused := np.setdiff1d(np.arange(len(given)), order)).size:
        raise BadValueError(
            f"{user_line()}: {name} has the id {own.ids[unused].tolist()[0]!r}, which repeats or "
            "is no node of G"
        )
    return concat([given.drop_labels(), zeros(1, given.dtype)])[order]


def _distribution(name: str, given: Any, nodes: int, labels: Labels | None) -> Matrix:
    if given is None:
        return full(nodes, 1 / nodes)
    if isinstance(given, Mapping):
        ids = range(nodes) if labels is None else labels.ids.tolist()
        given = [given.get(node, 0) for node in ids]
    weights = _by_node(name, asarray(given), nodes, labels).drop_labels().astype(float)
    total = weights.sum()
    is_valid = isfinite(total) & (total > 0) & (weights.min() >= 0)
    complaint = f"{name} needs a positive weight on some node of G, and none negative or infinite"
    return weights / guarded(total, is_valid, complaint)


def _ids(labels: Labels | None, nodes: int) -> Matrix:
    if labels and labels.ids.dtype.kind in "iuf":
        return asarray(labels.ids)
    # An input like the ids of a file, so that a plan made on a placeholder matches the file.
    return asarray(np.arange(nodes)) if nodes <= MAX_LISTED_POSITIONS else arange(nodes)
