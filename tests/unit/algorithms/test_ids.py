"""Arguments are matched with the data by their ids, and results keep those."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import cumulon as cm
from cumulon.algorithms import kmeans, logistic_regression, nmf, pagerank, pca, ridge, rsvd
from tests.support.marks import slow
from tests.unit.algorithms.support import noise

X = pd.DataFrame(abs(noise(12, 3)), list("abcdefghijkl"), ["x", "y", "z"])
y = pd.Series(np.arange(12) % 3 > 0, X.index)
W, H = X.iloc[:, :2], X.iloc[:2]
EDGES = [("a", "b"), ("a", "c"), ("b", "a"), ("c", "a")]


@pytest.fixture
def G(tmp_path):
    (tmp_path / "links.edges").write_text("".join(f"{a} {b}\n" for a, b in EDGES))
    return cm.load(tmp_path / "links.edges", relabel=True)


@pytest.mark.parametrize(
    ("call", "given", "shuffled"),
    [
        (lambda X, y: ridge(X, y), y, y[::-1]),
        (lambda X, y: logistic_regression(X, y), y, cm.asarray(y[::-1])),
        (lambda X, init: kmeans(X, 2, init=init), H, H.iloc[:, ::-1]),
        (
            lambda X, M: nmf(X, 2, mask=M, max_iter=2, random_state=0),
            X > 0.5,
            (X > 0.5).iloc[::-1, ::-1],
        ),
        (lambda X, W: nmf(X, 2, W=W, H=H.to_numpy(), max_iter=2), W, W[::-1]),
        (lambda X, H: nmf(X, 2, W=W.to_numpy(), H=H, max_iter=2), H, H.iloc[:, ::-1]),
    ],
)
def test_an_argument_in_another_order(call, given, shuffled):
    ours, expected = cm.compute(call(X, shuffled)[0], call(X.to_numpy(), given.to_numpy())[0])
    np.testing.assert_allclose(ours, expected)


@pytest.mark.parametrize("fit", [ridge, logistic_regression])
def test_targets_with_other_ids_are_refused(fit):
    with pytest.raises(ValueError, match=r"test_ids.py:\d+: cannot match the ids"):
        fit(X, y.rename({"a": "m"}))


def test_results_keep_the_ids():
    fit, clusters, (U, _, Vh) = nmf(X, 2), kmeans(X, 2), rsvd(X, 2)
    for by_row in (fit.W, clusters.labels, U):
        assert by_row.row_labels.tolist() == list(X.index)
    others = pca(X).components, logistic_regression(X, y).coef, ridge(X, W).coef
    for by_column in (fit.H, clusters.cluster_centers, Vh, *others):
        assert by_column.column_labels.tolist() == list(X.columns)


def test_a_personalization_as_a_series(G):
    scores = pagerank(G, personalization=pd.Series({"c": 1, "a": 0, "b": 0})).scores
    assert scores.row_labels.tolist() == ["a", "b", "c"]
    assert scores.compute() == pytest.approx([0.459, 0.195, 0.345], abs=1e-3)


@pytest.mark.parametrize("wrap", [pd.Series, slow(lambda given: cm.asarray(pd.Series(given)))])
def test_nodes_that_a_series_leaves_out_get_nothing(G, wrap):
    given = {"c": 3, "b": 1}
    expected = nx.pagerank(nx.DiGraph(EDGES), personalization=given, tol=1e-8, max_iter=200)
    scores = pagerank(G, personalization=wrap(given), nstart=wrap({"b": 1})).scores.compute()
    assert scores == pytest.approx([expected[node] for node in "abc"], abs=1e-5)


def test_without_ids_a_series_is_indexed_by_position():
    scores = pagerank(np.zeros((3, 3)), dangling=pd.Series([1, 0, 0], [2, 0, 1])).scores.compute()
    assert scores == pytest.approx([0.05, 0.05, 0.9])


@pytest.mark.parametrize("ids", ["abd", "ad", "aa", "abcd"])
def test_a_series_with_unknown_or_repeated_ids_is_refused(G, ids):
    with pytest.raises(ValueError, match=r"test_ids.py:\d+: .*id"):
        pagerank(G, personalization=pd.Series(1, list(ids)))


def test_a_table_whose_columns_are_in_another_order(G):
    table = nx.to_pandas_adjacency(nx.DiGraph(EDGES))[["c", "a", "b"]]
    np.testing.assert_allclose(*cm.compute(*(pagerank(g, 0.3).scores for g in (table, G))))


def test_a_nodelist_names_nodes_but_never_swaps_their_ids(G):
    assert pagerank(G, nodelist=[7, 5, 6]).ids.compute().tolist() == [7, 5, 6]
    with pytest.raises(ValueError, match="another order"):
        pagerank(G, nodelist=["c", "a", "b"])
