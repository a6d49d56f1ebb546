import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import cumulon as cm
from cumulon.algorithms import logistic_regression
from tests.support.helpers import relative_error
from tests.support.marks import slow, slow_except
from tests.unit.algorithms.support import (
    DENSE,
    SPARSE,
    almost_equal_columns,
    computed,
    counts,
    linear_targets,
    noise,
)

pytestmark = pytest.mark.usefixtures("any_width")
SOLVERS = ["newton-cholesky", "newton-cg"]


def assert_like_scikit_learn(X, y, error, solver="auto", tol=1e-9, **options):
    result = computed(logistic_regression(X, y, solver=solver, tol=tol, **options))
    oracle = "newton-cholesky" if X.shape[1] < 500 else "newton-cg"
    expected = LogisticRegression(solver=oracle, tol=1e-12, **options).fit(*cm.compute(X, y))
    assert (result.coef.shape, result.intercept.shape) == (expected.coef_.shape, (1,))
    assert relative_error(result.coef, expected.coef_) < error
    np.testing.assert_allclose(result.intercept, expected.intercept_, rtol=error, atol=error)
    assert result.classes.tolist() == expected.classes_.tolist()
    assert result.converged


@pytest.mark.parametrize(
    ("shape", "store", "fit_intercept", "solver"),
    [
        ((300, 8), DENSE, False, "newton-cg"),
        ((8, 60), SPARSE, True, "newton-cholesky"),
        slow((300, 20), DENSE, False, "newton-cholesky"),
        slow((20, 210), SPARSE, True, "newton-cg"),
    ],
)
def test_tall_and_wide(shape, fit_intercept, store, solver):
    X = counts(*shape)
    y = linear_targets(X) > 0
    assert_like_scikit_learn(store(X), y, 1e-6, solver, C=0.5, fit_intercept=fit_intercept)


@pytest.mark.parametrize("labels", [slow((-1, 1)), (7.0, 2.0)])
def test_any_two_labels(labels):
    X = counts(80, 5)
    assert_like_scikit_learn(X, np.where(linear_targets(X) > 0, *labels), 1e-8)


def test_a_large_offset_changes_only_the_intercept():
    X = counts(200, 5)
    y = linear_targets(X) > 0
    far = logistic_regression(X + 1e8, y).coef.compute()
    assert relative_error(far, scikit_learns(X, y, 1).coef_) < 1e-6


def test_separable_classes_with_heavy_tails_and_hardly_a_penalty():
    X = np.random.default_rng(3).standard_cauchy((60, 3))
    assert_like_scikit_learn(X, X[:, 0] > X[:, 1], 1e-6, C=1e4, tol=1e-12)


def test_stopping_early_warns():
    X = counts(80, 5)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = computed(logistic_regression(X, linear_targets(X) > 0, max_iter=2))
    assert (result.n_iter, result.converged) == (2, False)


@pytest.mark.parametrize("solver", slow_except(SOLVERS, SOLVERS[0]))
def test_unscaled_wine(wine, solver):
    assert_like_scikit_learn(wine[0], wine[1] > 5, 1e-6, solver)


@pytest.mark.slow
def test_sparse_mushrooms(mushrooms):
    assert_like_scikit_learn(*mushrooms, 1e-8)


@pytest.mark.slow
def test_wide_word_counts(reuters):
    assert_like_scikit_learn(reuters[:, 1:], reuters[:, 0] > 0, 1e-5, tol=1e-4)


Z = noise(80, 3)
LABELS = Z.sum(axis=1) + noise(80, seed=1) > 0


def scikit_learns(X, y, C):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-11).fit(X, y)


@pytest.mark.parametrize("solver", SOLVERS)
def test_equal_constant_and_very_large_columns(solver):
    X = np.c_[1e12 * Z, 1e12 * Z[:, 0], np.full(80, 1e12 + 0.1)]
    result = computed(logistic_regression(X, LABELS, solver=solver))
    expected = scikit_learns(Z, LABELS, 1e24)
    shared = expected.coef_[0, [0, 1, 2, 0, 0]] * [0.5, 1, 1, 0.5, 0]
    np.testing.assert_allclose(result.coef[0] * 1e12, shared, rtol=1e-6)
    np.testing.assert_allclose(result.intercept, expected.intercept_, rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_very_small_columns_get_the_first_order_coefficients(solver):
    coef = logistic_regression(1e-12 * Z, LABELS, solver=solver).coef.compute()
    np.testing.assert_allclose(coef[0], 1e-12 * (LABELS - LABELS.mean()) @ Z, rtol=1e-9)


@pytest.mark.parametrize("solver", slow_except(SOLVERS, SOLVERS[0]))
def test_the_small_difference_of_two_large_columns(solver):
    X = np.c_[2.0**22 * Z[:, 0], 2.0**22 * Z[:, 0] + Z[:, 1]]
    first, second = logistic_regression(X, LABELS, C=1e12, solver=solver).coef.compute()[0]
    expected = scikit_learns(Z[:, :2], LABELS, 1e12).coef_[0]
    np.testing.assert_allclose([2.0**22 * (first + second), second], expected, rtol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_separable_wide_data_in_large_units_reach_the_optimum(solver):
    X, signs = 1e6 * noise(4, 6), np.array([1, -1] * 2)
    result = computed(logistic_regression(X, signs, solver=solver))
    residuals = signs * expit(-signs * (X @ result.coef[0] + result.intercept))
    assert relative_error(result.coef[0], residuals @ X) < 1e-4


def test_a_rare_feature_converges_among_many_rows():
    X, y = np.arange(50_000)[:, None] < 10, np.arange(50_000) % 1000 < 9
    coef = logistic_regression(X, y, C=100).coef.compute()
    np.testing.assert_allclose(coef, scikit_learns(X, y, 100).coef_, rtol=1e-6)


@pytest.mark.parametrize(("groups", "size"), [(2, 2), slow(5, 2), slow(1, 16)])
def test_conjugate_gradients_fit_the_differences_of_huge_columns(groups, size):
    X, turned, rotation = almost_equal_columns((120, groups * size + 1), groups, size, 2**36)
    y = turned[:, 1] + turned[:, -2] + 2 * noise(120, seed=1) > 0
    # At a size of 1e3, a column is already all but unpenalised.
    units = np.where(turned.std(axis=0) > 1e4, 1e3 / 2**36, 1)
    expected = (scikit_learns(turned * units, y, 1).coef_ * units) @ rotation
    found = logistic_regression(X, y, solver="newton-cg").coef.compute()
    assert relative_error(found, expected) < 1e-4
