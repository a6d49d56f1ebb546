import numpy as np
import pytest
from scipy.sparse.linalg import svds
from sklearn.utils.extmath import randomized_svd

import cumulon as cm
from cumulon.algorithms import rsvd
from tests.support.helpers import relative_error
from tests.support.marks import slow
from tests.unit.algorithms.support import DENSE, SPARSE, computed, counts, noise


@pytest.mark.parametrize(
    ("shape", "store"),
    [((150, 40), DENSE), ((40, 150), SPARSE), slow((150, 40), SPARSE), slow((40, 150), DENSE)],
)
def test_triplets_and_signs_are_scikit_learns(shape, store):
    M = counts(shape[0], 8) @ counts(8, shape[1], seed=1)
    expected = randomized_svd(M.astype(float), 5, random_state=0)
    for ours, theirs in zip(computed(rsvd(store(M), 5, random_state=0)), expected, strict=True):
        assert relative_error(ours, theirs) < 1e-10


def test_small_singular_values_survive_the_power_iterations():
    rng = np.random.default_rng(0)
    U, V = (np.linalg.qr(rng.normal(size=(n, 12))).Q for n in (90, 70))
    values = 10.0 ** -np.arange(12)
    S = rsvd(U * values @ V.T, 11, n_oversamples=1, random_state=0).S.compute()
    np.testing.assert_allclose(S, values[:11], rtol=1e-5)


def test_a_matrix_of_lower_rank_still_gets_orthonormal_vectors():
    U, S, Vh = computed(rsvd(np.ones((9, 6)), 3, n_iter=0, random_state=0))
    np.testing.assert_allclose(S, [54**0.5, 0, 0], atol=1e-12)
    np.testing.assert_allclose([U.T @ U, Vh @ Vh.T], [np.eye(3)] * 2, atol=1e-12)


def test_a_stiffness_matrix_against_arpack(shared):
    M = cm.load(shared / "matrices" / "bcsstk13.mtx")
    U, S, Vh = computed(rsvd(M, 6, n_iter=30, n_oversamples=20, random_state=0))
    assert relative_error(S, svds(M.compute(), 6, rng=0)[1][::-1]) < 1e-10
    assert relative_error(M.compute() @ Vh.T, U * S) < 1e-6


@pytest.mark.slow
def test_the_defaults_converge_on_word_counts(reuters):
    exact = svds(reuters.compute().astype(float), 10, rng=0)[1][::-1]
    assert relative_error(rsvd(reuters, 10, random_state=0).S.compute(), exact) < 1e-12


@pytest.mark.parametrize(("scale", "n_oversamples"), [(1e-12, 10), slow(1e12, 2)])
def test_a_flat_spectrum_converges_at_any_scale(scale, n_oversamples):
    M = noise(120, 90)
    U, S, Vh = computed(rsvd(M * scale, 3, n_oversamples=n_oversamples, random_state=0))
    u, s, vh = np.linalg.svd(M, full_matrices=False)
    assert relative_error(U * S @ Vh / scale, u[:, :3] * s[:3] @ vh[:3]) < 1e-5


def test_more_tied_values_than_vectors():
    M = np.diag(np.r_[np.ones(20), np.linspace(0.9, 0, 30)])
    _, S, Vh = computed(rsvd(M, 3, random_state=0))
    assert pytest.approx(1) == S
    assert abs(Vh[:, 20:]).max() < 1e-6


@pytest.mark.parametrize("value", [0, 1])
def test_values_that_are_only_rounding_count_as_converged(value):
    U, S, _ = computed(rsvd(np.full((25, 16), value), 3, random_state=0))
    np.testing.assert_allclose(S, [20 * value, 0, 0], atol=1e-12)
    np.testing.assert_allclose(U.T @ U, np.eye(3), atol=1e-12)
