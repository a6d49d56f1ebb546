import numpy as np
import pytest
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from cumulon.algorithms import kmeans
from tests.algorithms.support import STORAGES, blobs, computed, counts, dense
from tests.support import relative_error


def assert_like_scikit_learn(X, rows, clusters, **options):
    """From the same first centres, which no row is equally near to."""
    init = rows[:clusters] + np.random.default_rng(0).normal(size=(clusters, X.shape[1])) / 100
    result = computed(kmeans(X, clusters, init=init, **options))
    expected = KMeans(clusters, init=init, **options).fit(rows)
    assert result.labels.tolist() == expected.labels_.tolist()
    assert relative_error(result.cluster_centers, expected.cluster_centers_) < 1e-12
    assert result.inertia == pytest.approx(expected.inertia_, rel=1e-10)
    assert (result.n_iter, result.converged) == (expected.n_iter_, True)


@pytest.mark.parametrize("tol", [0, 0.1])
@pytest.mark.parametrize("store", STORAGES)
@pytest.mark.parametrize("shape", [(400, 15), (40, 200)])
def test_tall_and_wide(shape, store, tol):
    X = counts(*shape)
    assert_like_scikit_learn(store(X), X, 4, tol=tol)


def test_a_large_offset_costs_no_accuracy():
    X = 1e8 + np.random.default_rng(0).normal(size=(600, 10))
    assert_like_scikit_learn(X, X, 3)


@pytest.mark.parametrize("offset", [0, 1e10])
@pytest.mark.parametrize("seed", range(2))
def test_plus_plus_finds_every_blob(seed, offset):
    labels = kmeans(offset + blobs(700, 10, 7), 7, random_state=seed).labels.compute()
    assert adjusted_rand_score(labels, np.arange(700) % 7) == 1


def test_storage_does_not_change_the_seeding():
    X = counts(300, 30) * np.random.default_rng(0).random((300, 30))
    first, second = (kmeans(a, 5, random_state=0).labels for a in (X, sparse.csr_array(X)))
    assert first.compute().tolist() == second.compute().tolist()


def test_the_best_of_several_starts_is_kept():
    X = blobs(120, 4, 6)
    one, four = (computed(kmeans(X, 6, init="random", n_init=n, random_state=0)) for n in (1, 4))
    assert four.inertia < one.inertia
    assert four.inertia == pytest.approx(((X - four.cluster_centers[four.labels]) ** 2).sum())


def test_an_empty_cluster_keeps_its_centre():
    result = computed(kmeans([[0], [1], [4], [5]], 3, init=[[0], [99], [5]]))
    assert result.cluster_centers.ravel().tolist() == [0.5, 99, 4.5]
    assert (result.labels.tolist(), result.inertia) == ([0, 0, 2, 2], 1)


@pytest.mark.parametrize(("clusters", "inertia"), [(1, 4), (2, 0), (4, 0)])
def test_one_cluster_and_more_clusters_than_distinct_rows(clusters, inertia):
    assert kmeans([[0], [0], [2], [2]], clusters, random_state=0).inertia.compute() == inertia


def test_unscaled_wine(wine):
    assert_like_scikit_learn(wine[0], wine[0].compute(), 3)


def test_sparse_mushrooms(mushrooms):
    assert_like_scikit_learn(mushrooms[0], dense(mushrooms[0].compute()), 4)
