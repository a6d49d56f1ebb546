"""Outputs carry their ids and names, and positions stand for ids. pandas reads the files back."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import cumulon as cm
from cumulon.api import detached
from cumulon.language.graph_json import from_graph
from cumulon.tiles.formats import writing
from cumulon.tiles.formats.writing import csv_sink, parquet_sink
from tests.support.helpers import FIXTURES
from tests.support.marks import seeds, slow, slow_except
from tests.unit.language.test_graph_json import graph_of, load
from tests.unit.tiles.test_formats_ids import LARGE, TEXTS, VALUES, embeddings

TABLES = ["parquet", "csv"]
NAMES = ['price, "net"', "two\nlines"]
PLACES = np.array([[6, 0], [1, 1], [6, 2], [3, 4], [5, 5], [0, 2], [4, 3]])


@pytest.fixture(autouse=True)
def small_regions(monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 250)


def table(ids=TEXTS, names=NAMES, name="key"):
    return pd.DataFrame(VALUES, pd.Index(ids, name=name), names)


def save(folder, format, **outputs):
    return cm.run(cm.Program(**outputs), out=folder, format=format, tile=3)


def read(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, index_col=0, keep_default_na=False)


def contents(frame):
    return frame.index.tolist(), frame.columns.tolist(), frame.to_numpy().tolist()


def contents_of(matrix):
    return matrix.row_labels.tolist(), matrix.column_labels.tolist(), matrix.compute().tolist()


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize("ids", [TEXTS, slow(LARGE), slow(list(range(7)))])
def test_a_table_reads_back_alike(format, ids, tmp_path):
    frame, path = table(ids), tmp_path / f"Y.{format}"
    result = save(tmp_path, format, Y=cm.asarray(frame) * 1, v=cm.asarray(frame)[::-1, 1])
    assert contents(read(path)) == contents_of(result["Y"]) == contents(frame)
    assert contents_of(cm.load(path, index_col="key")) == contents(frame)
    vector = read(tmp_path / f"v.{format}")
    assert (vector.index.name, vector["v"].to_dict()) == ("key", frame.iloc[:, 1].to_dict())
    assert result["v"].compute().tolist() == VALUES[::-1, 1].tolist()


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize(
    ("ids", "names"), [(TEXTS, None), (None, NAMES), (None, [10, 20]), (None, ["NA", "inf"])]
)
def test_what_has_no_index_name_loads_without_options(format, ids, names, tmp_path):
    frame = pd.DataFrame(VALUES, ids, names)
    assert save(tmp_path, format, Y=frame)["Y"].compute().tolist() == VALUES.tolist()
    loaded = cm.load(tmp_path / f"Y.{format}")
    assert loaded.compute().tolist() == VALUES.tolist()
    assert ids is None or loaded.row_labels.tolist() == ids
    assert names is None or loaded.column_labels.tolist() == list(map(str, names))


@pytest.mark.parametrize("seed", seeds(100, quick=3))
def test_any_text_comes_back_from_a_csv_file(seed, tmp_path):
    rng, marks = np.random.default_rng(seed), [*"\"',;|# \t\n=-(\\7é\xa0", "# ", "NA", "\n\n"]
    texts = ["".join(rng.choice(marks, rng.integers(1, 5))) for _ in range(8)]
    frame = table(["x", *texts[:6]], [f"a{texts[6]}z", f"b{texts[7]}z"])
    X = cm.asarray(frame)
    result = save(tmp_path, "csv", Y=X, ids=cm.ids_at(X, cm.asarray(PLACES)))
    assert contents_of(cm.load(tmp_path / "Y.csv", index_col="key")) == contents(frame)
    assert result["ids"].compute().tolist() == np.array(frame.index)[PLACES].tolist()


@pytest.mark.parametrize("row", [0, 3, 6])
@pytest.mark.parametrize(("name", "names"), [("key", NAMES), (None, NAMES), ("id", ["0", "1"])])
def test_an_empty_text_comes_back_as_an_id_and_a_null_does_not(row, name, names, tmp_path):
    ids = [*"abcdefg"]
    ids[row] = ""
    result = save(tmp_path, "csv", Y=table(ids, names, name))
    loaded = cm.load(tmp_path / "Y.csv", index_col=0)
    assert contents_of(loaded) == contents_of(result["Y"]) == contents(table(ids, names))
    ids[row] = None
    save(tmp_path, "csv", Y=table(ids, ["a", "b"], name))
    with pytest.raises(ValueError, match=f"line {row + 2}: the id is empty"):
        cm.load(tmp_path / "Y.csv", index_col=0)


def test_row_numbers_add_no_column_and_no_header(tmp_path):
    pd.DataFrame(VALUES).to_csv(tmp_path / "x.csv")
    for format in TABLES:
        save(tmp_path, format, Y=cm.load(tmp_path / "x.csv")[1:] + pd.DataFrame(VALUES[1:]))
    assert np.loadtxt(tmp_path / "Y.csv", delimiter=",").shape == (6, 2)
    assert pq.read_table(tmp_path / "Y.parquet").column_names == ["0", "1"]


def test_nor_do_those_that_start_again_in_each_file(tmp_path):
    for number in range(2):
        pd.DataFrame(VALUES).to_parquet(tmp_path / f"{number}.parquet", index=True)
    X = cm.load(tmp_path / "?.parquet")
    save(tmp_path / "out", "parquet", Y=X[:, 0] + pd.Series(np.ones(14)))
    assert pq.read_table(tmp_path / "out/Y.parquet").column_names == ["0"]


def test_numpys_argsort_gives_the_best_ids(tmp_path):
    scores = cm.asarray(table())[:, 0]
    save(tmp_path, "parquet", best=cm.ids_at(scores, np.argsort(-scores)[:3]))
    assert pq.read_table(tmp_path / "best.parquet").to_pydict() == {"0": TEXTS[:3:-1]}


def test_a_spreadsheet_runs_no_cell_and_cumulon_reads_them_as_they_were(tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+cmd|x!A0", "\t=1", "'=1", "@ann", "-x7"]
    frame = table(ids, ["+f(1)", "=b"], "=key")
    X = cm.asarray(frame)
    result = save(tmp_path, "csv", Y=X, first=cm.ids_at(X, cm.arange(2)))
    with (tmp_path / "Y.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=key", "'+f(1)", "'=b"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in ids[:5]), "@ann", "-x7"]
    assert contents_of(cm.load(tmp_path / "Y.csv", index_col="=key")) == contents(frame)
    assert (tmp_path / "first.csv").read_text() == "'=1+1\n'@SUM(A1)\n"
    assert result["first"].compute().tolist() == ids[:2]


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize(
    "index",
    [
        slow(pd.date_range("2020-01-01", periods=7)),
        slow(pd.MultiIndex.from_arrays([list("abcdefg"), range(7)])),
        pd.Index(["a", None, 3, 4.5, "", "f", "g"]),
        pd.Index(["a", None, "c", "d", "", "f", "g"]),
    ],
)
def test_any_index_of_pandas_can_be_saved(format, index, tmp_path):
    result = save(tmp_path, format, Y=pd.DataFrame(VALUES, index))
    back = read(tmp_path / f"Y.{format}")
    assert back.to_numpy().tolist() == result["Y"].compute().tolist() == VALUES.tolist()
    assert str(back.index[-1]).startswith(str(index[-1]))


def test_an_embedding_stays_a_list_and_repeated_names_get_numbers(tmp_path):
    X = cm.load(embeddings(tmp_path / "x.parquet", TEXTS), index_col="id")
    save(tmp_path, "parquet", Y=X * 1, Z=table(names=["key", "key"]))
    assert pq.read_table(tmp_path / "Y.parquet").to_pydict() == {
        "id": TEXTS,
        "vector": VALUES.tolist(),
    }
    assert contents_of(cm.load(tmp_path / "Y.parquet")) == contents_of(X)
    assert pq.read_table(tmp_path / "Z.parquet").column_names == ["key.2", "key", "key.1"]
    assert cm.load(tmp_path / "Z.parquet").column_labels.tolist() == ["key", "key"]


@pytest.mark.parametrize("format", TABLES)
def test_rows_that_are_too_wide_for_one_write(format, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 200)
    monkeypatch.setattr(parquet_sink, "MAX_PLAIN_COLUMNS", 3)
    monkeypatch.setattr(csv_sink, "_CELLS_AT_A_TIME", 2)
    X = cm.asarray(table())
    result = save(tmp_path, format, Y=X.T, ids=cm.ids_at(X, PLACES + 0 * X.astype(int)).T)
    assert contents_of(cm.load(tmp_path / f"Y.{format}"))[::2] == (NAMES, VALUES.T.tolist())
    assert cm.load(tmp_path / f"Y.{format}").column_labels[:4].tolist() == TEXTS[:4]
    assert result["ids"].compute().tolist() == np.array(TEXTS)[PLACES.T].tolist()


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize("ids", [TEXTS, LARGE])
def test_positions_are_saved_and_computed_as_their_ids(format, ids, tmp_path):
    X = cm.load(embeddings(tmp_path / "x.parquet", ids), index_col="id")
    chosen = cm.ids_at(X, cm.asarray(pd.DataFrame(PLACES, pd.Index(ids, name="id"))))
    expected = np.array(ids, object)[PLACES].tolist()
    result = save(tmp_path, format, near=chosen, one=chosen[2, 0], none=chosen[:0])
    assert contents(read(tmp_path / f"near.{format}")) == (ids, ["0", "1"], expected)
    for near in (chosen, result["near"]):
        assert (near.compute().tolist(), near.row_labels.tolist()) == (expected, ids)
        assert near[3:, 1].compute().tolist() == [row[1] for row in expected[3:]]
    assert result["one"].compute() == cm.run(cm.Program(one=chosen[2, 0]))["one"] == ids[-1]
    assert np.asarray(chosen).tolist() == cm.ids_at(X, PLACES).tolist() == expected
    assert "7 x 2" in result._repr_html_().replace("\N{MULTIPLICATION SIGN}", "x")


@pytest.mark.parametrize("format", slow_except(["npy", "npz", "zarr", "mtx"], "npy"))
def test_other_formats_take_only_integer_ids(format, tmp_path):
    places = cm.asarray(PLACES.astype(np.int8))
    result = save(tmp_path, format, near=cm.ids_at(table(LARGE), places))
    for near in (result["near"], cm.load(tmp_path / f"near.{format}")):
        assert near.compute().tolist() == np.array(LARGE)[PLACES].tolist()
    with pytest.raises(ValueError, match="Save it as parquet or csv"):
        save(tmp_path, format, near=cm.ids_at(table(), places))


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize(("ids", "none"), [(TEXTS, None), (LARGE, -1)])
def test_minus_one_stands_for_no_id(format, ids, none, tmp_path):
    padded = cm.ids_at(table(ids), cm.asarray([2, -1, 0]))
    for each in (padded, save(tmp_path, format, Y=padded)["Y"]):
        assert each.compute().tolist() == [ids[2], none, ids[0]]


def test_what_cannot_stand_for_ids(tmp_path):
    X = cm.asarray(table())
    assert cm.ids_at(VALUES, cm.arange(2)).compute().tolist() == [0, 1]
    with pytest.raises(TypeError, match="positions must be integers"):
        cm.ids_at(X, X)
    with pytest.raises(ValueError, match="no axis 2"):
        cm.ids_at(X, [0], axis=2)
    with pytest.raises(TypeError, match="cannot be compared"):
        assert cm.ids_at(X, cm.arange(2)) == "7"
    with pytest.raises(IndexError, match="no id at position 7, of 7"):
        save(tmp_path, "csv", Y=cm.ids_at(X, cm.arange(8)))
    assert not list(tmp_path.iterdir())


def test_the_file_that_the_ids_come_from_is_replaced_only_on_request(tmp_path):
    save(tmp_path, "parquet", Y=table())
    Y = cm.load(tmp_path / "Y.parquet")
    with pytest.raises(OSError, match="own input"):
        save(tmp_path, "parquet", Y=cm.ids_at(Y, cm.arange(2)))
    result = cm.run(cm.Program(Y=Y[::-1]), out=tmp_path, format="parquet", overwrite=True)
    assert contents_of(result["Y"]) == contents(table()[::-1])


def program_with_ids(folder):
    X = cm.load(embeddings(folder / "x.parquet", TEXTS), index_col="id")
    mixed = cm.concat([X[[5, 1], 0], X[:2, 1], cm.asarray(table(LARGE))[:1, 0]])
    dated = pd.Series([1], pd.date_range("2020-01-01", periods=1))
    return cm.Program(mixed=mixed, dated=dated, near=cm.ids_at(X, cm.asarray(PLACES)), Y=table())


@pytest.mark.parametrize("way", ["graph", "detached"])
def test_ids_travel_with_a_program(way, tmp_path):
    cm.run(program := program_with_ids(tmp_path), out=tmp_path / "here", format="csv")
    if way == "graph":
        graph = graph_of(program)
        assert "padded" not in json.dumps([graph["outputs"][name] for name in ("mixed", "near")])
        sent = from_graph(graph, load)
    else:
        sent = detached.unpack(detached.pack(program))
        (tmp_path / "x.parquet").unlink()
    cm.run(sent, out=tmp_path / "there", format="csv")
    for file in (tmp_path / "here").iterdir():
        assert (tmp_path / "there" / file.name).read_text() == file.read_text()
    assert read(tmp_path / "there/mixed.csv").index[:2].tolist() == [TEXTS[5], TEXTS[1]]


@pytest.mark.parametrize(
    "change",
    [
        {"labels": [{"listed": [None, "int64", [1]]}]},
        {"labels": [None, None]},
        {"labels": [{"listed": [None, "binary", ["a", "b"]]}]},
        {"labels": [{"listed": [None, "int64", ["a", {}]]}]},
        {"labels": [{"picked": [{"listed": [None, "int64", [1]]}, {"range": [0, 2, 1]}]}]},
        {"labels": [{"picked": [{"listed": [None, "int64", [1]]}, [0, -1]]}]},
        {"labels": [{"joined": []}]},
        {"labels": [{"file": [{"path": 5}, 0]}]},
        {"ids": {"listed": [None, "int64", [1]]}},
    ],
)
def test_malformed_ids_in_a_graph_are_refused(change):
    graph = graph_of(cm.Program(y=cm.ones(2)))
    graph["outputs"]["y"] |= change
    with pytest.raises(ValueError, match="malformed at the ids of 'y'"):
        from_graph(graph, load)


def test_stored_files_with_ids_still_open():
    assert contents_of(cm.load(FIXTURES / "outputs-v2" / "named.parquet")) == contents(table())
    stored = json.loads((FIXTURES / "graph-v2-ids.json").read_text())
    program = from_graph(stored, load)
    assert program.outputs["near"].row_labels.tolist() == ["a", "b"]
    assert cm.run(program)["near"].tolist() == [LARGE[2], LARGE[0]]
