import numpy as np
import pytest
from scipy import sparse
from sklearn.decomposition import NMF

import cumulon as cm
from cumulon.algorithms import nmf
from tests.support.helpers import relative_error
from tests.support.marks import slow
from tests.unit.algorithms.support import STORAGES, computed, counts, jobs_in_loops

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def factors(shape, rank, seed=0):
    rng = np.random.default_rng(seed)
    return {"W": rng.random((shape[0], rank)), "H": rng.random((rank, shape[1]))}


def assert_like_scikit_learn(X, rank, error, solver="mu", **options):
    start = factors(X.shape, rank)
    result = computed(nmf(X, rank, **start, solver=solver, **options))
    model = NMF(rank, init="custom", solver=solver, **options)
    W = model.fit_transform(cm.asarray(X).compute(), **start)
    assert relative_error(result.W, W) < error
    assert relative_error(result.H, model.components_) < error
    assert result.reconstruction_err == pytest.approx(model.reconstruction_err_, rel=error)
    assert result.n_iter == model.n_iter_
    return result


@pytest.mark.parametrize(
    ("shape", "store", "scale"),
    [((120, 12), np.asarray, 1e-12), ((12, 120), sparse.csr_array, 1e12)],
)
def test_the_defaults_reach_scikit_learns_optimum_at_any_scale(shape, store, scale):
    X = counts(*shape)
    result = computed(nmf(store(X * scale), 3, random_state=0))
    expected = NMF(3, tol=1e-10, max_iter=2000, random_state=0).fit(X).reconstruction_err_
    error = np.linalg.norm(X - result.W @ result.H / scale)
    assert error == pytest.approx(expected, rel=1e-3)
    assert result.reconstruction_err / scale == pytest.approx(error)
    assert result.converged


@pytest.mark.parametrize(("rank", "most"), [(1, 1e-13), slow(2, 1e-4)])
def test_an_exact_product_is_found(rank, most):
    X = np.matmul(*factors((30, 20), rank).values())
    result = computed(nmf(X, rank, random_state=0))
    assert result.reconstruction_err < most * np.linalg.norm(X)
    assert result.converged


def test_a_large_offset_does_not_end_the_fit():
    X = 1e7 + np.matmul(*factors((30, 20), 2).values())
    result = computed(nmf(X, 3, random_state=0))
    assert result.reconstruction_err < np.linalg.norm(X - X.mean())


@pytest.mark.parametrize("solver", ["mu", "cd"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 12, "tol": 0},
        {"max_iter": 9, "alpha_W": 0.01, "l1_ratio": 0.3},
        {"max_iter": 9, "alpha_H": 0.02},
    ],
)
def test_limits_and_penalties(options, solver):
    assert_like_scikit_learn(counts(40, 30), 3, 1e-10, solver, **options)


def test_a_penalty_that_raises_the_error_does_not_end_the_fit():
    X, options = counts(40, 30), {"alpha_W": 0.05, "random_state": 0}
    expected = NMF(2, tol=1e-10, max_iter=2000, **options).fit(X).components_
    assert relative_error(nmf(X, 2, tol=1e-8, **options).H.compute(), expected) < 1e-2


def test_a_factor_of_several_bands_is_swept_like_one(monkeypatch):
    monkeypatch.setattr("cumulon.algorithms._factors.nmf.BAND_ELEMENTS", 30)
    assert_like_scikit_learn(counts(40, 30), 3, 1e-10, "cd", max_iter=3)


def test_a_limit_between_two_checks_is_kept_and_warns():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = assert_like_scikit_learn(counts(40, 30), 3, 1e-10, max_iter=23)
    assert (result.n_iter, result.converged) == (23, False)


@pytest.mark.parametrize("store_mask", STORAGES)
@pytest.mark.parametrize("store", STORAGES)
def test_masked_updates_never_see_what_is_hidden(store, store_mask):
    X, mask, start = counts(90, 60, seed=1) + 1.0, counts(90, 60) > 0, factors((90, 60), 3)
    mask[0] = False
    W, H = start.values()
    for _ in range(5):
        W = W * ((mask * X) @ H.T) / ((mask * (W @ H)) @ H.T + 1e-300)
        H = H * (W.T @ (mask * X)) / (W.T @ (mask * (W @ H)))
    ratings = store(np.where(mask, X, np.nan))
    result = computed(nmf(ratings, 3, mask=store_mask(mask), max_iter=5, **start))
    assert relative_error(result.W @ result.H, W @ H) < 1e-12
    assert result.reconstruction_err == pytest.approx(np.linalg.norm(mask * (X - W @ H)))


def test_hidden_ratings_are_predicted():
    W, H = factors((80, 70), 2, seed=5).values()
    ratings = sparse.csr_array(W @ H * (np.random.default_rng(0).random((80, 70)) < 0.4))
    result = computed(nmf(ratings, 2, mask=ratings, max_iter=100, tol=0, random_state=0))
    assert relative_error(result.W @ result.H, W @ H) < 0.05


def test_a_matrix_of_zeros_has_factors_of_zeros():
    result = computed(nmf(np.zeros((4, 3)), 2))
    assert not (result.W.any() or result.H.any() or result.reconstruction_err)
    assert result.converged


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    ("shape", "density"), [((4_780_000, 250_000), 1e-3), ((5000, 400), 1), ((400, 5000), 0.05)]
)
def test_an_iteration_is_at_most_the_papers_six_jobs(shape, density, is_masked):
    V = cm.placeholder(shape, density)
    result = nmf(V, 100, mask=V if is_masked else None, init="random")
    iteration, _ = jobs_in_loops(result)
    assert 2 <= iteration <= 6


@pytest.mark.slow
def test_word_counts(reuters):
    assert_like_scikit_learn(reuters, 5, 1e-9, tol=0, max_iter=20)
