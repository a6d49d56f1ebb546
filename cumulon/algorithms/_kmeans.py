"""Lloyd's k-means.

Its iterations take distances from one product, which is fast but rounds with the square of the
rows' distance from the origin. So precise iterations follow, usually only one. They give the labels
and the inertia, and refill empty clusters.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import (
    align_by_ids,
    choice,
    data_matrix,
    expected_iterations,
    generator,
    integer,
    iteration_limit,
    non_negative,
    with_shape,
)
from cumulon.algorithms._common.fitted import Fitted, new_rows
from cumulon.algorithms._common.guards import require_converged, require_finite, warn_if_positive
from cumulon.algorithms._kmeans_refinement import Clustering, refine_clusters, shift_limit
from cumulon.algorithms._kmeans_rows import Rows, one_hot, rows_of
from cumulon.algorithms._kmeans_seeding import (
    kmeans_plus_plus,
    random_rows,
)
from cumulon.language.building import with_labels
from cumulon.language.functions import concat, where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.sources import arange, full
from cumulon.language.ufuncs import maximum, sqrt

MAX_ITER, EXPECTED_ITER = 10_000, 30
RESOLVED_SHARE = 1e-9
"""Below this share of the rows' squared lengths, the inertia is lost in a product's rounding."""
FEW_ROWS_WARNING = "X has only {count} distinct rows, so some clusters are empty"


class _Fields(NamedTuple):
    cluster_centers: Matrix
    labels: Matrix
    inertia: Matrix
    n_iter: Matrix
    converged: Matrix


class KMeansResult(Fitted, _Fields):
    """The lazy result of `kmeans`.

    Attributes
    ----------
    cluster_centers : Matrix
        A centre in each row.
    labels : Matrix
        The cluster of each sample.
    inertia : Matrix
        The sum of the samples' squared distances to their centres.
    n_iter, converged : Matrix
        The number of iterations, and whether they met the tolerance.

    Examples
    --------
    >>> cm.algorithms.kmeans(np.eye(3), 2).cluster_centers.shape
    (2, 3)
    """

    def predict(self, X: Any) -> Matrix:
        """The nearest centre of each row of X.

        Examples
        --------
        >>> result = cm.algorithms.kmeans([[0], [2], [10], [12]], 2, init=[[0], [12]])
        >>> result.predict([[9], [3]]).compute().tolist()
        [1, 0]
        """
        table, rows, centres = self._measured(X)
        found, _ = rows.nearest(centres, rows.guesses(centres))
        return with_labels(found[:, 0].astype(np.int32), table.labels[0])

    def transform(self, X: Any) -> Matrix:
        """The distance from each row of X to each centre.

        Examples
        --------
        >>> result = cm.algorithms.kmeans([[0], [2], [10], [12]], 2, init=[[0], [12]])
        >>> result.transform([[9]]).compute()
        array([[8., 2.]])
        """
        table, rows, centres = self._measured(X)
        distances = sqrt(rows.distances(centres)).astype(data_matrix("X", table)[1])
        return with_labels(distances, table.labels[0], None)

    def _measured(self, X: Any) -> tuple[Matrix, Rows, Matrix]:
        """X, its rows, and the centres as seen from their origin."""
        centres = self._lazy("cluster_centers")
        table = new_rows("X", X, centres)
        rows = rows_of(table.drop_labels(), len(centres))
        # The check for NaN runs only if the result depends on it.
        return table, rows, centres.drop_labels() - rows.origin + 0 * rows.squares


def kmeans(
    X: Any,
    n_clusters: int = 8,
    *,
    init: Any = "k-means++",
    n_init: int | str = "auto",
    max_iter: int | None = None,
    tol: float = 1e-4,
    random_state: Any = None,
    expected_iter: int | None = None,
) -> KMeansResult:
    """Cluster the rows of X by Lloyd's method, as scikit-learn's `KMeans` does.

    Parameters
    ----------
    X : array_like
        A sample in each row. It may be lazy or sparse.
    n_clusters : int
        The number of centres.
    init : {"k-means++", "random"} or array_like
        How to choose the first centres, or the centres themselves.
    n_init : int or "auto"
        The number of starts, of which the best wins. "auto" is 10 for "random", otherwise 1.
    max_iter : int, optional
        The run warns if this many iterations do not converge. By default it fails after 10,000.
    tol : float
        The limit on the centres' squared moves, relative to the columns' mean variance.
    random_state : int or numpy.random.Generator, optional
        The seed; by default a new one.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default 30.

    Returns
    -------
    KMeansResult

    Examples
    --------
    >>> result = cm.algorithms.kmeans([[0], [2], [10], [12]], 2, init=[[0], [12]])
    >>> result.labels.compute().tolist()
    [0, 0, 1, 1]
    """
    X, dtype = data_matrix("X", table := asarray(X))
    clusters = integer("n_clusters", n_clusters, 1, len(X))
    tol, rng = non_negative("tol", tol), generator(random_state)
    max_iter, must_converge = iteration_limit(max_iter, MAX_ITER, tol)
    expected = expected_iterations(expected_iter, EXPECTED_ITER, max_iter)
    tries = None if isinstance(n_init, str) and n_init == "auto" else integer("n_init", n_init)
    rows = rows_of(table.drop_labels(), clusters)
    if not isinstance(init, str):
        given = with_shape("init", align_by_ids(init, table, None, 1), (clusters, X.shape[1]))
        starts = [require_finite(given, "init") - rows.origin]
    elif choice("init", init, "k-means++", "random") == "random":
        starts = [random_rows(rows, clusters, rng) for _ in range(tries or 10)]
    else:
        starts = [kmeans_plus_plus(rows, clusters, rng) for _ in range(tries or 1)]

    scatter = maximum(rows.squares - (rows.sums**2).sum() / len(X), 0)

    def fit(start: Matrix) -> Clustering:
        rough = _lloyd(rows, start, scatter, tol, max_iter, expected)
        return refine_clusters(rows, rough, scatter, tol, max_iter)

    best = _best_of(fit, starts, len(X)) if starts[1:] else fit(starts[0])
    centres, labels, inertia, n_iter, converged, filled = best
    distinct = where(converged & (filled < clusters), filled, 0)
    if must_converge:
        (distinct,) = require_converged([distinct], converged, "kmeans")
    centres, labels, inertia = warn_if_positive(
        [centres + rows.origin, labels, inertia], distinct, clusters, FEW_ROWS_WARNING
    )
    return KMeansResult(
        with_labels(centres.astype(dtype), None, table.labels[1]),
        with_labels(labels.astype(np.int32), table.labels[0]),
        inertia.astype(dtype),
        n_iter,
        converged,
    )


def _lloyd(
    rows: Rows, start: Matrix, scatter: Matrix, tol: float, max_iter: int, expected_iter: int
) -> Iterated:
    """The state is the centres, and whether it stopped because rounding hid the clusters."""

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        centres = old[0]
        sums, sizes = rows.cluster_sums(centres)
        means = where(sizes > 0, sums / maximum(sizes, 1), centres)
        inertia = rows.squares - (sizes * means**2).sum()
        is_imprecise = inertia <= RESOLVED_SHARE * rows.squares
        limit = shift_limit(tol, scatter, inertia, math.prod(rows.shape))
        is_stable = ((means - centres) ** 2).sum() <= limit
        return where(is_imprecise, centres, means), is_imprecise, is_imprecise | is_stable

    first = start, full((), False), full((), False)
    end = iterate(step, first, max_iter, lambda _, new: new[2], expected_iter)
    return end._replace(state=end.state[:2])


def _best_of(fit: Callable[[Matrix], Clustering], starts: list[Matrix], rows: int) -> Clustering:
    """The best fit. It uses a loop, so that many starts compile and plan as quickly as one."""
    stacked, clusters = concat(starts), len(starts[0])

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        place, best = old[0], Clustering(*old[1:])
        new = fit(one_hot(place + arange(clusters), len(stacked)) @ stacked)
        is_better = new.inertia < best.inertia
        return place + clusters, *(where(is_better, a, b) for a, b in zip(new, best, strict=True))

    zero, false = full((), 0), full((), False)
    worst = Clustering(starts[0], full(rows, 0.0), full((), np.inf), zero, false, zero)
    return Clustering(*iterate(step, (zero, *worst), len(starts)).state[1:])
