"""Every published matrix, against a reader that shares no code with ours."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import load_svmlight_file

import cumulon as cm
from tests.unit.tiles.loading import assert_holds, dense, load_quietly, source_of


def assert_same_sparse(matrix, expected):
    assert matrix.shape == expected.shape
    assert (source_of(matrix).array != expected).nnz == 0


@pytest.mark.parametrize(
    ("name", "shape", "entries"),
    [
        ("cryg2500", (2500, 2500), 12_349),
        ("bcsstk13", (2003, 2003), 83_883),
        ("bcspwr10", (5300, 5300), 21_842),
        ("Franz6_id1959_aug", (10592, 3016), 48_472),
        ("reuters", (395, 4258), 60_114),
    ],
)
def test_sparse_matrix_market(name, shape, entries, shared):
    path = shared / "matrices" / f"{name}.mtx"
    matrix = load_quietly(path)
    assert (matrix.shape, source_of(matrix).array.nnz) == (shape, entries)
    assert_same_sparse(matrix, scipy.io.mmread(path))


@pytest.mark.parametrize("name", ["reuters", "gko_logo_2d"])
def test_matrix_market_computes(name, shared):
    path = shared / "matrices" / f"{name}.mtx"
    assert np.array_equal(dense(cm.load(path).compute(tile=700)), dense(scipy.io.mmread(path)))


def test_the_edge_list(shared):
    path = shared / "matrices" / "Wiki-Vote.txt"
    graph = nx.read_edgelist(path, create_using=nx.DiGraph, nodetype=int)
    closed = load_quietly(path, "edges", relabel=True)
    assert closed.row_labels.tolist() == closed.column_labels.tolist() == sorted(graph)
    assert_same_sparse(closed, nx.to_scipy_sparse_array(graph, sorted(graph)))
    with pytest.warns(RuntimeWarning, match="gaps: 1,183 of the 8,298"):
        raw = cm.load(path, "edges")
    graph.add_nodes_from(range(8298))
    assert_same_sparse(raw, nx.to_scipy_sparse_array(graph, range(8298)))


def test_svmlight(shared):
    path = shared / "matrices" / "agaricus.txt.train"
    features, labels = load_svmlight_file(path)
    matrix = load_quietly(path, "svmlight")
    assert (matrix.shape, features.nnz) == ((6513, 127), 143_286)
    assert_same_sparse(matrix, scipy.sparse.hstack([labels[:, None], features]))


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        (None, None),
        ("a.csv", {}),
        ("a.csv.gz", {"index": False, "quoting": 1}),
        ("a.tsv", {"sep": "\t", "index": False}),
        ("a.csv", {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}),
    ],
)
def test_the_csv_and_its_variants(name, saving, shared, tmp_path):
    path = shared / "matrices" / "winequality-white.csv"
    frame = pd.read_csv(path)
    if name:
        frame.to_csv(path := tmp_path / name, **saving)
    matrix = load_quietly(path)
    assert matrix.column_labels.tolist() == list(frame)
    assert_holds(matrix, frame.to_numpy(), tile=1000)
