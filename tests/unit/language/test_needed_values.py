"""Where Python or NumPy cannot go on without a lazy matrix's values."""

import numpy as np
import pytest
from scipy import special
from scipy.sparse import random_array

import cumulon as cm
from cumulon.language import evaluation
from cumulon.plans.ir.expression import all_expressions
from tests.support.helpers import assert_close
from tests.support.textbook.iterations import conjugate_gradients

A = np.random.default_rng(0).normal(size=(30, 6))
NEEDS = [
    (lambda X: 1 if X.sum() > 0 else 0, "cm.where, or loop with cm.iterate"),
    (lambda X: float(X.sum()), "lazy scalar"),
    (lambda X: f"{X.sum():.2f}", "lazy scalar"),
    (lambda X: range(X.argmax()), "lazy scalar"),
    (lambda X: np.nonzero(X > 0), r"cm.where\(mask"),
    (lambda X: np.where(X > 0), r"cm.where\(mask"),
    (lambda X: np.add(1, X[0] + X.sum(), out=np.ones(6)), "cm.asarray"),
    (lambda X: np.unwrap(X), "numpy.unwrap has no lazy form.*map_blocks"),
    (lambda X: np.fft.rfft(X), "numpy.fft.rfft has no lazy form.*map_blocks"),
    (lambda X: np.modf(X), "modf has no lazy form.*map_blocks"),
    (lambda X: np.pad(X, 1, "mean"), "numpy.pad has no lazy form.*map_blocks"),
    (lambda X: np.cov(X, fweights=np.full(6, 2)), r"here \(.*argument 'fweights'\)"),
    (lambda X: np.c_[X, X[:, 0]], "numpy.c_ .*np.column_stack"),
    (lambda X: np.r_[X, X], "numpy.r_ .*np.hstack"),
    (lambda X: np.mean([X.max(1), X.min(1)], axis=0), "np.stack"),
    (lambda X: special.softmax(X, 1), r"np.exp\(x - np.logaddexp.reduce"),
    (lambda X: np.linalg.svd(X).S, r"here \(svd needs full_matrices=False\)"),
    (
        lambda X: special.logsumexp(X),
        "scipy.special.logsumexp has no.*np.logaddexp.reduce",
    ),
]


@pytest.fixture
def runs(monkeypatch):
    """The flops of each run that nobody has asked for by name."""
    flops, run = [], evaluation._run
    monkeypatch.setattr(evaluation, "_run", lambda t, *rest: flops.append(t.flops) or run(t, *rest))
    return flops


@pytest.mark.parametrize(("call", "advice"), NEEDS)
def test_a_small_matrix_is_computed_and_any_other_names_the_line_and_the_lazy_way(call, advice):
    found, expected = call(cm.asarray(A) * 1), call(A)
    if isinstance(expected, str | range):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected)
    message = rf"test_needed_values.py:\d+: .*{advice}"
    with pytest.raises(TypeError, match=message):
        call(cm.placeholder(A.shape))
    with pytest.raises(MemoryError, match=message):
        call(cm.tanh(cm.random.normal(size=(10**5, 10**5)) @ cm.ones((10**5, 6))))


def test_a_value_is_computed_once_and_kept(runs):
    X = cm.asarray(A)
    G = X.T @ X
    view, total = G[1:], abs(G).sum()
    assert float(total) == pytest.approx(abs(A.T @ A).sum())
    assert total and int(total) == int(abs(A.T @ A).sum())
    assert len(runs) == 1
    assert cm.Program(G=G + 0, view=view).template.flops == G.size
    G *= 2
    assert_close(view.compute(), 2 * (A.T @ A)[1:])


def test_a_while_loop_does_each_round_once(runs):
    x, _ = conjugate_gradients(cm.asarray(A), cm.asarray(A[:, 0] ** 2))
    assert_close(x.compute(), np.linalg.solve(A.T @ A + np.eye(6), A.T @ A[:, 0] ** 2))
    assert len(runs) > 6 and len(set(runs[2:-2])) == 1
    assert len(all_expressions([x.node])) == 1


def test_keeping_changes_no_program_that_was_built_before():
    Y = cm.asarray(A) @ A.T
    program = cm.Program(Y=Y)
    assert Y.max() > 0
    assert program.template.flops > 0 == cm.Program(Y=Y).template.flops


def test_a_kept_matrix_still_protects_the_file_that_it_came_from(tmp_path):
    np.save(tmp_path / "X.npy", A)
    X = cm.load(tmp_path / "X.npy") + 1
    assert X.any()
    with pytest.raises(cm.CumulonError, match="overwrite"):
        cm.run(cm.Program(X=X), out=tmp_path)


def test_what_the_value_does_not_need_is_not_computed_for_it(runs):
    a, b = cm.asarray([4, 6]), cm.asarray([2, 0])
    quotients = a // b
    assert int(cm.where(b != 0, quotients, 0).sum()) == 2
    tall = cm.random.normal(size=(2000, 100), seed=0)
    products = tall @ tall.T
    assert float(np.trace(products)) == pytest.approx(2e5, 0.02)
    assert max(runs) < 1e7


def test_a_sparse_matrix_is_kept_sparse():
    S = random_array((9, 7), density=0.2, rng=np.random.default_rng(0), format="csr")
    doubled = (2 * cm.asarray(S)).T
    for function in (np.nonzero, np.flatnonzero, np.argwhere):
        np.testing.assert_array_equal(function(doubled), function(S.toarray().T))
    assert doubled.node.is_sparse and (doubled.compute() != 2 * S.T).nnz == 0


def test_only_one_element_is_a_truth_or_a_number():
    with pytest.raises(ValueError, match=r"\.any\(\) or \.all\(\)"):
        bool(cm.ones(2))
    with pytest.raises(TypeError, match="one element"):
        float(cm.ones(2))
    assert (cm.ones((1, 1)).item(), f"{cm.arange(4).sum():03d}") == (1.0, "006")
    assert (cm.eye(2) * 2).T.tolist() == [[2, 0], [0, 2]]


def test_a_numpy_array_that_is_changed_in_place_changes_for_all_its_names():
    weights = other_name = np.ones(6)
    weights -= cm.asarray(A).mean(axis=0)
    assert_close(other_name, 1 - A.mean(axis=0))
    with pytest.raises(TypeError, match="float64 into int64"):
        np.add(cm.ones(2), 1, out=np.zeros(2, int))
    with pytest.raises(ValueError, match=r"shape \(2, 2\) into \(2,\)"):
        np.add(cm.eye(2), 1, out=cm.zeros(2))


def test_a_function_with_no_lazy_form_can_change_a_lazy_matrix():
    X, expected = cm.asarray(A), A.copy()
    for each in (X, expected):
        np.place(each, A > 1, [7, 8])
        np.negative.at(each, [0])
    assert_close(X.compute(), expected)


def test_shapes_and_dtypes_need_no_values():
    X = cm.placeholder((10**6, 3), dtype=np.float32)
    assert (np.shape(X), np.ndim(X), np.size(X, 1), np.result_type(X, 1)) == (X.shape, 2, 3, "f4")


def test_the_array_api_makes_lazy_matrices():
    xp = (X := cm.placeholder((5, 3))).__array_namespace__()
    Y = xp.concat([xp.asarray(X, copy=True), xp.ones((1, 3), dtype=xp.float32, device=X.device)])
    Z = xp.linalg.solve(Y.mT @ Y + xp.eye(3), xp.std(xp.exp(Y), axis=0, correction=1))
    assert isinstance(xp.zeros(2, dtype=None), cm.Matrix)
    assert (type(Z), xp.reshape(Z, (3, 1)).shape) == (cm.Matrix, (3, 1))
    with pytest.raises(ValueError, match="1999"):
        X.__array_namespace__(api_version="1999")


def normals(*shape):
    return cm.random.normal(size=shape, seed=0)


@pytest.mark.parametrize(
    "slow_vector",
    [
        lambda: (normals(10**6, 10**4) @ np.ones((10**4, 2)))[:, 0],
        lambda: np.sin(cm.arange(10**5)[:, None] + cm.arange(1e5)).sum(axis=1),
        lambda: cm.iterate(np.cos, cm.ones(10**4), max_iter=10**6).state,
    ],
    ids=["random numbers", "a slow function", "a long loop"],
)
def test_slow_work_of_few_flops_is_not_started_silently(slow_vector, monkeypatch):
    monkeypatch.setattr(evaluation, "_run", None)
    vector = slow_vector()
    assert cm.Program(v=vector).template.flops < evaluation.SMALL_RUN_FLOPS
    with pytest.raises(MemoryError, match=r"numpy\.r_ .* min on one core, too much to start sil"):
        np.r_[0, vector]
    with pytest.raises(MemoryError, match="too much to start silently"):
        float(vector.sum())


def test_a_large_product_is_quick_enough_but_a_slow_look_at_labels_is_not(monkeypatch):
    monkeypatch.setattr(evaluation, "_run", lambda *_: [np.ones((3000, 3000))])
    assert np.asarray(normals(3000, 3000) @ normals(3000, 3000).T).all()
    assert evaluation.compute_if_cheap(normals(10**4, 5 * 10**4).sum(axis=0).node) is None


def test_a_tiny_loop_with_a_generous_limit_is_computed():
    root = cm.iterate(lambda x: (x + 2 / x) / 2, 1.0, 10**6, lambda old, new: old == new).state
    assert float(root) == pytest.approx(2**0.5)
