"""The programs in examples/, against NetworkX, scikit-learn and NumPy."""

import networkx as nx
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import linregress
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import cosine_similarity

import cumulon as cm
from cumulon.cli.program_file import load_program
from tests.support.helpers import ROOT

rng = np.random.default_rng(0)


def run(example, path, *settings):
    return cm.run(load_program(ROOT / "examples" / example, [f"path={path}", *settings]))


def test_pagerank(tmp_path):
    links = np.unique(rng.integers([40, 60], size=(300, 2)), axis=0)
    np.savetxt(path := tmp_path / "links.txt", links, "%d")
    expected = nx.pagerank(nx.DiGraph(links.tolist()), tol=1e-12)
    rank = run("pagerank.py", path)["rank"]
    np.testing.assert_allclose(rank, [expected[page] for page in sorted(expected)], atol=1e-7)


def test_recommender(tmp_path):
    ratings = rng.random((40, 2)) @ rng.random((2, 30)) + 1
    rated = np.nonzero(rng.random(ratings.shape) < 0.6)
    np.savetxt(path := tmp_path / "r.csv", np.c_[*rated, ratings[rated]], "%d,%d,%.17g")
    result = run("recommender.py", path, "rank=3")
    errors = (result["users"] @ result["items"].T - ratings)[rated]
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result["rmse"] < ratings.std() / 2


def test_embeddings(tmp_path):
    truth = rng.integers(3, size=200)
    np.save(
        path := tmp_path / "v.npy", 9 * rng.normal(size=(3, 20))[truth] + rng.normal(size=(200, 20))
    )
    result = run("embeddings.py", path, "dimensions=4", "groups=3")
    assert adjusted_rand_score(truth, result["labels"]) == 1
    assert 0.9 < result["variance_kept"] < 1


def run_on(example, folder, *settings, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    paths = [f"{name}={folder / name}.npy" for name in arrays]
    return cm.run(load_program(ROOT / "examples" / example, [*paths, *settings]))


def test_near_duplicates(tmp_path):
    vectors = rng.normal(size=(60, 30))
    vectors[[40, 55]] = 3 * vectors[[2, 17]] + 0.01
    pairs = run_on("near_duplicates.py", tmp_path, path=vectors)["pairs"]
    assert np.transpose(pairs.nonzero()).tolist() == [[2, 40], [17, 55]]
    assert pairs.data == pytest.approx(cosine_similarity(vectors)[pairs.nonzero()])


def test_gaussian_process(tmp_path):
    train, test = rng.normal(size=(50, 4)), rng.normal(size=(9, 3))
    result = run_on("gaussian_process.py", tmp_path, train=train, test=test)
    fitted = GaussianProcessRegressor(RBF(), alpha=0.1, optimizer=None).fit(
        train[:, :3], train[:, 3]
    )
    np.testing.assert_allclose([result["mean"], result["std"]], fitted.predict(test, True))


def test_association_study(tmp_path):
    G = rng.integers(3, size=(80, 12)).astype(float)
    trait = G[:, 5] + rng.normal(size=80)
    result = run_on("association_study.py", tmp_path, "top=1", genotypes=G, people=trait[:, None])
    fits = [linregress(variant, trait) for variant in G.T]
    np.testing.assert_allclose(result["effects"], [fit.slope for fit in fits])
    np.testing.assert_allclose(result["p_values"], [fit.pvalue for fit in fits])
    assert result["strongest"].tolist() == [5]


def test_softmax_regression(tmp_path):
    y = rng.integers(3, size=100)
    X, W = 3 * np.eye(3, 5)[y] + rng.normal(size=(100, 5)), np.zeros((5, 3))
    result = run_on("softmax_regression.py", tmp_path, "classes=3", "size=16", features=X, labels=y)
    for rows in np.arange(18 * 16).reshape(18, 16) % 100:
        W -= 0.1 * X[rows].T @ (softmax(X[rows] @ W, axis=1) - np.eye(3)[y[rows]]) / 16
    np.testing.assert_allclose(result["weights"], W)
    assert result["accuracy"] > 0.9
