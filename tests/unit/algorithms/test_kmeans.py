import numpy as np
import pytest
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import cumulon as cm
from cumulon.algorithms import kmeans
from tests.support.helpers import relative_error
from tests.support.marks import slow, slow_except
from tests.unit.algorithms.support import (
    DENSE,
    SPARSE,
    STORAGES,
    blobs,
    centred,
    computed,
    counts,
    dense,
    program_of,
)

pytestmark = pytest.mark.usefixtures("any_width")


def assert_like_scikit_learn(X, rows, clusters, **options):
    """From the same first centres, which no row is equally near to."""
    init = rows[:clusters] + np.random.default_rng(0).normal(size=(clusters, X.shape[1])) / 100
    result = computed(kmeans(X, clusters, init=init, **options))
    expected = KMeans(clusters, init=init, **options).fit(rows)
    assert result.labels.tolist() == expected.labels_.tolist()
    assert relative_error(result.cluster_centers, expected.cluster_centers_) < 1e-12
    assert result.inertia == pytest.approx(expected.inertia_, rel=1e-10)
    assert (result.n_iter, result.converged) == (expected.n_iter_, True)


@pytest.mark.parametrize(
    ("shape", "store", "tol"),
    [
        ((400, 15), DENSE, 0),
        ((400, 15), SPARSE, 0.1),
        slow((40, 200), DENSE, 0.1),
        ((40, 200), SPARSE, 0),
    ],
)
def test_tall_and_wide(shape, store, tol):
    X = counts(*shape)
    assert_like_scikit_learn(store(X), X, 4, tol=tol)


def test_a_large_offset_costs_no_accuracy():
    X = 1e8 + np.random.default_rng(0).normal(size=(600, 10))
    assert_like_scikit_learn(X, X, 3)


@pytest.mark.parametrize(("seed", "offset"), [slow(0, 0), (1, 1e10)])
def test_plus_plus_finds_every_blob(seed, offset):
    labels = kmeans(offset + blobs(700, 10, 7), 7, random_state=seed).labels.compute()
    assert adjusted_rand_score(labels, np.arange(700) % 7) == 1


def test_storage_does_not_change_the_seeding():
    X = counts(60, 12) * np.random.default_rng(0).random((60, 12))
    first, second = (kmeans(a, 3, random_state=0).labels for a in (X, sparse.csr_array(X)))
    assert first.compute().tolist() == second.compute().tolist()


def test_the_best_of_several_starts_is_kept():
    X = blobs(120, 4, 6)
    one, four = (computed(kmeans(X, 6, init="random", n_init=n, random_state=0)) for n in (1, 4))
    assert four.inertia < one.inertia
    assert four.inertia == pytest.approx(((X - four.cluster_centers[four.labels]) ** 2).sum())


def test_an_empty_cluster_moves_to_a_far_row():
    result = computed(kmeans([[0], [1], [10], [11], [20], [21]], 3, init=[[0], [1], [100]]))
    assert sorted(result.cluster_centers.ravel()) == [0.5, 10.5, 20.5]
    assert result.inertia == 1.5


def test_repeated_centres_all_find_a_blob():
    labels = kmeans(blobs(100, 8, 5), 5, init=np.zeros((5, 8))).labels.compute()
    assert adjusted_rand_score(labels, np.arange(100) % 5) == 1


def test_two_distinct_rows_in_three_clusters_warn():
    with pytest.warns(RuntimeWarning, match=r"test_kmeans.py:\d+: .*only 2 distinct rows"):
        result = cm.run(program_of(kmeans([[0], [0], [5], [5]], 3, random_state=0)))
    assert result["inertia"] == 0
    assert "distinct rows" in result.stats["warnings"][0]


@pytest.mark.parametrize("store", slow_except(STORAGES, SPARSE))
def test_rounding_makes_no_rows_distinct(store):
    X = np.repeat(counts(3, 40) / 3, 200, axis=0)
    with pytest.warns(RuntimeWarning, match="only 3 distinct rows"):
        labels = kmeans(store(X), 5, random_state=0).labels.compute()
    assert adjusted_rand_score(labels, np.arange(600) // 200) == 1


@pytest.mark.parametrize(("clusters", "inertia"), [(1, 4), (2, 0)])
def test_one_cluster_and_as_many_as_distinct_rows(clusters, inertia):
    result = cm.run(program_of(kmeans([[0], [0], [2], [2]], clusters, random_state=0)))
    assert (result["inertia"], result.stats["warnings"]) == (inertia, [])


BLOBS = blobs(120, 5, 3)


@pytest.mark.parametrize(
    ("X", "groups", "init"),
    [
        (1e-12 * BLOBS, np.arange(120) % 3, "k-means++"),
        (np.r_[BLOBS, np.full((1, 5), 1e12)], np.r_[np.arange(120) % 3, 3], "k-means++"),
        (np.r_[BLOBS, BLOBS + 1e10], np.arange(240) % 3 + np.arange(240) // 120 * 3, None),
    ],
    ids=["tiny", "one row far out", "two groups far apart"],
)
def test_labels_and_inertia_far_from_the_origin(X, groups, init):
    init = init or X[np.unique(groups, return_index=True)[1]]
    result = computed(kmeans(X, groups.max() + 1, init=init, random_state=0))
    assert adjusted_rand_score(result.labels, groups) == 1
    inertia = sum((centred(X[groups == group]) ** 2).sum() for group in set(groups))
    assert result.inertia == pytest.approx(inertia, rel=1e-9, abs=0)


def test_unscaled_wine(wine):
    assert_like_scikit_learn(wine[0], wine[0].compute(), 3)


@pytest.mark.slow
def test_sparse_mushrooms(mushrooms):
    assert_like_scikit_learn(mushrooms[0], dense(mushrooms[0].compute()), 4)
