"""A singular matrix is an error, and a badly scaled one is not."""

import numpy as np
import pytest
import scipy.linalg

import cumulon as cm
from cumulon.tiles.kernels.solvers import solve

SINGULAR = [[2, 4, 6], [1, 3, 5], [3, 7, 11]]


@pytest.mark.parametrize("dtype", [int, "f4", "f8"])
@pytest.mark.parametrize("tile", [1, None])
@pytest.mark.parametrize(
    "routine",
    [
        lambda a: cm.linalg.solve(a, [1, 0, 0]),
        cm.linalg.inv,
        lambda a: cm.linalg.matrix_power(a, -2),
    ],
)
def test_a_singular_matrix_is_an_error_on_the_users_line(routine, tile, dtype):
    with pytest.raises(np.linalg.LinAlgError, match=r"test_singular.py:\d+: Singular") as caught:
        routine(np.array(SINGULAR, dtype)).compute(tile=tile)
    assert isinstance(caught.value, cm.CumulonError)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("columns", [2, 3, 10, 60])
def test_dependent_columns_are_found_through_rounding_and_in_any_units(columns, dtype):
    rng = np.random.default_rng(columns)
    for _ in range(30):
        X = rng.normal(size=(300, columns - 1))
        X = np.c_[X, X @ rng.normal(size=columns - 1)] * 10.0 ** rng.integers(-5, 5, columns)
        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            solve((X.T @ X).astype(dtype))


@pytest.mark.parametrize("band", [(0, 0), (1, 1), (0, 5), (5, 5)])
def test_a_badly_scaled_matrix_is_solved_to_full_accuracy(band):
    rng = np.random.default_rng(0)
    for _ in range(30):
        core = np.triu(np.tril(rng.normal(size=(6, 6)), band[1]), -band[0]) + 5 * np.eye(6)
        rows, columns = 10.0 ** rng.integers(-40, 40, (2, 6, 1))
        x = 1 + rng.random((6, 1))
        found = solve(rows * core * columns.T, rows * (core @ x))
        np.testing.assert_allclose(found * columns, x, rtol=1e-7)


def test_a_float32_matrix_is_judged_by_its_own_precision():
    with pytest.raises(np.linalg.LinAlgError, match="precision of float32"):
        cm.linalg.solve(np.array([[1, 0.1], [3, 0.3]], "f4"), np.ones(2)).compute()
    assert cm.linalg.solve(np.array([[3]], "f4"), [0.1]).compute() == pytest.approx(0.1 / 3, 1e-14)


def test_small_entries_ill_conditioning_and_nan_are_no_error():
    inverse = cm.linalg.inv(np.diag([1e-20, 1])).compute()
    np.testing.assert_allclose(inverse, np.diag([1e20, 1]), rtol=1e-15)
    inverse = cm.linalg.inv(scipy.linalg.hilbert(10)).compute()
    np.testing.assert_allclose(inverse, scipy.linalg.invhilbert(10), rtol=1e-3)
    assert np.isnan(cm.linalg.solve([[np.nan, 1], [1, 2]], [1, 1]).compute()).any()


def test_lstsq_keeps_a_column_in_small_units_unless_rcond_says_otherwise():
    a = np.random.default_rng(0).normal(size=(50, 2)) * [1e-10, 1e10]
    b = a @ [2e10, 3e-10]
    x, _, rank, _ = cm.compute(*cm.linalg.lstsq(a, b))
    assert (rank, x) == (2, pytest.approx([2e10, 3e-10], rel=1e-12, abs=0))
    x, _, rank, _ = cm.compute(*cm.linalg.lstsq(a[:, [0, 1, 1]], b))
    assert (rank, x) == (2, pytest.approx([2e10, 1.5e-10, 1.5e-10], rel=1e-12, abs=0))
    assert cm.linalg.lstsq(a, b, 1e-12)[2].compute() == 1


@pytest.mark.parametrize(("rows", "constant"), [(7, 0.1), (300, 0.7), (3000, 19.99)])
def test_lstsq_does_not_fit_what_rounding_leaves_of_a_centred_constant(rows, constant):
    rng = np.random.default_rng(rows)
    a = np.c_[rng.normal(size=(rows, 2)) * 100, np.full(rows, constant)]
    a -= a.mean(axis=0)
    b = rng.normal(size=rows) + 1
    assert a[:, 2].all()
    x, _, rank, _ = cm.compute(*cm.linalg.lstsq(a, b))
    assert (rank, x) == (2, pytest.approx([*np.linalg.lstsq(a[:, :2], b)[0], 0], abs=1e-12))
