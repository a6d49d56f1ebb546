import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge

import cumulon as cm
from cumulon.algorithms import ridge
from tests.algorithms.support import STORAGES, computed, counts, dense, linear_targets
from tests.support import relative_error

SOLVERS = ["cholesky", "sparse_cg"]


def assert_like_scikit_learn(X, y, error, solver, **options):
    result = computed(ridge(X, y, solver=solver, tol=1e-12, **options))
    expected = Ridge(solver="cholesky", **options).fit(*map(dense, cm.compute(X, y)))
    assert result.coef.shape == expected.coef_.shape
    assert result.intercept.shape == np.shape(expected.intercept_)
    assert relative_error(result.coef, expected.coef_) < error
    np.testing.assert_allclose(result.intercept, expected.intercept_, rtol=error)
    assert result.converged
    assert (result.n_iter > 0) == (solver == "sparse_cg")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("store", STORAGES)
@pytest.mark.parametrize(
    ("shape", "fit_intercept"), [((300, 16), True), ((16, 300), True), ((40, 6), False)]
)
def test_tall_and_wide(shape, store, fit_intercept, solver):
    X = counts(*shape)
    y = linear_targets(X)
    assert_like_scikit_learn(store(X), y, 1e-8, solver, alpha=3, fit_intercept=fit_intercept)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("targets", [1, 3])
def test_columns_of_targets_of_which_one_is_constant(targets, solver):
    X = counts(60, 7)
    Y = np.column_stack([linear_targets(X), np.full(60, 2), linear_targets(X, seed=2)])
    assert_like_scikit_learn(X, Y[:, :targets], 1e-9, solver)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(600, 12), (12, 600)])
def test_a_large_offset_costs_no_accuracy(shape, solver):
    X = 1e8 + np.random.default_rng(0).normal(size=shape)
    assert_like_scikit_learn(X, linear_targets(X), 1e-8, solver)


def test_without_a_penalty_a_repeated_column_shares_its_weight():
    X = counts(50, 4)[:, [0, 1, 2, 3, 3]]
    expected = LinearRegression().fit(X, linear_targets(X)).coef_
    assert relative_error(ridge(X, linear_targets(X), 0).coef.compute(), expected) < 1e-10


@pytest.mark.parametrize("solver", SOLVERS)
def test_without_a_penalty_units_do_not_matter(solver):
    X, units = counts(50, 4), np.array([1e-7, 1, 1e4, 1e8])
    expected = LinearRegression().fit(X, linear_targets(X)).coef_
    coef = ridge(X * units, linear_targets(X), 0, solver=solver, tol=1e-12).coef.compute()
    assert relative_error(coef * units, expected) < 1e-10


@pytest.mark.parametrize("solver", SOLVERS)
def test_unscaled_wine(wine, solver):
    assert_like_scikit_learn(*wine, 1e-9, solver, alpha=0.01)


def test_sparse_mushrooms(mushrooms):
    assert_like_scikit_learn(*mushrooms, 1e-9, "cholesky")


def test_one_word_from_the_others(reuters):
    assert_like_scikit_learn(reuters[:, 1:], reuters[:, 0], 1e-9, "cholesky")
