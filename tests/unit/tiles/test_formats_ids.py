"""`index_col`: ids beside the numbers of Parquet and CSV files."""

import gzip
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cumulon as cm
from cumulon.tiles.formats.binary.parquet_ids import ParquetIds
from cumulon.tiles.formats.text import csv_source, delimited
from cumulon.tiles.ids import IdColumn
from tests.unit.tiles.loading import assert_holds, load_quietly, saved

VALUES = np.arange(14.0).reshape(7, 2) / 4
TEXTS = ["007", "7", "NA", 'é, "x"', "a\n\n# b\nc", " padded ", '"quoted"']
LARGE = [2**63 - 1, -(2**63), 2**53 + 1, 0, 5, -1, 2**53]


def embeddings(path, ids, values=VALUES, **options):
    table = pa.table({"vector": values.tolist(), "id": ids})
    pq.write_table(table, path, row_group_size=3, **options)
    return path


def write_csv(path, ids, values=VALUES):
    pd.DataFrame(values, pd.Index(ids, name="id"), ["a", "b"]).to_csv(path, quoting=2)
    return path


@pytest.fixture(params=["parquet", "csv", "long csv"])
def write(request, tmp_path, monkeypatch):
    if request.param == "long csv":
        monkeypatch.setattr(delimited, "MAX_HELD_ID_BYTES", 0)
        for module in (delimited, csv_source):
            monkeypatch.setattr(module, "BLOCK_CHARS", 30)
    writer = embeddings if request.param == "parquet" else write_csv
    extension = request.param.split()[-1]
    return lambda name, *data: writer(tmp_path / f"{name}.{extension}", *data)


@pytest.fixture
def reads(monkeypatch):
    """The ranges of Parquet ids that have been read."""
    seen, chunks = [], ParquetIds.chunks
    monkeypatch.setattr(ParquetIds, "chunks", lambda *args: seen.append(args[1:]) or chunks(*args))
    return seen


@pytest.mark.parametrize("ids", [TEXTS, LARGE, ["a"] * 7, list(range(7))])
def test_ids_stay_exact(write, ids):
    X = load_quietly(write("x", ids), index_col="id")
    assert_holds(X, VALUES)
    for key in (slice(2, 6), slice(None, None, -2), [6, 0, 0, 4], slice(0)):
        part = X[key][::-1]
        expected = np.array(ids, object)[key][::-1].tolist()
        sent = pickle.loads(pickle.dumps(part.labels[0].column.portable(0, len(part))))
        assert part.row_labels.tolist() == sent.read().to_pylist() == expected
    assert X.row_labels.tolist() == ids


def test_the_ids_of_several_files_are_text_if_any_are(write, tmp_path):
    write("part-10", ["007", "x"], VALUES[5:])
    write("part-2", LARGE[:5], VALUES[:5])
    X = load_quietly(tmp_path, index_col="id")
    assert_holds(X, VALUES)
    assert X[[6, 0]].row_labels.tolist() == ["x", str(LARGE[0])]
    assert X.row_labels.tolist() == [*map(str, LARGE[:5]), "007", "x"]


def test_two_files_are_matched_by_their_ids_without_python_objects(write, monkeypatch):
    X = cm.load(write("x", TEXTS), index_col="id")
    Y = cm.load(write("y", TEXTS[::-1], VALUES[::-1]), index_col="id")
    Z = cm.load(write("z", [*TEXTS[:6], "new"]), index_col="id")
    monkeypatch.setattr(type(X.labels[0].column), "array", None)
    monkeypatch.setattr(IdColumn, "array", None)
    assert not (X[:, 1] - Y[:, 1]).compute().any()
    with pytest.raises(ValueError, match="only one has '\"quoted\"'"):
        X[:, 0] + Z[:, 0]


def test_repeated_ids_match_only_in_the_same_order(write):
    files = map(write, "xyz", map(list, ["aabcdef", "aabcdef", "abacdef"]))
    X, Y, Z = (cm.load(file, index_col="id") for file in files)
    assert (X + Y).row_labels.tolist() == list("aabcdef")
    with pytest.raises(ValueError, match="some repeat"):
        X + Z


def test_a_changed_file_gives_no_ids(tmp_path):
    X = cm.load(embeddings(tmp_path / "x.parquet", TEXTS), index_col="id")
    embeddings(tmp_path / "x.parquet", LARGE)
    with pytest.raises(ValueError, match="has changed"):
        assert X.row_labels


def test_no_id_is_read_until_it_is_needed(tmp_path, reads):
    path = embeddings(tmp_path / "x.parquet", TEXTS)
    X, again = cm.load(path, index_col="id"), cm.load(path, index_col=1, columns="vector")
    Y = cm.concat([(X - X.mean(axis=0) + again)[2:] * again[2:], X])
    cm.explain(program := cm.Program(Y=Y, C=X.T @ again, best=cm.ids_at(X, X.argmax(axis=0))))
    cm.run(cm.Program(Y=Y), out=tmp_path / "out")
    assert not reads
    assert cm.run(program)["best"].tolist() == [TEXTS[-1]] * 2
    assert reads == [(6, 7)]


def test_two_files_are_compared_once(tmp_path, reads):
    X, Y = (cm.load(embeddings(tmp_path / f"{n}.parquet", TEXTS), index_col="id") for n in "xy")
    assert (X + Y + Y * X - Y).labels[0]
    assert reads == [(0, 7)] * 2


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (pa.array(list("abababa")).dictionary_encode(), list("abababa")),
        (pa.array([2**64 - 1] * 7, pa.uint64()), [2**64 - 1] * 7),
        (pa.array(map(Decimal, range(7)), pa.decimal128(18)), list(range(7))),
        (pa.array([Decimal(10**30 + 1)] * 7, pa.decimal128(38)), [str(10**30 + 1)] * 7),
    ],
)
def test_the_types_that_ids_are_stored_in(stored, expected, tmp_path):
    X = cm.load(embeddings(tmp_path / "x.parquet", stored), index_col=-1)
    assert X.row_labels.tolist() == expected


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index(TEXTS), TEXTS),
        (pd.Index(LARGE, name="id"), LARGE),
        (pd.RangeIndex(10, 24, 2, name="id"), list(range(10, 24, 2))),
        (pd.RangeIndex(7), None),
        (pd.MultiIndex.from_arrays([TEXTS, LARGE], names=["text", "number"]), None),
    ],
)
def test_the_index_of_a_dataframe_in_parquet(index, expected, tmp_path):
    pd.DataFrame(VALUES, index, ["a", "b"]).to_parquet(path := tmp_path / "x.parquet")
    assert_holds(X := cm.load(path), VALUES)
    assert X.row_labels is None if expected is None else X.row_labels.tolist() == expected
    assert cm.load(path, index_col=False).row_labels is None
    for name in filter(None, index.names):
        assert_holds(X := cm.load(path, index_col=name), VALUES)
        assert X.row_labels.tolist() == index.get_level_values(name).tolist()


@pytest.mark.parametrize("has_statistics", [True, False])
def test_a_null_id_is_named(has_statistics, tmp_path):
    ids = [*TEXTS[:4], None, "x", "y"]
    path = embeddings(tmp_path / "x.parquet", ids, write_statistics=has_statistics)
    with pytest.raises(ValueError, match=r"row 4 of .* has no id"):
        X = cm.load(path, index_col="id")
        assert not has_statistics and X.row_labels


@pytest.mark.parametrize(
    ("text", "options", "ids"),
    [
        ("a,id,b\n1,x,2\n3,y,4\n", {"index_col": "id"}, ["x", "y"]),
        ("a;b;id\n1,0;2,0; 5\n3,0;4,0; 6\n", {"index_col": -1}, [5, 6]),
        ("x,1,2\ny,3,4\n", {"index_col": 0}, ["x", "y"]),
        ("id,10,20\nx,1,2\ny,3,4\n", {"index_col": 0}, ["x", "y"]),
        (",10,20\n8,1,2\n9,3,4\n", {"index_col": 0}, [8, 9]),
        (",id,a,b\n0,x,1,2\n1,y,3,4\n", {"index_col": "id"}, ["x", "y"]),
        ("id,a,b,c\nx,1,2,u\ny,3,4,v\n", {"index_col": "id", "columns": slice(3)}, ["x", "y"]),
        (f"id,a,b\n{2**64},1,2\n7,3,4\n", {"index_col": "id"}, [str(2**64), "7"]),
        ("id,a,b\n1e3,1,2\n1000,3,4\n", {"index_col": "id"}, ["1e3", "1000"]),
    ],
)
def test_layouts_of_a_csv_file(text, options, ids, tmp_path):
    X = load_quietly(saved(tmp_path, text), **options)
    assert_holds(X, [[1, 2], [3, 4]])
    assert X.row_labels.tolist() == ids


def test_a_header_alone_has_no_rows_and_no_ids(tmp_path):
    X = cm.load(saved(tmp_path, "id,a,b\n"), index_col="id")
    assert (X.shape, X.row_labels.tolist()) == ((0, 2), [])


def test_many_ids_are_read_again_from_a_gzipped_file(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_HELD_ID_BYTES", 0)
    content = gzip.compress(write_csv(tmp_path / "x.csv", TEXTS).read_bytes())
    X = cm.load(saved(tmp_path, content, "x.csv.gz"), index_col="id")
    assert (X.labels[0].column.held_bytes, X[3:].row_labels.tolist()) == (0, TEXTS[3:])


@pytest.mark.parametrize(
    ("text", "index_col", "message"),
    [
        ("id,a\nx,1\n,2\n", "id", "line 3: the id is empty"),
        ("id,a\n5,1\nNA,2\n6,3\n", "id", "line 3: the id is 'NA', and all others are numbers"),
        ("id,a\n5,1\n", "ID", "has no column 'ID'; it has 'id', 'a'"),
        ("5,1.5\n6,2.5\n", "id", "no header to find 'id' in"),
        ("id,a\nx,1\n", None, "has the rows' ids, pass index_col="),
        ("id,a\n5,1\n", 2, "has no column 2"),
        ("id\n5\n6\n", "id", "no column to read but that of the ids"),
        ("id,a\n5,1\n", ["id", "a"], "index_col must be one name or position"),
        ("id,a\n5,1\n", True, "index_col must be one name or position"),
    ],
)
def test_bad_ids_in_a_csv_file(text, index_col, message, tmp_path):
    with pytest.raises(cm.CumulonError, match=message):
        cm.load(saved(tmp_path, text), index_col=index_col)


@pytest.mark.parametrize(
    ("index_col", "message"),
    [
        ("key", "has no column 'key'; it has 'vector', 'id'"),
        ("vector", "index_col takes one of integers or text"),
        (None, "the ids with index_col="),
    ],
)
def test_bad_ids_in_a_parquet_file(index_col, message, tmp_path):
    with pytest.raises(cm.CumulonError, match=message):
        cm.load(embeddings(tmp_path / "x.parquet", TEXTS), index_col=index_col)
