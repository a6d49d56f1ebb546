"""Lloyd's k-means.

Its iterations take distances from one product, which is fast but rounds with the square of the
rows' distance from the origin. So careful iterations follow, usually only one, which measure each
row from its own centre. They give the labels and the inertia, and refill empty clusters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import (
    amount,
    choice,
    count,
    data_matrix,
    expected_count,
    generator,
    shaped,
)
from cumulon.algorithms._common.centring import Centred, about
from cumulon.algorithms._common.guards import finite, warned
from cumulon.algorithms._common.matching import matched
from cumulon.algorithms._kmeans_seeding import offsets, one_hot, plus_plus, random_rows
from cumulon.algorithms._kmeans_settling import Clustering, settled, shift_limit
from cumulon.language.functions import concat, where
from cumulon.language.linalg import labelled
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.sources import arange, full
from cumulon.language.ufuncs import maximum, minimum

EXPECTED_ITER = 30
RESOLVED_SHARE = 1e-9
"""Of the rows' squared lengths. With less inertia, distances from a product are too rough."""
FEW_ROWS = "X has only {count} distinct rows, so some clusters are empty"


class KMeansResult(NamedTuple):
    cluster_centers: Matrix
    labels: Matrix
    inertia: Matrix
    n_iter: Matrix
    converged: Matrix


def kmeans(
    X: Any,
    n_clusters: int = 8,
    *,
    init: Any = "k-means++",
    n_init: int | str = "auto",
    max_iter: int = 300,
    tol: float = 1e-4,
    random_state: Any = None,
    expected_iter: int | None = None,
) -> KMeansResult:
    """As scikit-learn's `KMeans`. `init` is "k-means++", "random" or the first centres."""
    X, dtype = data_matrix("X", table := asarray(X))
    clusters = count("n_clusters", n_clusters, 1, len(X))
    max_iter, tol, rng = count("max_iter", max_iter), amount("tol", tol), generator(random_state)
    expected = expected_count(expected_iter, EXPECTED_ITER, max_iter)
    tries = None if isinstance(n_init, str) and n_init == "auto" else count("n_init", n_init)
    data = about(X, _typical_row(X))
    if not isinstance(init, str):
        given = shaped("init", matched(init, table, None, 1), (clusters, X.shape[1]))
        starts = [finite(given, "init") - data.centre]
    elif choice("init", init, "k-means++", "random") == "random":
        starts = [random_rows(data.matrix, clusters, rng) for _ in range(tries or 10)]
    else:
        starts = [plus_plus(X, data, clusters, rng) for _ in range(tries or 1)]

    squares = finite((data.matrix**2).sum(axis=0).sum(), "X")
    scatter = maximum(squares - (data.matrix.sum(axis=0) ** 2).sum() / len(X), 0)

    def fit(start: Matrix) -> Clustering:
        rough = _lloyd(data, start, (squares, scatter), tol, max_iter, expected)
        return settled(X, data, rough, scatter, tol, max_iter)

    best = _best_of(fit, starts, len(X)) if starts[1:] else fit(starts[0])
    centres, labels, inertia, n_iter, converged, filled = best
    distinct = where(converged & (filled < clusters), filled, 0)
    centres, labels, inertia = warned(
        [centres + data.centre, labels, inertia], distinct, clusters, FEW_ROWS
    )
    return KMeansResult(
        labelled(centres.astype(dtype), None, table.labels[1]),
        labelled(labels.astype(np.int32), table.labels[0]),
        inertia.astype(dtype),
        n_iter,
        converged,
    )


def _typical_row(X: Matrix) -> Matrix:
    """The median of three rows. Unlike the mean, it stays among the rest if one row is far out."""
    a, b, c = (X[len(X) * sixths // 6] for sixths in (1, 3, 5))
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


def _lloyd(
    data: Centred,
    start: Matrix,
    totals: tuple[Matrix, Matrix],
    tol: float,
    max_iter: int,
    expected_iter: int,
) -> Iterated:
    """The state is the centres, and whether it stopped because rounding hid the clusters."""
    rows, (squares, scatter) = data.matrix, totals

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        centres = old[0]
        members = one_hot(offsets(rows, centres).argmin(axis=1), len(centres))
        sizes = members.sum(axis=0)[:, None]
        means = where(sizes > 0, (members.T @ rows) / maximum(sizes, 1), centres)
        inertia = squares - (sizes * means**2).sum()
        is_blurred = inertia <= RESOLVED_SHARE * squares
        is_still = ((means - centres) ** 2).sum() <= shift_limit(tol, scatter, inertia, rows.size)
        return where(is_blurred, centres, means), is_blurred, is_blurred | is_still

    first = start, full((), False), full((), False)
    end = iterate(step, first, max_iter, lambda _, new: new[2], expected_iter)
    return end._replace(state=end.state[:2])


def _best_of(fit: Callable[[Matrix], Clustering], starts: list[Matrix], rows: int) -> Clustering:
    """In a loop, so that many starts are as quick to compile and to plan as one."""
    stacked, clusters = concat(starts), len(starts[0])

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        place, best = old[0], Clustering(*old[1:])
        new = fit(one_hot(place + arange(clusters), len(stacked)) @ stacked)
        is_better = new.inertia < best.inertia
        return place + clusters, *(where(is_better, a, b) for a, b in zip(new, best, strict=True))

    zero, false = full((), 0), full((), False)
    worst = Clustering(starts[0], full(rows, 0), full((), np.inf), zero, false, zero)
    return Clustering(*iterate(step, (zero, *worst), len(starts)).state[1:])
