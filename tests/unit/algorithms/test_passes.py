"""The row passes of narrow data: how many there are, and what they do when a guess fails."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, Ridge

import cumulon as cm
from cumulon.algorithms import kmeans, logistic_regression, pca, ridge
from cumulon.algorithms._common.passes import call
from cumulon.plans.ir.expression import all_expressions
from cumulon.plans.operators.estimators.clusters import DrawRows
from cumulon.plans.operators.estimators.curvature_passes import SoftmaxHessianTimes, WeightedGram
from cumulon.plans.operators.estimators.gram_fits import GramPass
from cumulon.plans.operators.estimators.logistic_pass import LogisticPass, Wanted, logistic_state
from cumulon.plans.operators.registry import OPERATORS, is_well_formed
from cumulon.plans.operators.row_passes import Shaped
from tests.support.helpers import relative_error
from tests.support.marks import slow_except
from tests.unit.algorithms.calls import CALLS
from tests.unit.algorithms.support import (
    SPARSE,
    STORAGES,
    blobs,
    centred,
    computed,
    counts,
    linear_targets,
    noise,
    treat_as_wide,
)

NAMES = ["ridge", "pca", "logistic", "kmeans"]
X = np.c_[counts(70, 11) * noise(70, 11), 1e6 + noise(70)]
y = linear_targets(X) > 0


@pytest.fixture
def states(monkeypatch):
    """Gets the state of each pass of a regression or a PCA."""
    seen = []
    for kind in (GramPass, LogisticPass):

        def add(self, total, bands, small, original=kind.add):
            if not bands[0].start:
                seen.append(small[0].copy())
            original(self, total, bands, small)

        monkeypatch.setattr(kind, "add", add)
    return seen


@pytest.mark.parametrize("name", NAMES)
def test_row_passes_over_ragged_tiles_agree_with_ordinary_products(name, monkeypatch):
    # Some tiles of the sparse matrix are dense, and each tile makes several bands.
    monkeypatch.setattr("cumulon.tiles.kernels.bands.BAND_ROWS", 4)
    fit = (
        partial(logistic_regression, solver="newton-cholesky")
        if name == "logistic"
        else CALLS[name]
    )
    found = [fit(store(X), y)[0].compute(tile=9) for store in STORAGES]
    treat_as_wide(monkeypatch)
    np.testing.assert_allclose(found, [fit(X, y)[0].compute()] * 2, 1e-7)


@pytest.mark.parametrize("name", ["ridge", "pca"])
@pytest.mark.parametrize("store", STORAGES)
def test_ordinary_data_is_read_once_whatever_its_offsets(name, store, states):
    CALLS[name](store(X), y)[0].compute()
    assert len(states) == 1


@pytest.mark.parametrize("store", slow_except(STORAGES, SPARSE))
def test_a_sample_that_misleads_costs_a_pass_and_no_accuracy(store, states):
    data = noise(20_000, 3)
    data[:, 0] += 2.0**30
    data[9_900:10_100, :2] = 0, 2.0**20
    values = pca(store(data)).singular_values.compute()
    assert len(states) >= 2
    np.testing.assert_allclose(values, np.linalg.svd(centred(data), compute_uv=False), 1e-10)


def test_many_strips_of_shifted_integers():
    data = (100 * blobs(3000, 70, 20)).astype(np.int32) + 10**6
    targets, start = linear_targets(data), data[:20]
    assert (
        relative_error(ridge(data, targets).coef.compute(), Ridge().fit(data, targets).coef_) < 1e-9
    )
    found, expected = computed(kmeans(data, 20, init=start)), KMeans(20, init=start).fit(data)
    assert found.labels.tolist() == expected.labels_.tolist()
    assert found.inertia == pytest.approx(expected.inertia_, rel=1e-10)


Z = noise(12_000, 30)
SCORES = Z @ noise(30, seed=1)
LABELS = SCORES + 6 * noise(12_000, seed=2) > 0
RARE = np.c_[Z[:, 1:], np.isin(np.arange(12_000), np.flatnonzero(LABELS)[:100])]
CLASSES = {
    "plain": (Z, LABELS, True),
    "sorted by class": (Z[np.argsort(LABELS)], np.sort(LABELS), True),
    "periodic and sparse": (sparse.csr_array(np.eye(30)[np.arange(12_000) % 30]), LABELS, True),
    "separable": (Z, SCORES > 0, True),
    "a feature in one row": (np.c_[Z[:, 1:], np.arange(12_000) == 1], LABELS, False),
    "a rare feature of one class": (RARE, LABELS, False),
    "heavy tails": (np.random.default_rng(0).standard_cauchy(Z.shape), LABELS, False),
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_sampled_hessian_reaches_the_optimum_or_gives_way_to_all_rows(name, states):
    data, labels, suits_a_sample = CLASSES[name]
    C = 1 if suits_a_sample else 1e4
    found = computed(logistic_regression(data, labels, C=C))
    expected = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(data, labels)
    scores = data @ found.coef[0] + found.intercept
    np.testing.assert_allclose(scores, expected.decision_function(data), rtol=3e-5, atol=3e-5)
    passes = [logistic_state(30).unpack(state) for state in states]
    is_exact = [each.wanted == Wanted.HESSIAN and not each.sure_curvature for each in passes]
    assert not is_exact[0]
    assert any(is_exact) != suits_a_sample
    if suits_a_sample:
        assert len(passes) == found.n_iter + 1 <= 12


WIDER = noise(1500, 80)
WIDER_LABELS = WIDER[:, :3].sum(axis=1) + 2 * noise(1500, seed=1) > 0


def test_l_bfgs_spares_well_conditioned_data_every_hessian(states):
    data = 3 + WIDER * np.logspace(-1, 1, 80)
    found = computed(logistic_regression(data, WIDER_LABELS))
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(data, WIDER_LABELS)
    scores = data @ found.coef[0] + found.intercept
    np.testing.assert_allclose(scores, expected.decision_function(data), atol=1e-5)
    assert logistic_state(80).unpack(states[-1]).is_done
    assert found.converged
    assert len(states) == found.n_iter + 2


def test_l_bfgs_gives_way_if_a_flat_direction_could_hide(states):
    data = WIDER.copy()
    data[:, 1] += 2.0**24 * data[:, 3]
    data[:, 3] *= 2.0**24
    found = logistic_regression(data, WIDER_LABELS).coef.compute()
    assert any(len(state) == logistic_state(80, False).shape[0] for state in states)
    exact = logistic_regression(data, WIDER_LABELS, solver="newton-cholesky").coef.compute()
    assert found.tolist() == exact.tolist()
    assert found[0, 1] > 0.5


@pytest.mark.parametrize("store", STORAGES)
def test_curvature_passes_are_the_products_that_they_stand_for(store):
    # The first tile is long enough to be multiplied in batches.
    A, V, classes = counts(700, 300) * noise(700, 300), noise(301, 10), np.arange(700) % 10
    chances, is_own = softmax(noise(700, 10), axis=1), classes[:, None] == np.arange(10)
    weights, centre = abs(noise(700, 1)), noise(300)
    V[:, 3] = 0

    def passed(op, *operands):
        return call(op, *map(cm.asarray, (store(A), *operands))).compute(tile=512)

    gram = (A - centre).T @ (weights * (A - centre))
    assert relative_error(passed(WeightedGram(), weights, centre), gram) < 1e-13
    assert relative_error(passed(WeightedGram(), weights, centre, V[1:]), gram @ V[1:]) < 1e-13
    Z = np.c_[A, np.ones(700)]
    hessians = chances[:, None] * (np.eye(10) - chances[:, :, None])
    expected = Z.T @ (weights * np.einsum("ijk,ik->ij", hessians, Z @ V))
    found = passed(SoftmaxHessianTimes(), chances, weights * chances, is_own, V)
    assert relative_error(found, expected) < 1e-13


def test_rows_are_drawn_by_their_weights_at_any_tiling():
    weights, targets = cm.asarray([[0.0], [1], [0], [3], [2], [0], [0]]), [0, 0.9, 1, 3.9, 4, 6]
    for tile in (2, 7):
        drawn = call(DrawRows(), weights, cm.asarray(targets))[0].compute(tile=tile)
        assert drawn.tolist() == [1, 1, 3, 3, 4, 4]


def test_the_exact_solver_takes_no_sample(states):
    logistic_regression(Z, LABELS, solver="newton-cholesky").coef.compute()
    assert not any(logistic_state(30).unpack(state).sure_curvature for state in states)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: ridge(X, np.where(y, np.inf, 0)), "y holds NaN"),
        (lambda: ridge(1e200 * X, y), "too large to square"),
        (lambda: logistic_regression(1e200 * X, y), "too large to square"),
    ],
)
def test_bad_values_are_named(fit, message):
    with pytest.raises(cm.CumulonError, match=message):
        fit()[0].compute()


def test_the_queue_admits_each_operator_only_with_shapes_that_agree():
    fits = [*(CALLS[name](X, y) for name in NAMES), logistic_regression(noise(70, 90), y)]
    fits.append(logistic_regression(X, np.arange(70) % 3))
    roots = [field.node for fit in fits for field in fit]
    exprs = [expr for expr in all_expressions(roots) if isinstance(expr.op, Shaped)]
    assert {type(expr.op) for expr in exprs} == {
        kind for kind in OPERATORS.values() if issubclass(kind, Shaped)
    }
    for expr in exprs:
        (rows, columns), stranger = expr.shape, cm.zeros((5, 7)).node
        assert is_well_formed(expr.op, expr.inputs, expr.form)
        assert not is_well_formed(expr.op, expr.inputs, ((rows + 1, columns), expr.dtype))
        assert not is_well_formed(expr.op, expr.inputs, (expr.shape, np.dtype(np.int8)))
        assert not is_well_formed(expr.op, (*expr.inputs[:-1], stranger), expr.form)
