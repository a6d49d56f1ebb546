"""What the algorithms do when `max_iter` or `random_state` is left out."""

import numpy as np
import pytest

import cumulon as cm
from cumulon.algorithms import kmeans, logistic_regression, nmf, pagerank, pca, ridge, rsvd
from cumulon.algorithms._common.arguments import generator
from cumulon.algorithms._kmeans_rows import rows_of
from cumulon.algorithms._kmeans_seeding import random_rows
from tests.unit.algorithms.support import noise

X, y = noise(60, 30), noise(60, seed=1)
SLOW_TO_CONVERGE = {
    "_regression.ridge.MAX_ITER": lambda **limit: (
        ridge(X, y, solver="sparse_cg", **limit).intercept
    ),
    "_regression.logistic.MAX_ITER": lambda **limit: logistic_regression(X, y > 0, **limit).coef,
    "_kmeans.MAX_ITER": lambda **limit: kmeans(y[:, None], 2, init=[[-3], [-1]], **limit).labels,
    "_factors.nmf.MAX_ITER": lambda **limit: (
        nmf(abs(X), 3, init="random", random_state=0, **limit).H
    ),
    "_pagerank.UNDAMPED_MAX_ITER": lambda **limit: (
        pagerank([[0, 1], [1, 0]], 1, nstart=[1, 0], **limit).scores
    ),
}


@pytest.mark.parametrize("default", SLOW_TO_CONVERGE)
def test_only_a_limit_that_the_user_set_gives_an_unconverged_answer(default, monkeypatch):
    limit = 10 if "nmf" in default else 1
    monkeypatch.setattr(f"cumulon.algorithms.{default}", limit)
    monkeypatch.setattr("cumulon.algorithms._pagerank.MIN_MAX_ITER", 1)
    with pytest.raises(ValueError, match=r"test_defaults.py:\d+: .*did not converge.*max_iter"):
        SLOW_TO_CONVERGE[default]().compute()
    with pytest.warns(RuntimeWarning, match="did not converge"):
        SLOW_TO_CONVERGE[default](max_iter=limit).compute()


def test_unconverged_components_fail_the_run(monkeypatch):
    monkeypatch.setattr("cumulon.algorithms._common.subspace.MAX_ROUNDS", 2)
    with pytest.raises(ValueError, match="did not converge"):
        pca(X, 3, svd_solver="randomized", n_oversamples=0, random_state=0).components.compute()


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed: rsvd(X, 2, n_iter=0, random_state=seed).S,
        lambda seed: nmf(abs(X), 2, init="random", max_iter=1, random_state=seed).H[:, 0],
        lambda seed: random_rows(rows_of(cm.arange(1e4)[:, None], 4), 4, generator(seed))[:, 0],
    ],
)
@pytest.mark.parametrize("seed", [None, 0])
def test_without_a_seed_each_iteration_of_a_loop_draws_anew(draw, seed):
    start = cm.zeros(draw(0).shape)
    last, before = cm.compute(*cm.iterate(lambda s: (draw(seed), s[0]), (start, start), 2).state)
    assert np.array_equal(last, before) == (seed is not None)
