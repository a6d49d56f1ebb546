"""PageRank by power iteration."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.algorithms._arguments import amount, count, data_matrix, vector
from cumulon.algorithms._guards import guarded
from cumulon.language.functions import where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import arange, full
from cumulon.language.ufuncs import isfinite
from cumulon.tiles.errors import BadValueError

MAX_LISTED_POSITIONS = 10**7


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
    max_iter: int = 100,
    tol: float = 1e-6,
    nstart: Any = None,
    weight: str | None = "weight",
    dangling: Any = None,
    *,
    nodelist: Any = None,
    expected_iter: int | None = None,
) -> PageRankResult:
    """As NetworkX's `pagerank`. G[i, j] is the weight of the edge from i to j.

    `personalization`, `nstart` and `dangling` are vectors, or dicts by id. The ids are `nodelist`,
    or else `G.row_labels`, or else positions. `weight=None` gives every edge the weight 1.
    """
    G = asarray(G)
    edges, _ = data_matrix("G", G != 0 if weight is None else G)
    nodes = len(edges)
    if edges.shape != (nodes, nodes):
        raise BadValueError(f"{user_line()}: G must be square, not of shape {edges.shape}")
    labels = G.row_labels if nodelist is None else np.asarray(nodelist)
    if labels is not None and labels.shape != (nodes,):
        raise BadValueError(f"{user_line()}: nodelist must list {nodes} ids, not {labels.shape}")
    alpha, limit = amount("alpha", alpha, 1), amount("tol", tol) * nodes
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
        count("max_iter", max_iter),
        lambda old, new: abs(new - old).sum() < limit,
        expected_iter,
    )
    return PageRankResult(scores, _ids(labels, nodes), n_iter, converged)


def _distribution(name: str, given: Any, nodes: int, labels: NDArray[Any] | None) -> Matrix:
    if given is None:
        return full(nodes, 1 / nodes)
    if isinstance(given, Mapping):
        ids = range(nodes) if labels is None else labels.tolist()
        given = [given.get(node, 0) for node in ids]
    weights = vector(name, given, nodes).astype(float)
    total = weights.sum()
    is_valid = isfinite(total) & (total > 0) & (weights.min() >= 0)
    complaint = f"{name} needs a positive weight on some node of G, and none negative or infinite"
    return weights / guarded(total, is_valid, complaint)


def _ids(labels: NDArray[Any] | None, nodes: int) -> Matrix:
    if labels is not None and labels.dtype.kind in "iuf":
        return asarray(labels)
    # An input like the ids of a file, so that a plan made on a placeholder matches the file.
    return asarray(np.arange(nodes)) if nodes <= MAX_LISTED_POSITIONS else arange(nodes)
