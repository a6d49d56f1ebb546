"""Lloyd's k-means."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._arguments import amount, choice, count, data_matrix, generator, shaped
from cumulon.algorithms._guards import finite
from cumulon.algorithms._kmeans_seeding import offsets, one_hot, plus_plus, random_rows
from cumulon.language.functions import where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.ufuncs import maximum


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
    """As scikit-learn's `KMeans`, but a cluster that loses all its rows keeps its centre.

    `init` is "k-means++", "random" or the first centres.
    """
    X, dtype = data_matrix("X", X)
    clusters = count("n_clusters", n_clusters, 1, len(X))
    max_iter, tol, rng = count("max_iter", max_iter), amount("tol", tol), generator(random_state)
    tries = None if isinstance(n_init, str) and n_init == "auto" else count("n_init", n_init)
    # Distances come from products, in which a large offset would drown them.
    mean = finite(X.mean(axis=0), "X")
    centred = X - mean
    if not isinstance(init, str):
        starts = [finite(shaped("init", init, (clusters, X.shape[1])) - mean, "init")]
    elif choice("init", init, "k-means++", "random") == "random":
        starts = [random_rows(centred, clusters, rng) for _ in range(tries or 10)]
    else:
        starts = [plus_plus(X, mean, clusters, rng) for _ in range(tries or 1)]

    best = reduce(_better, (_lloyd(centred, s, max_iter, tol, expected_iter) for s in starts))
    return best._replace(
        cluster_centers=(best.cluster_centers + mean).astype(dtype),
        inertia=best.inertia.astype(dtype),
    )


def _lloyd(
    centred: Matrix, start: Matrix, max_iter: int, tol: float, expected_iter: int | None
) -> KMeansResult:
    def step(centres: Matrix) -> Matrix:
        members = one_hot(offsets(centred, centres).argmin(axis=1), len(centres))
        sizes = members.sum(axis=0)[:, None]
        return where(sizes > 0, (members.T @ centred) / maximum(sizes, 1), centres)

    scatter = (centred**2).sum(axis=0).sum()
    limit = tol * scatter / centred.size
    centres, n_iter, converged = iterate(
        step, start, max_iter, lambda old, new: ((new - old) ** 2).sum() <= limit, expected_iter
    )
    final = offsets(centred, centres)
    inertia = maximum(scatter + final.min(axis=1).sum(), 0)
    return KMeansResult(centres, final.argmin(axis=1).astype(np.int32), inertia, n_iter, converged)


def _better(first: KMeansResult, second: KMeansResult) -> KMeansResult:
    keeps = first.inertia <= second.inertia
    return KMeansResult(*(where(keeps, a, b) for a, b in zip(first, second, strict=True)))
