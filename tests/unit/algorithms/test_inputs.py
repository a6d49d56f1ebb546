"""What all the algorithms promise about their inputs."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import cumulon as cm
from cumulon.algorithms import kmeans, logistic_regression, nmf, pagerank, pca, ridge, rsvd
from tests.support.helpers import relative_error
from tests.support.marks import slow_except
from tests.unit.algorithms.calls import CALLS, VARIANTS
from tests.unit.algorithms.support import computed, counts, linear_targets, program_of

X = counts(24, 24)
y = linear_targets(X) > 0


@pytest.mark.parametrize("name", CALLS)
def test_dtype_and_storage_do_not_change_the_result(name):
    ones = X > 0
    if name == "kmeans":
        # Without ties, which rounding would break.
        ones = np.repeat(ones[:3], 8, axis=0)
    double = computed(CALLS[name](sparse.csr_array(ones.astype(np.uint8)), y))
    single = CALLS[name](ones.astype(np.float32), y)[0].compute()
    assert all(isinstance(field, np.ndarray | np.generic) for field in double)
    assert relative_error(single, double[0]) < 1e-6
    assert double[0].dtype == np.float64
    assert single.dtype == (np.float64 if name == "pagerank" else np.float32)


@pytest.mark.parametrize("name", CALLS | VARIANTS)
def test_a_large_sparse_matrix_is_never_made_dense(name):
    M = cm.placeholder((200_000, 200_000), density=1e6 / 200_000**2)
    template = program_of((CALLS | VARIANTS)[name](M, cm.placeholder(200_000))).template
    assert template.flops < M.size / 5
    assert max(matrix.nbytes for matrix in template.matrices) < 2**25


@pytest.mark.parametrize("name", slow_except(CALLS | VARIANTS, *CALLS))
def test_a_plan_made_without_data_matches(name):
    call = (CALLS | VARIANTS)[name]
    planned = call(cm.placeholder(X.shape, dtype=X.dtype), cm.placeholder(y.shape, dtype=bool))
    real = call(cm.asarray(sparse.csr_array(X)), y)
    assert program_of(planned).template.fingerprint == program_of(real).template.fingerprint


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rsvd(y, 1), ValueError, "M must be a matrix"),
        (lambda: rsvd(X, 25), ValueError, "n_components must be at most 24"),
        (lambda: rsvd(X, 2, random_state="a"), TypeError, "random_state must be a whole"),
        (lambda: pca(X, 0.9), TypeError, "n_components must be a whole number"),
        (lambda: pca(X[:1]), ValueError, "at least 2 rows"),
        (lambda: pca(X, svd_solver="arpack"), ValueError, "svd_solver is one of"),
        (lambda: ridge(X, y[1:]), ValueError, "each of the 24 rows"),
        (lambda: ridge(X, y, -1), ValueError, "alpha must be at least 0"),
        (lambda: ridge(X, y, fit_intercept="no"), TypeError, "True or False"),
        (lambda: logistic_regression(X, y, C=0), ValueError, "C must be above 0"),
        (lambda: logistic_regression(X, X), ValueError, "y must have shape"),
        (lambda: kmeans(X, 25), ValueError, "n_clusters must be at most 24"),
        (lambda: kmeans(X, 2, init=X), ValueError, "init must have shape"),
        (lambda: nmf(X, 2, W=X[:, :2]), ValueError, "needs both W and H"),
        (lambda: nmf(X, 2, mask=y), ValueError, "mask must have shape"),
        (
            lambda: nmf(X, 2, max_iter=9, expected_iter=10),
            ValueError,
            "expected_iter must be at most",
        ),
        (lambda: nmf(X, 2, mask=X, solver="cd"), ValueError, "takes no mask"),
        (lambda: pagerank(X[1:]), ValueError, "G must be square"),
        (lambda: pagerank(X, 1.5), ValueError, "alpha must be from 0 to 1"),
        (lambda: pagerank(X, nodelist=[1]), ValueError, "must list 24 ids"),
    ],
)
def test_a_bad_argument_is_refused_on_the_users_line(call, error, message):
    line = call.__code__.co_firstlineno
    with pytest.raises(error, match=f"^test_inputs.py:{line}: .*{message}") as raised:
        call()
    assert isinstance(raised.value, cm.CumulonError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: logistic_regression(X, np.arange(24) % 3, classes=2), "exactly two classes"),
        (lambda: logistic_regression(X, np.ones(24)), "exactly two classes"),
        (lambda: nmf(X - 1, 2), "X holds negative values"),
        (lambda: nmf(X, 2, W=-X[:, :2], H=X[:2]), "W holds negative values"),
        (lambda: pagerank(X, personalization={99: 1}), "personalization needs a positive"),
        (lambda: pagerank(-X), "G holds negative values"),
    ],
)
def test_bad_values_fail_the_run(call, message):
    with pytest.raises(ValueError, match=f"test_inputs.py:.*{message}") as raised:
        call()[0].compute()
    assert isinstance(raised.value, cm.CumulonError)


@pytest.mark.parametrize("name", slow_except(CALLS | VARIANTS, *CALLS))
@pytest.mark.usefixtures("any_width")
def test_nan_fails_the_run(name):
    with pytest.raises(cm.CumulonError, match="NaN"):
        (CALLS | VARIANTS)[name](np.where(X == 5, np.nan, X), y)[0].compute()


SQUARING = {
    **{name: call for name, call in (CALLS | VARIANTS).items() if name not in ("rsvd", "pagerank")},
    "rsvd to convergence": lambda X, y: rsvd(X, 3, random_state=0),
    "ridge without intercept": lambda X, y: ridge(X, y, fit_intercept=False),
    "logistic without intercept": lambda X, y: logistic_regression(X, y, fit_intercept=False),
}


@pytest.mark.parametrize("name", slow_except(SQUARING, *SQUARING.keys() - VARIANTS))
@pytest.mark.usefixtures("any_width")
def test_data_whose_squares_underflow_fails_the_run(name):
    with pytest.raises(cm.CumulonError, match=r"\.py:\d+: .* too small to square"):
        SQUARING[name](1e-170 * X, y)[0].compute()


@pytest.mark.usefixtures("any_width")
def test_one_tiny_column_is_an_error_only_without_a_penalty():
    tall = X[:, :4] * [1, 1, 1, 1e-170]
    with pytest.raises(cm.CumulonError, match="X has values too small"):
        ridge(sparse.csr_array(tall), y, alpha=0).coef.compute()
    without = ridge(tall[:, :3], y).coef.compute()
    assert relative_error(ridge(tall, y).coef.compute(), np.append(without, 0)) < 1e-12


@pytest.mark.usefixtures("any_width")
def test_tiny_targets_are_fitted_or_refused():
    tall = X[:, :4]
    scaled_back = 1e170 * ridge(tall, 1e-170 * y).coef.compute()
    assert relative_error(scaled_back, ridge(tall, y).coef.compute()) < 1e-12
    with pytest.raises(cm.CumulonError, match="y has values too small"):
        ridge(tall, 1e-170 * y, solver="sparse_cg").coef.compute()


def test_the_algorithms_come_with_a_light_import():
    code = "import sys, cumulon; cumulon.algorithms.pca; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "dask", "matplotlib", "sklearn"} & set(loaded)
