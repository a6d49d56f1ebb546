import numpy as np
import pytest
from scipy import linalg
from scipy.linalg import lapack
from sklearn.decomposition import PCA

from cumulon.algorithms import pca
from tests.support.helpers import relative_error
from tests.support.marks import slow
from tests.unit.algorithms.support import DENSE, SPARSE, centred, computed, counts, dense, noise

pytestmark = pytest.mark.usefixtures("any_width")


def assert_like_scikit_learn(X, rank, error, **options):
    expected = PCA(rank, svd_solver="full").fit(dense(X.compute() if hasattr(X, "node") else X))
    for name, value in computed(pca(X, rank, **options))._asdict().items():
        assert value.shape == np.shape(getattr(expected, f"{name}_"))
        assert relative_error(value, getattr(expected, f"{name}_")) < error, name


@pytest.mark.parametrize("solver", ["auto", "full", "randomized"])
@pytest.mark.parametrize(("shape", "store"), [((300, 30), DENSE), ((30, 300), SPARSE)])
def test_every_field_is_scikit_learns(shape, store, solver):
    options = {"svd_solver": solver, "n_oversamples": 26, "random_state": 0}
    assert_like_scikit_learn(store(counts(*shape)), 4, 1e-10, **options)


@pytest.mark.parametrize("solver", ["auto", "full", "randomized"])
@pytest.mark.parametrize("shape", [(600, 12), (12, 600)])
def test_a_large_offset_costs_no_accuracy(shape, solver):
    X = 1e8 + np.random.default_rng(0).normal(size=shape)
    assert_like_scikit_learn(X, 3, 1e-9, svd_solver=solver, random_state=0)


def test_by_default_all_components_are_kept():
    result = computed(pca(counts(6, 20)))
    np.testing.assert_allclose(result.components @ result.components.T, np.eye(6), atol=1e-12)
    assert result.explained_variance_ratio.sum() == pytest.approx(1)
    assert result.noise_variance == 0


def test_constant_data_explains_nothing():
    assert computed(pca(np.ones((5, 3)), 2)).explained_variance_ratio.tolist() == [0, 0]


def test_unscaled_wine(wine):
    assert_like_scikit_learn(wine[0], 8, 1e-7)


@pytest.mark.slow
def test_sparse_mushrooms(mushrooms):
    result, expected = computed(pca(mushrooms[0], 8)), PCA(8).fit(dense(mushrooms[0].compute()))
    assert relative_error(result.explained_variance, expected.explained_variance_) < 1e-12
    # Complementary columns tie for the largest entry, which leaves scikit-learn's sign to rounding.
    assert relative_error(abs(result.components @ expected.components_.T), np.eye(8)) < 1e-10


@pytest.mark.slow
def test_wide_word_counts(reuters):
    assert_like_scikit_learn(reuters, 8, 1e-10)


def assert_like_a_full_svd(X, rank, error, store=np.asarray, **options):
    """Each component on its own. With the longest columns first, QR iteration keeps small ones."""
    order = np.argsort(-X.std(axis=0))
    _, values, axes = linalg.svd(centred(X)[:, order], False, lapack_driver="gesvd")
    result = computed(pca(store(X), rank, random_state=0, **options))
    np.testing.assert_allclose(result.singular_values, values[:rank], rtol=error)
    cosines = (result.components[:, order] * axes[:rank]).sum(axis=1)
    np.testing.assert_allclose(abs(cosines), 1, rtol=error)


def test_a_flat_spectrum():
    X = np.random.default_rng(0).normal(size=(1100, 1010))
    variances, axes = linalg.eigh(np.cov(X.T), subset_by_index=(1008, 1009))
    result = computed(pca(X, 2, random_state=0))
    np.testing.assert_allclose(result.explained_variance, variances[::-1], rtol=1e-9)
    np.testing.assert_allclose(abs(result.components @ axes[:, ::-1]), np.eye(2), atol=1e-5)


@pytest.mark.parametrize("solver", ["covariance_eigh", "full", "randomized"])
def test_units_from_1e_minus_12_to_1e12(solver):
    units = np.random.default_rng(0).permutation(np.logspace(-12, 12, 30))
    assert_like_a_full_svd(noise(80, 30) * units, 30, 1e-8, svd_solver=solver)


@pytest.mark.parametrize(
    ("shape", "solver"),
    [
        ((90, 50), "covariance_eigh"),
        ((50, 90), "randomized"),
        slow((50, 90), "covariance_eigh"),
        slow((90, 50), "randomized"),
    ],
)
def test_two_columns_in_large_units_hide_no_others(shape, solver):
    X = noise(*shape) * np.r_[1, 1e11, 1e6, np.ones(shape[1] - 3)]
    assert_like_a_full_svd(X, 5, 1e-6, svd_solver=solver)


@pytest.mark.parametrize(
    ("shape", "solver", "units"),
    [
        ((24, 50), "auto", [1e40, 1e20]),
        ((50, 24), "randomized", [1e18, 1e9]),
        slow((12, 30), "auto", [1e40, 1e20]),
        slow((12, 30), "full", [1e40, 1e20]),
        slow((12, 30), "randomized", [1e40, 1e20]),
        slow((60, 150), "auto", [1e20, 1e16, 1e12, 1e8, 1e4]),
        slow((150, 60), "randomized", [1e20, 1e16, 1e12, 1e8, 1e4]),
    ],
)
def test_units_further_apart_than_float64_has_digits(shape, solver, units):
    X = noise(*shape)
    X[:, : len(units)] *= units
    # Jacobi's SVD is accurate at any scaling.
    tall = centred(X) if shape[0] > shape[1] else centred(X).T
    values, left, right, work, *_ = lapack.dgejsv(tall, joba=2, jobp=0)
    rank, axes = len(units) + 2, right if shape[0] > shape[1] else left
    found = computed(pca(X, rank, svd_solver=solver, random_state=0))
    np.testing.assert_allclose(found.singular_values, values[:rank] * work[0] / work[1], 1e-9)
    np.testing.assert_allclose(abs(found.components @ axes[:, :rank]), np.eye(rank), atol=1e-5)


def test_the_small_difference_of_two_large_columns():
    X = noise(100, 6)
    X[:, 0] *= 2**30
    X[:, 1] = X[:, 0] + 5 * X[:, 1]
    assert_like_a_full_svd(X, 3, 1e-6)


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
def test_timestamps_in_a_sparse_matrix(solver):
    X = np.c_[counts(200, 30), 1e14 + noise(200)]
    assert_like_a_full_svd(X, 3, 1e-9, SPARSE, svd_solver=solver)


def test_a_constant_that_does_not_sum_exactly_explains_nothing():
    assert not pca(np.full((7, 2), 1e12 + 0.1)).explained_variance_ratio.compute().any()
