import numpy as np
import pytest
from sklearn.decomposition import PCA

from cumulon.algorithms import pca
from tests.algorithms.support import STORAGES, computed, counts, dense
from tests.support import relative_error


def assert_like_scikit_learn(X, rank, error, **options):
    expected = PCA(rank, svd_solver="full").fit(dense(X.compute() if hasattr(X, "node") else X))
    for name, value in computed(pca(X, rank, **options))._asdict().items():
        assert value.shape == np.shape(getattr(expected, f"{name}_"))
        assert relative_error(value, getattr(expected, f"{name}_")) < error, name


@pytest.mark.parametrize("solver", ["auto", "full", "randomized"])
@pytest.mark.parametrize("store", STORAGES)
@pytest.mark.parametrize("shape", [(300, 30), (30, 300)])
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


def test_sparse_mushrooms(mushrooms):
    result, expected = computed(pca(mushrooms[0], 8)), PCA(8).fit(dense(mushrooms[0].compute()))
    assert relative_error(result.explained_variance, expected.explained_variance_) < 1e-12
    # Complementary columns tie for the largest entry, which leaves scikit-learn's sign to rounding.
    assert relative_error(abs(result.components @ expected.components_.T), np.eye(8)) < 1e-10


def test_wide_word_counts(reuters):
    assert_like_scikit_learn(reuters, 8, 1e-10)
