"""The first centres of k-means, relative to the point that the rows are centred on."""

import math
from typing import NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import new_seed
from cumulon.algorithms._common.centring import EPSILON, Centred
from cumulon.language.functions import where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.random import uniform
from cumulon.language.sources import arange, full, zeros
from cumulon.language.ufuncs import floor, log1p, maximum, minimum


class _Seeding(NamedTuple):
    centres: Matrix
    nearest: Matrix
    """A column: each row's squared distance to the centres so far."""
    chosen: Matrix


def random_rows(centred: Matrix, clusters: int, rng: np.random.Generator | None) -> Matrix:
    if rng is None:
        # A row that is drawn twice makes a repeated cluster, which the iterations move.
        return _rows_at(centred, floor(uniform(0, len(centred), clusters)))
    return _rows_at(centred, asarray(rng.choice(len(centred), clusters, replace=False)))


def kmeans_plus_plus(
    X: Matrix, data: Centred, clusters: int, rng: np.random.Generator | None
) -> Matrix:
    """Greedy k-means++: draws a few rows by their squared distance, and keeps the best."""
    centred = data.matrix
    # Rounded down, so that a row far out is not drawn again for its distance to itself.
    norms = (1 - 8 * EPSILON) * _squared_lengths(X, data)[:, None]
    trials = 2 + int(math.log(clusters))
    phase, stride = (uniform(size=(len(centred), trials), seed=new_seed(rng)) for _ in range(2))

    def step(old: _Seeding) -> _Seeding:
        # A random matrix is the same in every iteration; these are pairwise independent.
        draws = (phase + old.chosen * stride) % 1
        # The shortest exponential wait picks each row in proportion to its rate.
        candidates = _rows_at(centred, (old.nearest / -log1p(-draws)).argmax(axis=0))
        nearest = minimum(old.nearest, maximum(norms + relative_distances(centred, candidates), 0))
        is_best = arange(trials) == nearest.sum(axis=0).argmin()
        return _Seeding(
            where(arange(clusters)[:, None] == old.chosen, is_best @ candidates, old.centres),
            (nearest @ is_best)[:, None],
            old.chosen + 1,
        )

    first = random_rows(centred, 1, rng)
    nearest = maximum(norms + relative_distances(centred, first), 0)
    start = _Seeding(first + zeros((clusters, 1)), nearest, full((), 1))
    centres: Matrix = iterate(step, start, clusters - 1).state.centres
    return centres


def relative_distances(rows: Matrix, centres: Matrix) -> Matrix:
    """Each row's squared distance to each centre, less the row's own squared length."""
    return (centres**2).sum(axis=1) - 2 * (rows @ centres.T)


def one_hot(positions: Matrix, length: int) -> Matrix:
    return (positions[:, None] == arange(length)).astype(float)


def _rows_at(matrix: Matrix, positions: Matrix) -> Matrix:
    return one_hot(positions, len(matrix)) @ matrix


def _squared_lengths(X: Matrix, data: Centred) -> Matrix:
    """The centred rows' squared lengths. A sparse X costs only its entries."""
    at_zeros = (1 - (X != 0).astype(float)) @ (data.centre - data.shift) ** 2
    return where(X, (X - data.centre) ** 2, 0).sum(axis=1) + at_zeros
