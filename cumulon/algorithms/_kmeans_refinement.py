"""The precise iterations that end k-means."""

from typing import NamedTuple

from cumulon.algorithms._common.centring import Centred
from cumulon.algorithms._kmeans_seeding import one_hot, relative_distances
from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.linalg import qr
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, full
from cumulon.language.ufuncs import maximum, minimum
from cumulon.plans.operators.fitting import PairDistances

MAX_SCATTER_RATIO = 100
"""Clusters that lie further apart, relative to their spread, do not loosen the tolerance."""
SUM_ROUNDING = 1e-14
FAR_SHARE = 0.25
"""A row starts a new cluster only from this share of the largest squared distance to a centre."""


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
    X: Matrix, data: Centred, rough: Iterated, scatter: Matrix, tol: float, max_iter: int
) -> Clustering:
    """Continues from the fast iterations until no cluster is empty and the centres stop moving."""
    rows, (first, was_imprecise) = data.matrix, rough.state
    clusters = len(first)

    def step(old: _State) -> _State:
        centres = old.next_centres
        labels = _nearest(rows, centres, old.labels)
        members = one_hot(labels, clusters)
        sizes = members.sum(axis=0)
        distances, inertia = _errors(X, data, members, centres)
        means = centres + members.T @ (rows - members @ centres) / maximum(sizes, 1)[:, None]
        is_refilled, far_rows = _refills(rows, members, distances, sizes)
        is_stable = ((means - centres) ** 2).sum() <= shift_limit(tol, scatter, inertia, X.size)
        is_stable = is_stable | ((labels == old.labels).all() & (old.filled > 0))
        return _State(
            centres,
            labels,
            inertia,
            filled=(sizes > 0).sum(),
            is_done=old.next_is_stable & ~is_refilled.any(),
            next_centres=where(is_refilled[:, None], far_rows, means),
            next_is_stable=is_stable & ~is_refilled.any(),
        )

    guesses = relative_distances(rows, first).argmin(axis=1)
    start = _State(
        first, guesses, full((), 0.0), full((), 0), full((), False), first, ~was_imprecise
    )
    # An iteration may fill only one empty cluster.
    end, n_iter, converged = iterate(step, start, max_iter + clusters, lambda _, s: s.is_done, 1)
    n_iter, converged = rough.n_iter + n_iter - 1, rough.converged & converged
    return Clustering(end.centres, end.labels, end.inertia, n_iter, converged, end.filled)


def _nearest(rows: Matrix, centres: Matrix, guesses: Matrix) -> Matrix:
    """Each row's nearest centre, measured from the one guessed. Of equal centres, the first."""
    clusters, columns = centres.shape
    # The factor keeps the centres' distances, and fits on one node however long they are.
    points = qr(centres.T, "r").T if columns > clusters else centres
    between = apply_operator(PairDistances(), (clusters, clusters), points)
    is_same = between <= SUM_ROUNDING**2 * (points**2).sum(axis=1)
    is_repeat = (is_same & (arange(clusters)[:, None] < arange(clusters))).any(axis=0)
    guessed = one_hot(guesses, clusters)
    excess = guessed @ between - 2 * ((rows - guessed @ centres) @ centres.T)
    return where(is_repeat, float("inf"), excess).argmin(axis=1)


def _errors(X: Matrix, data: Centred, members: Matrix, centres: Matrix) -> tuple[Matrix, Matrix]:
    """Each row's squared distance to its centre, or 0 if that may be rounding; and the inertia.

    Zeros are handled separately, so that a sparse X costs only its entries.
    """
    present, placed = (X != 0).astype(float), centres + data.centre
    fitted = members @ placed
    at_entries = where(X, (X - fitted) ** 2, 0).sum(axis=1)
    absent = members.sum(axis=0)[:, None] - members.T @ present
    at_zeros = where(absent.sum(axis=0) > 0, placed**2, 0)
    distances = at_entries + maximum(
        (1 - SUM_ROUNDING) * (members @ at_zeros.sum(axis=1))
        - (members * (present @ at_zeros.T)).sum(axis=1),
        0,
    )
    rounding = members @ (SUM_ROUNDING**2 * (centres**2).sum(axis=1))
    return where(distances > rounding, distances, 0), at_entries.sum() + (absent * at_zeros).sum()


def _refills(
    rows: Matrix, members: Matrix, distances: Matrix, sizes: Matrix
) -> tuple[Matrix, Matrix]:
    """Which empty clusters move, and the rows that they move to: each the farthest of another
    cluster, taken farthest first."""
    by_cluster = members * distances[:, None]
    farthest, reach = by_cluster.argmax(axis=0), by_cluster.max(axis=0)
    gives, is_empty = (reach > 0) & (reach >= FAR_SHARE * reach.max()) & (sizes > 1), sizes == 0
    is_earlier = arange(len(sizes))[:, None] < arange(len(sizes))
    is_ahead = (reach[:, None] > reach) | ((reach[:, None] == reach) & is_earlier)
    giving_turn = (gives[:, None] & is_ahead).sum(axis=0)
    taking_turn = (is_empty[:, None] & is_earlier).sum(axis=0)
    pairs = is_empty[:, None] & gives & (taking_turn[:, None] == giving_turn)
    positions = where(pairs, farthest, 0).sum(axis=1)
    return pairs.any(axis=1), one_hot(positions, len(rows)) @ rows
