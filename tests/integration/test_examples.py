"""The programs in examples/, against NetworkX, scikit-learn and NumPy."""

import networkx as nx
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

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
