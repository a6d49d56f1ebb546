"""The results' methods, against scikit-learn's with the same fitted values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA, TruncatedSVD
from sklearn.linear_model import LogisticRegression, Ridge

import cumulon as cm
from cumulon import algorithms
from tests.support.marks import slow
from tests.unit.algorithms.support import counts, noise

NAMES = ["w", "x", "y", "z"]
X, NEW = counts(40, 4) + abs(noise(40, 4)), counts(7, 4, seed=1) + 0.0
TABLE, Y = pd.DataFrame(X, columns=NAMES), X @ noise(4, 3) + noise(40, 3, seed=1)
SHUFFLED = pd.DataFrame(NEW, list("abcdefg"), NAMES).iloc[:, [2, 0, 3, 1]]
CLASSIFY = ["predict", "predict_proba", "predict_log_proba", "decision_function"]
EXACT = {"solver": "newton-cholesky", "tol": 1e-12}
FITS = {
    "ridge": (lambda X: algorithms.ridge(X, Y[:, 0]), Ridge().fit(X, Y[:, 0]), ["predict"]),
    "targets": (lambda X: algorithms.ridge(X, Y), Ridge().fit(X, Y), ["predict"]),
    "two classes": (
        lambda X: algorithms.logistic_regression(X, Y[:, 0] > 0),
        LogisticRegression(**EXACT).fit(X, Y[:, 0] > 0),
        CLASSIFY,
    ),
    "three classes": (
        lambda X: algorithms.logistic_regression(X, 5 * (np.arange(40) % 3)),
        LogisticRegression(**EXACT).fit(X, 5 * (np.arange(40) % 3)),
        CLASSIFY,
    ),
    "kmeans": (
        lambda table: algorithms.kmeans(table, 3, init=X[:3]),
        KMeans(3, init=X[:3]).fit(X),
        ["predict", "transform"],
    ),
    "pca": (lambda X: algorithms.pca(X, 2), PCA(2).fit(X), ["transform"]),
}


@pytest.mark.parametrize("name", FITS)
def test_a_computed_fit_matches_columns_by_id_and_takes_sparse_rows(name):
    call, peer, methods = FITS[name]
    fit = pickle.loads(pickle.dumps(cm.compute(call(TABLE))))
    given = SHUFFLED, sparse.csr_array(NEW)
    lazy = [getattr(fit, method)(rows) for method in methods for rows in given]
    assert all(each.row_labels.tolist() == list("abcdefg") for each in lazy[::2])
    expected = [getattr(peer, method)(NEW) for method in methods for _ in given]
    for found, wanted in zip(cm.compute(*lazy), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in FITS if name != "three classes"])
def test_a_lazy_fit_keeps_a_large_sparse_matrix_sparse(name):
    call, _, methods = FITS[name]
    rows = cm.placeholder((10**7, 4), density=1e-3)
    template = cm.Program(found=getattr(call(X), methods[0])(rows)).template
    assert all(m.density or m.shape not in (rows.shape, rows.T.shape) for m in template.matrices)


def test_columns_picked_from_the_fitted_matrix_are_matched_too():
    table = cm.asarray(TABLE)
    fit = algorithms.ridge(table, Y[:, 0])
    np.testing.assert_allclose(*cm.compute(fit.predict(table[:, ::-1]), fit.predict(X)))
    with pytest.raises(ValueError, match=r"test_predictions.py:\d+: cannot match the ids"):
        fit.predict(TABLE.rename(columns={"x": "other"}))


def test_projections_and_their_inverses():
    fits = algorithms.pca(TABLE, 2), algorithms.rsvd(TABLE, 2, random_state=0)
    for fit, peer in zip(fits, (PCA(2), TruncatedSVD(2, algorithm="arpack")), strict=True):
        back = fit.inverse_transform(fit.transform(SHUFFLED))
        assert (back.row_labels[0], back.column_labels.tolist()) == ("a", NAMES)
        expected = peer.fit(X).inverse_transform(peer.transform(NEW))
        np.testing.assert_allclose(back.compute(), expected, atol=1e-6)


def test_nmf_finds_the_rows_of_w_under_its_penalty():
    options = {"alpha_W": 0.1, "l1_ratio": 0.5, "init": "random", "random_state": 0}
    fit = cm.compute(algorithms.nmf(TABLE, 2, max_iter=5, **options))
    peer = NMF(2, tol=1e-10, max_iter=5000, **options).fit(X)
    peer.components_ = fit.H
    for found in cm.compute(fit.transform(SHUFFLED), fit.transform(sparse.csr_array(NEW))):
        np.testing.assert_allclose(found, peer.transform(NEW), atol=1e-4)


def test_nmf_after_a_fit_with_a_mask():
    fit = cm.compute(algorithms.nmf(TABLE, 2, mask=X > 0.5, max_iter=5, random_state=0))
    with pytest.raises(ValueError, match="mask="):
        fit.transform(NEW)
    rows, mask = TABLE[:3].iloc[:, ::-1], ~np.eye(3, 4, dtype=bool)
    W = fit.transform(rows.where(mask), mask=mask).compute()
    for found, row, kept in zip(W, X, mask[:, ::-1], strict=False):
        np.testing.assert_allclose(found, optimize.nnls(fit.H.T[kept], row[kept])[0], atol=0.02)


@pytest.mark.usefixtures("any_width")
def test_kmeans_predicts_far_from_the_origin():
    fit = algorithms.KMeansResult(1e9 + np.eye(3), *[None] * 4)
    assert fit.predict(1e9 + 0.01 * np.eye(3)[::-1]).compute().tolist() == [2, 1, 0]


@pytest.mark.parametrize("name", ["two classes", slow("three classes"), "kmeans"])
def test_a_row_with_nan_gets_no_label(name):
    with pytest.raises(ValueError, match="X holds NaN"):
        FITS[name][0](X).predict(np.where(NEW, NEW, np.nan)).compute()


@pytest.mark.parametrize("rows", [NEW[0], NEW[:, 1:], NEW[:0]])
def test_rows_of_another_shape_are_refused(rows):
    with pytest.raises(ValueError, match=r"test_predictions.py:\d+: X must be .* 4 columns"):
        algorithms.pca(X, 2).transform(rows)
