"""The first centres of k-means, relative to the point that the rows are centred on."""

import math
from typing import NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import new_seed
from cumulon.algorithms._common.passes import call
from cumulon.algorithms._kmeans_rows import Rows
from cumulon.language.functions import where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.random import uniform
from cumulon.language.sources import arange, full, zeros
from cumulon.language.ufuncs import floor, minimum
from cumulon.plans.operators.estimators.clusters import DrawRows


class _Seeding(NamedTuple):
    centres: Matrix
    nearest: Matrix
    """A column: each row's squared distance to the centres so far."""
    chosen: Matrix


def random_rows(rows: Rows, clusters: int, rng: np.random.Generator | None) -> Matrix:
    if rng is None:
        # A row that is drawn twice makes a repeated cluster, which the iterations move.
        return rows.at(floor(uniform(0, rows.shape[0], clusters)))
    return rows.at(asarray(rng.choice(rows.shape[0], clusters, replace=False)))


def kmeans_plus_plus(rows: Rows, clusters: int, rng: np.random.Generator | None) -> Matrix:
    """Greedy k-means++: draws a few rows by their squared distance, and keeps the best."""
    trials = 2 + int(math.log(clusters))
    draws = uniform(size=(clusters, trials), seed=new_seed(rng))

    def step(old: _Seeding) -> _Seeding:
        targets = ((arange(clusters) == old.chosen) @ draws) * old.nearest.sum()
        candidates = rows.at(call(DrawRows(), old.nearest, targets)[0])
        nearest = minimum(old.nearest, rows.distances(candidates))
        is_best = arange(trials) == nearest.sum(axis=0).argmin()
        return _Seeding(
            where(arange(clusters)[:, None] == old.chosen, is_best @ candidates, old.centres),
            (nearest @ is_best)[:, None],
            old.chosen + 1,
        )

    first = random_rows(rows, 1, rng)
    start = _Seeding(first + zeros((clusters, 1)), rows.distances(first), full((), 1))
    centres: Matrix = iterate(step, start, clusters - 1).state.centres
    return centres
