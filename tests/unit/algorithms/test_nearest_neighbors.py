"""`nearest_neighbors` against scikit-learn, and against distances from differences."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

import cumulon as cm
from cumulon.algorithms import nearest_neighbors
from cumulon.language.graph_json import from_graph, to_graph
from tests.support.helpers import hand_plan, same_bits
from tests.support.simulator import Fault, Simulator


def by_differences(X, k, metric="euclidean"):
    distances = cdist(X, X, metric)
    np.fill_diagonal(distances, np.inf)
    order = distances.argsort(kind="stable")[:, :k]
    return np.take_along_axis(distances, order, 1), order


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("has_queries", [False, True])
@pytest.mark.parametrize(("dtype", "is_sparse"), [("f8", False), ("f4", False), ("f8", True)])
def test_it_finds_what_scikit_learn_does(metric, has_queries, dtype, is_sparse):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(190, 70)) * (rng.random((190, 70)) < 0.15)).astype(dtype)
    rows = scipy.sparse.csr_array(rows) if is_sparse else rows
    X, queries = rows[:150], rows[150:] if has_queries else None
    distances, indices = cm.compute(*nearest_neighbors(X, 4, queries, metric), tile=64)
    expected = NearestNeighbors(n_neighbors=4, metric=metric).fit(X).kneighbors(queries)
    assert distances.dtype == dtype
    np.testing.assert_array_equal(indices, expected[1], strict=True)
    np.testing.assert_allclose(distances, expected[0], 1e-5 if dtype == "f4" else 1e-10)


@pytest.mark.parametrize(
    ("dtype", "offset", "scale"),
    [("f4", 1e4, 1), ("f8", 1e10, 1), ("f4", 0, 1e25), ("f4", 0, 1e-25)],
)
def test_distances_are_true_for_clusters_far_apart_and_for_duplicates(dtype, offset, scale):
    rng = np.random.default_rng(1)
    X = (scale * rng.normal(size=(300, 6)) + offset * rng.choice([-1, 3], (300, 1))).astype(dtype)
    X[200:260] = X[7]
    distances, indices = cm.compute(*nearest_neighbors(X, 3), tile=128)
    expected = by_differences(X, 3)
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_allclose(distances, expected[0], 1e-6)
    assert not distances[200:260].any()


def test_of_equally_near_rows_the_earlier_comes_first():
    X = np.random.default_rng(2).integers(0, 2, (200, 5))
    for k in (9, 199):
        distances, indices = cm.compute(*nearest_neighbors(X, k), tile=150)
        np.testing.assert_equal((distances, indices), by_differences(X, k))


def test_a_row_of_zeros_has_a_cosine_distance_of_one():
    X = [[1.0, 0], [0, 0], [-1, 0], [5, 1e-9]]
    distances, indices = cm.compute(*nearest_neighbors(X, 2, metric="cosine"))
    assert indices.tolist() == [[3, 1], [0, 2], [1, 0], [0, 1]]
    np.testing.assert_allclose(distances, [[2e-20, 1], [1, 1], [1, 2], [2e-20, 1]])


def test_partial_results_a_hit_and_a_graph_change_no_bit(long_jobs):
    X = np.random.default_rng(3).normal(size=(21, 6))
    program = cm.Program(**nearest_neighbors(X, 5)._asdict())
    sent = from_graph(json.loads(json.dumps(to_graph(program))), None)
    plan = hand_plan(sent, 4, lambda job: (1, 2, 6))
    cluster = Simulator(1, 2, seed=0, faults={8: [Fault("kill", "t0")]})
    result, whole = cm.run(sent, cluster, plan=plan), cm.run(program)
    assert result.stats["hits"] == 1
    assert all(same_bits(result[name], whole[name]) for name in program.outputs)


def test_results_have_the_ids_of_the_queries_whose_columns_are_matched_by_name():
    X = pd.DataFrame({"x": [0, 9], "y": [9, 0]}, index=["a", "b"])
    found = nearest_neighbors(X, 1, pd.DataFrame({"y": [8], "x": [0]}, index=["q"]))
    assert [field.row_labels.tolist() for field in found] == [["q"], ["q"]]
    assert found.distances.compute().tolist() == [[1]]
    assert nearest_neighbors(X, 1).indices.row_labels.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3), 3), "n_neighbors must be at most 2"),
        ((np.eye(3), 0), "n_neighbors must be at least 1"),
        ((np.ones(3), 1), "X must be a matrix"),
        ((np.eye(3), 1, np.eye(2)), "queries must have the 3 columns"),
        ((np.eye(3), 1, None, "manhattan"), "metric is one of"),
        (([[0], [np.nan]], 1), "X holds NaN"),
        ((scipy.sparse.csr_array([[0], [np.inf]]), 1, None, "cosine"), "X holds NaN"),
        (([[0], [1]], 1, [[np.inf]]), "queries holds NaN"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nearest_neighbors(*arguments).indices.compute()
