"""Lines of NumPy code that go beyond a function's usual call, against NumPy itself."""

from collections import Counter, deque

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, special

import cumulon as cm
from cumulon.language.needed_values import planning

A = np.random.default_rng(0).normal(size=(4, 4))


def changed(view_of):
    def case(X):
        view = view_of(X)
        X[1] = 5
        view[::2] += 1
        return X, view

    return case


def partitioned(X):
    X.partition(2, axis=0)
    return X[2]


def labels(X):
    return X.argmax(axis=1)


LAZY = {
    "list of scalars": lambda X: (np.dot([X.sum(), 2], X[:2]), X[[labels(X)[0], 1]]),
    "list of rows": lambda X: (X[:2] + [X[0], np.ones(4)], X[:2, :2] @ [[X[0, 0], 0], [0, 1]]),  # noqa: RUF005
    "ravel by columns": lambda X: (X.ravel("F"), X.flatten("F"), np.ravel(X[1:], order="F")),
    "ravel as in memory": lambda X: (
        np.ravel(X.T, order="K"),
        X.T.ravel("A"),
        X[1:, 1:].T.ravel("A"),
    ),
    "reshape by columns": lambda X: (X.reshape(2, 8, order="F"), np.reshape(X, (8, -1), "F")),
    "options of copies": lambda X: (X.copy("F"), X.astype("f4", order="C", copy=False)),
    "parts of a real number": lambda X: (X.real, X.imag, X.conj(), np.real(X), np.imag(X)),
    "shifts": lambda X: (labels(X) << 2, labels(X) >> 1, 1 << labels(X)),
    "divmod": lambda X: (*divmod(labels(X), 2), *divmod(7, X)),
    "clip beyond the dtype": lambda X: labels(X).astype("u1").clip(-5).clip(max=300),
    "close to a Python number": lambda X: np.isclose(np.full_like(X, 0.1, "f4"), 0.1, 0, 0),
    "weights for turned axes": lambda X: np.average(X[1:], (1, 0), abs(X[:, 1:])),
    "partition in place": partitioned,
    "einsum's diagonal": changed(lambda X: np.einsum("ii->i", X)),
    "einsum's transpose": changed(lambda X: np.einsum("ij->ji", X)),
    "flipud": changed(np.flipud),
    "hsplit": changed(lambda X: np.hsplit(X, 2)[1]),
    "swapaxes": changed(lambda X: np.swapaxes(X, 0, -1)),
    "real": changed(np.real),
    "astype without a copy": changed(lambda X: np.astype(X, float, copy=False)),
}
COMPUTED = {
    "text": lambda X: (np.where(X > 0, "yes", "no"), np.array_equal(X, None)),
    "three dimensions": lambda X: (np.dot(X, np.ones((2, 4, 3))), np.ones((2, 4, 4)) * X),
    "complex numbers": lambda X: (np.dot(X, 1j * A), special.wofz(X), np.zeros_like(X, complex)),
    "out by position": lambda X: np.sum(X, 0, None, np.zeros(4)),
    "several shifts": lambda X: np.roll(X, np.array([1, 2])),
    "a lazy length": lambda X: np.tile(X, labels(X).max()),
    "votes": lambda X: (Counter(labels(X)).most_common(1)[0][1], len(set(labels(X)))),
    "in": lambda X: (A[2, 1] in X, 9 in X),
    "items": lambda X: (X.item(6), X.item(-1, 2), X.item((1, 3)), X.nbytes),
    "argwhere of a scalar": lambda X: np.argwhere(X.sum()),
    "a queue of operands": lambda X: np.dstack(deque([X, X])),
    "a gradient for compiled code": lambda X: (
        optimize.minimize(
            lambda w: ((w - X[0]) @ (w - X[0]), 2 * (w - X[0])), A[1], jac=True, method="L-BFGS-B"
        ).x
    ),
    "toeplitz": lambda X: linalg.toeplitz(X[0]),
}


def assert_same(found, expected):
    found, expected = (each if isinstance(each, tuple) else (each,) for each in (found, expected))
    for ours, numpys in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if numpys.dtype.kind == "f":
            np.testing.assert_allclose(ours, numpys, 1e-12, 1e-12, strict=True)
        else:
            np.testing.assert_array_equal(ours, numpys, strict=True)


@pytest.mark.parametrize("name", LAZY)
def test_an_idiom_stays_lazy(name):
    LAZY[name](cm.placeholder(A.shape))
    with planning():
        found = LAZY[name](cm.asarray(A))
    assert_same(found, LAZY[name](A.copy()))


@pytest.mark.parametrize("name", COMPUTED)
def test_what_has_no_lazy_form_gets_a_small_matrixs_values(name):
    assert_same(COMPUTED[name](cm.asarray(A) * 1), COMPUTED[name](A.copy()))


@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:, 1:]])
def test_flat_is_a_view_even_where_ravel_is_a_copy(key):
    lazy, expected = cm.asarray(A), A.copy()
    for X in lazy, expected:
        X[key].T.flat[1::5] += 1
    assert_same(lazy, expected)


def test_a_dtype_option_does_not_cut_real_numbers_off():
    for call in (
        lambda X: np.add(X, X, dtype=int),
        lambda X: np.add(labels(X), 0.5, dtype=int),
        lambda X: np.vstack([X, X], dtype=int),
    ):
        with pytest.raises(TypeError, match="same_kind"):
            call(cm.asarray(A))


def test_the_lazy_ways_to_write_scipys_functions_give_their_values():
    x = np.array([[1000, 999, -np.inf], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1]])
    assert_same(np.logaddexp.reduce(cm.asarray(x), 1), special.logsumexp(x, 1))
    X = cm.asarray(500 * A)
    assert_same(np.exp(X - np.logaddexp.reduce(X, 1, keepdims=True)), special.softmax(500 * A, 1))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda X: X.max(where=X > 0), ValueError),
        (lambda X: X.sum(where=X), TypeError),
        (lambda X: X[0].sum(where=X > 0), ValueError),
        (lambda X: X.sum(initial=X[0]), ValueError),
        (lambda X: labels(X).max(initial=-np.inf), OverflowError),
        (lambda X: np.pad(X, -1), ValueError),
        (lambda X: np.pad(X, (1, 2, 3)), ValueError),
        (lambda X: np.searchsorted(X, 1), ValueError),
        (lambda X: np.searchsorted(X[0], 1, "middle"), ValueError),
    ],
)
def test_an_option_that_numpy_refuses_is_refused_on_its_line(call, error):
    with pytest.raises(error):
        call(A)
    with pytest.raises(error, match=r"test_numpy_idioms.py:\d+: "):
        call(cm.placeholder(A.shape))


def test_a_mask_of_a_reduction_is_matched_by_its_ids():
    table = pd.DataFrame(A, index=list("abcd"))
    means = cm.asarray(table).mean(axis=1, where=table[::-1] > -0.6)
    assert means.row_labels.tolist() == list("abcd")
    assert_same(means, A.mean(axis=1, where=A > -0.6))


def test_logaddexp_reduce_keeps_a_tiny_term():
    x = np.array([[0, -50], [-30, 0], [3, 3], [np.inf, np.inf], [-np.inf, -np.inf], [np.nan, 1]])
    found = np.logaddexp.reduce(cm.asarray(x), axis=1).compute()
    np.testing.assert_allclose(found, special.logsumexp(x, axis=1), rtol=1e-14)


def test_full_like_matches_its_values_by_their_ids():
    table = pd.DataFrame(A, index=list("abcd"))
    assert_same(np.full_like(cm.asarray(table), cm.asarray(table[::-1])), A)


def test_bincount_builds_the_program_that_was_planned():
    def program():
        y = labels(cm.asarray(A) @ A)
        return cm.Program(counts=np.bincount(y, minlength=4), y=y)

    with planning():
        planned = program()
    assert program().template.fingerprint == planned.template.fingerprint
    assert_same(cm.run(planned)["counts"], np.bincount(labels(A @ A), minlength=4))
