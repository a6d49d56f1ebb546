"""Ids follow the data, and two axes that have ids are matched by them. pandas is the oracle."""

import numpy as np
import pandas as pd
import pytest

import cumulon as cm
from tests.support.helpers import assert_close
from tests.support.simulated import SimulatedCluster

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(4, 3)), [30, 10, 40, 20], list("abc"))
SHUFFLED = TABLE.iloc[[2, 0, 3, 1], [1, 2, 0]] ** 2
SQUARE = pd.DataFrame(RNG.random((3, 3)) + np.eye(3), list("abc"), list("cab"))
WEIGHTS = pd.Series({"c": 1.0, "a": 2.0, "b": 5.0})


def as_pandas(matrix):
    if matrix.ndim == 1:
        return pd.Series(matrix.compute(), matrix.row_labels)
    return pd.DataFrame(matrix.compute(), matrix.row_labels, matrix.column_labels)


def assert_same(matrix, expected):
    found = as_pandas(matrix)
    assert [sorted(axis) for axis in found.axes] == [sorted(axis) for axis in expected.axes]
    assert_close(found.reindex_like(expected).to_numpy(), expected.to_numpy())


@pytest.mark.parametrize(
    "expression",
    [
        lambda X, Y, w: X.T,
        lambda X, Y, w: np.tanh(2 * X).astype("f4"),
        lambda X, Y, w: X - Y,
        lambda X, Y, w: w * X,
        lambda X, Y, w: X @ w,
        lambda X, Y, w: X.T @ Y,
        lambda X, Y, w: (X - Y.mean(axis=0)).max(axis=1),
        lambda X, Y, w: X.T.sum(axis=1) / w,
        lambda X, Y, w: X[1:3],
        lambda X, Y, w: X[SHUFFLED["a"] > SHUFFLED["a"].median()],
    ],
)
@pytest.mark.parametrize("wrap", [cm.asarray, lambda data: data])
@pytest.mark.filterwarnings("ignore:Boolean Series key")
def test_values_and_ids_are_those_of_pandas(expression, wrap):
    lazy = expression(cm.asarray(TABLE), wrap(SHUFFLED), wrap(WEIGHTS))
    assert_same(lazy, expression(TABLE, SHUFFLED, WEIGHTS))


def test_a_result_has_the_order_of_the_lazy_operand():
    assert (SHUFFLED + cm.asarray(TABLE)).row_labels.tolist() == [30, 10, 40, 20]


def test_ids_pass_through_selections_joins_and_persist():
    X = cm.asarray(TABLE)
    assert_same(X[::-2, [2, 0]], TABLE.iloc[::-2, [2, 0]])
    assert_same(X[:, 1][:, None].ravel(), TABLE["b"])
    assert_same(cm.nanmax(X, axis=0), TABLE.max())
    more = SHUFFLED.set_axis([1, 2, 3, 4])
    assert_same(cm.concat([X, more]), pd.concat([TABLE, more]))
    assert cm.concat([X, cm.ones((4, 1))], axis=1).column_labels is None
    kept = X.T.persist(SimulatedCluster(1, 0))
    assert (kept.row_labels.tolist(), kept.column_labels[0]) == (list("abc"), 30)


def test_a_saved_output_comes_back_with_its_ids(tmp_path):
    assert_same(cm.run(cm.Program(Y=TABLE), out=tmp_path, format="parquet")["Y"], TABLE)


def test_a_loaded_graph_is_matched_with_a_series(tmp_path):
    (path := tmp_path / "g.txt").write_text("a b\na c\nb a\nc b\n")
    G = cm.load(path, "edges", relabel=True)
    assert as_pandas((2 * G).T @ WEIGHTS).to_dict() == {"a": 10, "b": 6, "c": 4}
    with pytest.raises(TypeError, match=r"test_labels.py.*cm\.asarray"):
        WEIGHTS @ G


def test_linear_algebra_matches_and_keeps_ids():
    A, ordered = cm.asarray(SQUARE), SQUARE[list("abc")]
    assert_same(A @ cm.linalg.solve(A, WEIGHTS), WEIGHTS)
    assert_same(cm.linalg.inv(A) @ (A @ WEIGHTS), WEIGHTS)
    assert_same(cm.linalg.matrix_power(A, 2), ordered @ ordered)
    assert_same(cm.diag(A), pd.Series(np.diag(ordered), list("abc")))
    assert_same(cm.diag(WEIGHTS) @ A, SQUARE.mul(WEIGHTS, axis=0))
    assert_same(cm.linalg.lstsq(TABLE, (TABLE @ WEIGHTS).sort_index())[0], WEIGHTS)
    U, s, Vh = cm.linalg.svd(TABLE, full_matrices=False)
    assert_same((U * s) @ Vh, TABLE)
    assert_same(cm.matmul(*cm.linalg.qr(TABLE)), TABLE)


@pytest.mark.parametrize("start", [np.ones(3), pd.Series(1.0, list("bca"))])
def test_a_loop_keeps_its_state_in_one_order(start):
    A, expected = cm.asarray(SQUARE), pd.Series(1.0, list("abc"))
    for _ in range(3):
        expected = SQUARE @ expected + WEIGHTS
    assert_same(cm.iterate(lambda x: A @ x + WEIGHTS, start, 3).state, expected)


@pytest.mark.parametrize("ids", [list("abd"), list("xyz"), list("aab"), [1, 2, 3]])
@pytest.mark.parametrize(
    "combine", [np.add, np.matmul, lambda X, s: cm.concat([X, cm.asarray(s)[None]])]
)
def test_other_ids_are_an_error_until_they_are_dropped(ids, combine):
    X, other = cm.asarray(TABLE), pd.Series([1.0, 2, 3], ids)
    with pytest.raises(ValueError, match=r"test_labels.py:\d+: cannot match.*drop_labels"):
        combine(X, other)
    assert_close(combine(X.drop_labels(), other).compute(), combine(X, other.values).compute())


def test_parts_of_one_axis_and_plain_row_numbers_go_by_position():
    X, y, a = cm.asarray(TABLE), cm.asarray(TABLE["a"]), TABLE.to_numpy()
    assert_close((X[1:] - X[:-1]).compute(), np.diff(a, axis=0))
    assert (X[1:] - X[:-1]).row_labels is None
    assert_close((X[:, :1] * X[:, 2:] + X[::-1, :1]).compute(), a[:, :1] * a[:, 2:] + a[::-1, :1])
    assert_close((X[:-1].T @ y[1:]).compute(), a[:-1].T @ a[1:, 0])
    assert_close((X @ pd.Series([1, 2, 3])).compute(), a @ [1, 2, 3])


def test_row_numbers_are_ids_where_the_other_side_has_some_of_them():
    table = TABLE.reset_index(drop=True)
    assert_same(cm.asarray(table.iloc[[2, 0, 3, 1]]) - table, 0 * table)
    with pytest.raises(ValueError, match="cannot match"):
        cm.asarray(table.set_axis([1, 2, 3, 4])) - table


def test_a_header_of_numbers_matches_an_index_of_them():
    A = cm.asarray(pd.DataFrame([[1, 2], [3, 4]], [10, 20], ["20", "10"]))
    assert (A + A.T).compute().tolist() == [[5, 4], [6, 5]]


@pytest.mark.parametrize("ids", [[2.0, np.nan, 1.0], pd.to_datetime(["2021", None, "2020"])])
def test_a_missing_id_matches_itself_in_another_order(ids):
    series = pd.Series([1.0, 2.0, 4.0], ids)
    assert_close((cm.asarray(series) + series.iloc[[1, 2, 0]]).compute(), 2 * series.to_numpy())
