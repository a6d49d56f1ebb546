"""The precise iterations that end k-means."""

from typing import NamedTuple

from cumulon.algorithms._common.passes import call
from cumulon.algorithms._kmeans_rows import Rows
from cumulon.language.functions import where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full
from cumulon.language.ufuncs import maximum, minimum
from cumulon.plans.operators.estimators.clusters import ClusterExtents, Refills

MAX_SCATTER_RATIO = 100
"""Clusters that lie further apart, relative to their spread, do not loosen the tolerance."""


class Clustering(NamedTuple):
    centres: Matrix
    labels: Matrix
    inertia: Matrix
    n_iter: Matrix
    converged: Matrix
    filled: Matrix
    """How many clusters have rows."""


class _State(NamedTuple):
    centres: Matrix
    labels: Matrix
    inertia: Matrix
    filled: Matrix
    """0 before the first iteration, whose labels are only guesses."""
    is_done: Matrix
    next_centres: Matrix
    next_is_stable: Matrix


def shift_limit(tol: float, scatter: Matrix, inertia: Matrix, elements: int) -> Matrix:
    """The limit on the centres' squared moves: `tol` times the columns' mean variance."""
    return tol / elements * minimum(scatter, MAX_SCATTER_RATIO * inertia)


def refine_clusters(
    rows: Rows, rough: Iterated, scatter: Matrix, tol: float, max_iter: int
) -> Clustering:
    """Continues from the fast iterations until no cluster is empty and the centres stop moving."""
    (first, was_imprecise), (samples, columns) = rough.state, rows.shape
    clusters = len(first)

    def step(old: _State) -> _State:
        centres = old.next_centres
        found, inertia = rows.nearest(centres, old.labels)
        labels, extents = found[:, 0], call(ClusterExtents(clusters), found)
        sources = call(Refills(), extents, (centres**2).sum(axis=1))[0]
        sizes, is_full = extents[0], (sources < 0).all()
        is_done = old.next_is_stable & is_full
        moves = rows.residual_sums(found, centres, ~is_done) / maximum(sizes, 1)[:, None]
        means = centres + moves
        limit = shift_limit(tol, scatter, inertia, samples * columns)
        is_stable = ((means - centres) ** 2).sum() <= limit
        is_stable = is_stable | ((labels == old.labels).all() & (old.filled > 0))
        return _State(
            centres,
            labels,
            inertia,
            filled=(sizes > 0).sum(),
            is_done=is_done,
            next_centres=where(sources[:, None] < 0, means, rows.at(sources)),
            next_is_stable=is_stable & is_full,
        )

    guesses, false = rows.guesses(first), full((), False)
    start = _State(first, guesses, full((), 0.0), full((), 0), false, first, ~was_imprecise)
    # An iteration may fill only one empty cluster.
    end, n_iter, converged = iterate(step, start, max_iter + clusters, lambda _, s: s.is_done, 1)
    n_iter, converged = rough.n_iter + n_iter - 1, rough.converged & converged
    return Clustering(end.centres, end.labels, end.inertia, n_iter, converged, end.filled)
