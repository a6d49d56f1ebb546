"""Logistic regression with more than two classes, and with weights."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.linear_model import LogisticRegression

import cumulon as cm
from cumulon.algorithms import logistic_regression
from cumulon.language.needed_values import planning
from tests.support.helpers import relative_error
from tests.support.marks import slow
from tests.unit.algorithms.support import (
    DENSE,
    SPARSE,
    computed,
    counts,
    noise,
    program_of,
    treat_as_wide,
)

X = counts(90, 5) + 0.0
SCORES = X @ noise(5, 4) + noise(90, 4, seed=1)
y = np.array([-3, 2, 7, 50])[SCORES.argmax(axis=1)]
WEIGHTS = 100 * np.maximum(noise(90, seed=2) + 1, 0)


def assert_like_scikit_learn(X, y, solver="auto", sample_weight=None, error=1e-6, **options):
    found = computed(
        logistic_regression(X, y, solver=solver, sample_weight=sample_weight, **options)
    )
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12, **options)
    expected.fit(X, y, sample_weight)
    assert (found.coef.shape, found.intercept.shape) == (
        expected.coef_.shape,
        expected.intercept_.shape,
    )
    assert relative_error(found.coef, expected.coef_) < error
    np.testing.assert_allclose(found.intercept, expected.intercept_, rtol=error, atol=error)
    assert found.classes.tolist() == expected.classes_.tolist()
    assert found.converged


@pytest.mark.parametrize(
    ("store", "solver", "weights", "fit_intercept"),
    [
        (DENSE, "auto", None, True),
        (SPARSE, "newton-cg", WEIGHTS, True),
        slow(SPARSE, "auto", WEIGHTS, False),
        slow(SPARSE, "auto", None, True),
        slow(DENSE, "newton-cg", None, False),
    ],
)
def test_four_classes(store, solver, weights, fit_intercept):
    assert_like_scikit_learn(store(X), y, solver, weights, C=0.01, fit_intercept=fit_intercept)


@pytest.mark.parametrize("solver", ["auto", slow("newton-cholesky")])
def test_four_classes_of_wide_data(solver, monkeypatch):
    treat_as_wide(monkeypatch)
    assert_like_scikit_learn(X, y, solver, WEIGHTS, C=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "newton-cg"])
@pytest.mark.parametrize("load", [load_wine, load_digits])
def test_unscaled_real_data(load, solver):
    assert_like_scikit_learn(*load(return_X_y=True), solver, error=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "newton-cg"])
def test_equal_constant_far_and_very_large_columns(solver):
    data = np.c_[1e12 * X[:, :4], 1e12 * X[:, 0], np.full(90, 1e12 + 0.1)] + 1e15
    mixed = np.arange(90) % 3
    found = logistic_regression(data, mixed, solver=solver).coef.compute()
    expected = LogisticRegression(C=1e24, solver="newton-cg", tol=1e-12).fit(X[:, :4], mixed).coef_
    shared = expected[:, [0, 1, 2, 3, 0, 0]] * [0.5, 1, 1, 1, 0.5, 0]
    np.testing.assert_allclose(found * 1e12, shared, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "newton-cg"])
def test_separable_wide_data_in_large_units_reach_the_optimum(solver):
    data, is_own = 1e6 * noise(6, 9), np.tile(np.eye(3), (2, 1))
    found = computed(logistic_regression(data, is_own.argmax(axis=1), solver=solver))
    misses = softmax(data @ found.coef.T + found.intercept, axis=1) * (1 - is_own)
    residuals = is_own * misses.sum(axis=1, keepdims=True) - misses
    assert relative_error(found.coef, residuals.T @ data) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "newton-cg"])
@pytest.mark.parametrize("C", [1e10, 1e30])
def test_a_class_that_stands_apart_with_hardly_a_penalty(C, solver):
    data, labels = load_iris(return_X_y=True)
    found = logistic_regression(data, labels, C=C, solver=solver).predict_proba(data).compute()
    others = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(
        data[50:], labels[50:]
    )
    np.testing.assert_allclose(found[50:, 1:], others.predict_proba(data[50:]), atol=1e-6)
    np.testing.assert_allclose(found[:50, 0], 1)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "newton-cg"])
def test_a_flat_direction_that_takes_in_the_intercepts(solver):
    assert_like_scikit_learn(X[:, :4], y, solver, error=1e-2, C=1e8)


@pytest.mark.usefixtures("any_width")
@pytest.mark.parametrize(
    ("shape", "store", "solver", "scale"),
    [
        ((90, 5), SPARSE, "auto", 1),
        slow((12_000, 30), DENSE, "auto", 1e-4),
        ((1500, 80), DENSE, "auto", 1e-3),
        slow((90, 5), DENSE, "newton-cg", 1),
    ],
)
def test_weights_with_two_classes(shape, store, solver, scale):
    data, weights = 3 + noise(*shape), scale * np.resize(WEIGHTS, shape[0])
    labels = data[:, :3].sum(axis=1) + 2 * noise(shape[0], seed=1) > 9
    assert_like_scikit_learn(store(data), labels, solver, weights, 1e-4)


def test_weights_are_matched_by_ids():
    table, weights = pd.DataFrame(X, -np.arange(90)), pd.Series(WEIGHTS, -np.arange(90))
    fits = (logistic_regression(table, y > 2, sample_weight=w) for w in (weights[::-1], WEIGHTS))
    np.testing.assert_allclose(*cm.compute(*(fit.coef for fit in fits)))


def test_labels_of_text():
    table = pd.DataFrame(X[:, :2], -np.arange(90))
    names = pd.Series(np.where(y > 2, "high", "low"), table.index, "category")
    fit = logistic_regression(table, names[::-1], classes=["low", "high"])
    found, expected = cm.compute(fit).predict(table), LogisticRegression().fit(table, names)
    assert fit.classes.tolist() == ["high", "low"]
    assert found.compute().tolist() == expected.predict(table).tolist()
    assert "classes" in program_of(fit).outputs


def fingerprint(y, **options):
    return program_of(logistic_regression(X, y, **options)).template.fingerprint


def test_a_plan_for_a_placeholder_fits_the_data_and_looking_changes_no_graph(tmp_path):
    unknown = cm.placeholder(90, dtype=y.dtype)
    np.save(tmp_path / "y.npy", y)
    with planning():
        assert fingerprint(cm.load(tmp_path / "y.npy")) == fingerprint(unknown, classes=4)
    assert fingerprint(cm.asarray(y).clip(2, 3) * 2) == fingerprint(unknown.clip(2, 3) * 2)


def test_a_large_y_is_not_looked_at(monkeypatch):
    monkeypatch.setattr("cumulon.language.evaluation._run", lambda *_: pytest.fail("it computed"))
    assert len(logistic_regression(cm.ones((10**8, 2)), cm.arange(10**8) % 3).classes) == 2


def test_listed_classes_come_back_in_order():
    found = logistic_regression(X, y.astype(np.int8), classes=[7, 50, -3, 2]).classes.compute()
    assert (found.tolist(), found.dtype) == ([-3, 2, 7, 50], np.int8)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (y, {"classes": 2}, "exactly two classes.*classes="),
        (y, {"classes": 3}, "exactly 3 classes"),
        (y, {"classes": 5}, "exactly 5 classes"),
        (np.where(y == 7, np.nan, y), {"classes": 4}, "no NaN"),
        (y, {"classes": [-3, 2, 7, 7]}, "not in classes"),
        (y.astype(str), {"classes": ["2", "7"]}, "must list the labels of y"),
        (y, {"classes": [1]}, "classes must list"),
        (y, {"classes": 1}, "classes must be at least 2"),
        (SCORES[:, 0], {}, "fractions"),
        (y > 2, {"sample_weight": WEIGHTS[1:]}, "sample_weight must have shape"),
        (y > 2, {"sample_weight": WEIGHTS - 1}, "negative"),
        (y > 2, {"sample_weight": y > 2}, "0 throughout one of the classes"),
    ],
)
def test_bad_classes_and_weights_are_refused(labels, options, message):
    with pytest.raises(ValueError, match=f"test_classes_and_weights.py:.*{message}"):
        fit = logistic_regression(X, labels, **options)
        (fit.classes if "classes" in options else fit.coef).compute()
