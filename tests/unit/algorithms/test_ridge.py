import numpy as np
import pytest
import sympy
from sklearn.linear_model import LinearRegression, Ridge
from sympy.polys.matrices import DomainMatrix

import cumulon as cm
from cumulon.algorithms import ridge
from tests.support.helpers import relative_error
from tests.support.marks import slow, slow_except
from tests.unit.algorithms.support import (
    DENSE,
    SPARSE,
    STORAGES,
    almost_equal_columns,
    centred,
    computed,
    counts,
    dense,
    linear_targets,
    noise,
)

pytestmark = pytest.mark.usefixtures("any_width")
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
@pytest.mark.parametrize(
    ("shape", "store", "fit_intercept"),
    [((300, 16), SPARSE, True), ((16, 600), SPARSE, False), slow((40, 6), DENSE, False)],
)
def test_tall_and_wide(shape, store, fit_intercept, solver):
    X = counts(*shape)
    y = linear_targets(X)
    assert_like_scikit_learn(store(X), y, 1e-8, solver, alpha=3, fit_intercept=fit_intercept)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("targets", [slow(1), 3])
def test_columns_of_targets_of_which_one_is_constant(targets, solver):
    X = counts(60, 7)
    Y = np.column_stack([linear_targets(X), np.full(60, 2), linear_targets(X, seed=2)])
    assert_like_scikit_learn(X, Y[:, :targets], 1e-9, solver)


@pytest.mark.parametrize(
    ("shape", "solver"),
    [
        ((600, 12), "cholesky"),
        ((12, 600), "cholesky"),
        ((600, 12), "sparse_cg"),
        slow((12, 600), "sparse_cg"),
    ],
)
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


@pytest.mark.parametrize("solver", slow_except(SOLVERS, SOLVERS[0]))
def test_unscaled_wine(wine, solver):
    assert_like_scikit_learn(*wine, 1e-9, solver, alpha=0.01)


def test_sparse_mushrooms(mushrooms):
    assert_like_scikit_learn(*mushrooms, 1e-9, "cholesky")


@pytest.mark.slow
def test_one_word_from_the_others(reuters):
    assert_like_scikit_learn(reuters[:, 1:], reuters[:, 0], 1e-9, "cholesky")


@pytest.mark.parametrize("solver", SOLVERS)
def test_two_equal_large_columns(solver):
    coef = ridge([[1e8, 1e8], [2e8, 2e8], [3e8, 3e8]], [1, 2, 3], solver=solver).coef.compute()
    np.testing.assert_allclose(coef, 5e-9, rtol=1e-12)


def exact_coef(X, y, alpha):
    """In rational numbers. A vanishing penalty picks the shortest of several solutions."""

    def rational(array):
        rows = [[sympy.QQ(*float(x).as_integer_ratio()) for x in row] for row in array]
        return DomainMatrix(rows, np.shape(array), sympy.QQ)

    n, side = len(X), min(X.shape)
    A, b = (
        a - rational(np.ones((n, 1))) * (rational(np.ones((1, n))) * a) / sympy.QQ(n)
        for a in (rational(X), rational(y[:, None]))
    )
    penalty, At = rational((alpha or 2.0**-200) * np.eye(side)), A.transpose()
    coef = (At * A + penalty).lu_solve(At * b) if side < n else At * (A * At + penalty).lu_solve(b)
    return np.array(coef.to_list_flat(), float)


Z, WIDE = noise(20, 3), counts(5, 510).astype(float)
LARGE, HEAVY = 2.0**27 * Z[:, 0], 2.0**40 * noise(5)
HARD = {
    "units": Z * [1e-12, 1, 1e12],
    "constant": np.c_[Z, np.full(20, 0.1), np.full(20, 1e12 + 0.1)],
    "equal beside small": np.c_[LARGE * 1e4, Z[:, 1:] * 1e-6, LARGE * 1e4],
    "almost equal": np.c_[LARGE, LARGE + Z[:, 1], Z[:, 2], LARGE],
    "powers of the year": np.vander(1990.0 + np.arange(20), 4),
    "timestamps": np.c_[counts(20, 4), 1e12 + Z[:, 0]],
    "wide and large": WIDE * 2.0**40,
    "wide with heavy columns": np.c_[WIDE, HEAVY, HEAVY],
    "wide with a repeated row": WIDE[[0, 1, 2, 3, 0]] * 2.0**20,
}


def assert_exact(X, y, alpha, store=np.asarray, **options):
    """By what each coefficient adds to the predictions."""
    result = computed(ridge(store(X), y, alpha, **options))
    expected, spread = exact_coef(X, y, alpha), centred(X).std(axis=0)
    assert relative_error(result.coef * spread, expected * spread) < 1e-6
    assert not result.coef[spread == 0].any()
    assert result.converged


@pytest.mark.parametrize(("solver", "store"), [*zip(SOLVERS, STORAGES, strict=True)])
@pytest.mark.parametrize("name", slow_except(HARD, *HARD.keys() - {"units", "wide and large"}))
def test_hard_columns_against_exact_arithmetic(name, solver, store):
    y = (Z.sum(axis=1) + noise(20, seed=1))[: len(HARD[name])]
    # Each case meets a penalty under one solver, and none under the other.
    alpha = (list(HARD).index(name) + SOLVERS.index(solver)) % 2
    assert_exact(HARD[name], y, alpha, store, solver=solver)


@pytest.mark.parametrize("alpha", [0, 1])
def test_dependent_columns_get_the_shortest_coefficients(alpha):
    X = np.c_[LARGE, 3 * LARGE, np.eye(3)[np.arange(20) % 3]]
    assert_exact(X, noise(20, seed=1), alpha, SPARSE)


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_target_has_its_own_scale(solver):
    y = noise(20, seed=1)
    coef = ridge(Z, np.c_[1e-12 * y, 1e12 * y, 2.0**40 + y], solver=solver).coef.compute()
    np.testing.assert_allclose(coef / [[1e-12], [1e12], [1]], [exact_coef(Z, y, 1)] * 3, rtol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_that_differ_only_by_rounding_are_not_fitted(dtype, solver):
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 20).astype(dtype)
    X, y = np.c_[shares, shares.sum(axis=1)], noise(20)
    coef = ridge(X, y, 0, solver=solver).coef.compute()
    expected = LinearRegression().fit(shares[:, :2].astype(float), y).coef_
    assert coef[3] == 0
    assert abs(coef).max() < 10
    assert relative_error(coef[:2] - coef[2], expected) < 1e-4


def test_the_default_tolerance_is_enough_for_correlated_columns():
    X = noise(40, 14) * np.logspace(0, -3, 14) @ np.linalg.qr(noise(14, 14, seed=1)).Q
    coef = ridge(X, X.sum(axis=1), 0, solver="sparse_cg").coef.compute()
    np.testing.assert_allclose(coef, 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "solver", "store", "columns"),
    [
        ((30, 11), "sparse_cg", DENSE, (5, 2, 2**36)),
        ((12, 510), "auto", SPARSE, (5, 2, 2**34)),
        ((8, 510), "auto", DENSE, (1, 16, 2**30)),
        slow((6, 9), "sparse_cg", DENSE, (2, 2, 2**30)),
        slow((200, 40), "sparse_cg", SPARSE, (1, 16, 2**30)),
        slow((200, 40), "sparse_cg", DENSE, (5, 4, 2**26)),
        slow((30, 80), "sparse_cg", DENSE, (6, 2, 2**30)),
        slow((10, 30), "sparse_cg", DENSE, (1, 16, 2**30)),
    ],
)
def test_groups_of_huge_columns_that_are_almost_equal(shape, solver, store, columns):
    (X, turned, rotation), y = almost_equal_columns(shape, *columns), noise(shape[0], seed=1)
    q, r = np.linalg.qr(np.r_[centred(turned), np.eye(shape[1])])
    expected = np.linalg.solve(r, q[: len(y)].T @ centred(y)) @ rotation
    found = ridge(store(X), y, solver=solver).coef.compute()
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(("scale", "alpha"), [(1, 0), slow(2**40, 1)])
def test_conjugate_gradients_do_not_chase_the_rounding_of_a_long_sum(scale, alpha):
    groups = np.arange(30_000) // 10_000
    X, y = scale * np.eye(3)[groups], groups + 0.1 * (np.arange(30_000) % 2)
    result = computed(ridge(SPARSE(X), y, alpha, solver="sparse_cg"))
    np.testing.assert_allclose(result.coef * scale, [-1, 0, 1], atol=1e-8)


def test_an_error_that_cannot_be_bounded_in_time_names_the_remedy(monkeypatch):
    monkeypatch.setattr("cumulon.algorithms._regression.ridge.MAX_ITER", 8)
    X, *_ = almost_equal_columns((30, 10), 5, 2, 2**40)
    with pytest.raises(ValueError, match=r"did not converge.*their differences"):
        ridge(X, noise(30, seed=1), solver="sparse_cg").coef.compute()
