import json
import pickle
from decimal import Decimal

import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr

import cumulon as cm
from cumulon.tiles.formats.binary import npy, npz
from tests.unit.tiles.loading import assert_holds, load_quietly, read_tiles, saved, source_of

A = np.arange(35.0).reshape(5, 7)
NAN = np.nan


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("gap_bytes", [0, 1000])
def test_npy_is_read_in_batches_or_row_by_row(order, gap_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(npy, "gap_bytes", lambda _: gap_bytes)
    monkeypatch.setattr(npy, "_LOCAL_BATCH_BYTES", 100)
    np.save(tmp_path / "a.npy", A.astype(">f8", order))
    assert_holds(cm.load(tmp_path / "a.npy"), A, tile=4)


def test_the_threads_that_read_npy_tiles_parse_no_python(monkeypatch, tmp_path):
    np.save(tmp_path / "a.npy", A)
    matrix = cm.load(tmp_path / "a.npy")
    with monkeypatch.context() as patched:
        patched.setattr("ast.parse", None)
        assert_holds(matrix, A, tile=4)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_a_sparse_npz(layout, tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_matrix(A).asformat(layout))
    matrix = cm.load(tmp_path / "a.npz")
    assert_holds(matrix, A)
    assert isinstance(source_of(matrix).array, scipy.sparse.csr_array)


def test_a_dense_npz_with_one_array_or_several(tmp_path):
    np.savez_compressed(tmp_path / "one.npz", A.astype(">i2"))
    assert_holds(cm.load(tmp_path / "one.npz"), A)
    np.savez(tmp_path / "two.npz", X=A, y=A[0], notes=np.array([{}]))
    with pytest.raises(ValueError, match="pass array= with one of 'X', 'y', 'notes'"):
        cm.load(tmp_path / "two.npz")
    assert_holds(cm.load(tmp_path / "two.npz", array="y"), A[0])


def test_a_bad_npz_is_refused_and_never_unpickled(monkeypatch, tmp_path):
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    path, csr = tmp_path / "a.npz", {"format": "csr", "shape": (1, 2), "indptr": [0, 1]}
    for arrays, cause in [
        ({"x": np.array([{}])}, "object"),
        ({**csr, "data": np.array([{}]), "indices": [0]}, "object"),
        ({**csr, "data": [1j], "indices": [0]}, "complex"),
        ({**csr, "data": [1.0], "indices": [900]}, "damaged"),
        ({**csr, "data": [1.0]}, "not a SciPy sparse matrix"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(cm.CumulonError, match=cause):
            cm.load(path)
    np.savez(path, A)
    with pytest.raises(ValueError, match="damaged"):
        cm.load(saved(tmp_path, path.read_bytes()[:-30], "cut.npz"))
    monkeypatch.setattr(npz, "MAX_NPZ_BYTES", 100)
    with pytest.raises(MemoryError, match="limit"):
        cm.load(path)


@pytest.mark.parametrize("index", [None, list("vwxyz"), pd.Index([9, 3, 5, 1, 2], name="id")])
@pytest.mark.parametrize("memory_bytes", [32, 2**20])
def test_parquet_from_pandas_leaves_out_the_index(index, memory_bytes, tmp_path):
    names = ["a", "a.b", *"cdefg"]
    pd.DataFrame(A, index, names).to_parquet(tmp_path / "a.parquet", row_group_size=2)
    matrix = load_quietly(tmp_path / "a.parquet")
    assert_holds(matrix, A, 3, memory_bytes)
    assert matrix.column_labels.tolist() == names
    chosen = cm.load(tmp_path / "a.parquet", columns=["g", 0, 0])
    assert_holds(chosen, A[:, [6, 0, 0]], 3, memory_bytes)


def parquet_of(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet")
    return folder / "a.parquet"


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1, 2], pa.int8()), np.int8([[1], [2]])),
        (pa.array([2**63 - 1]), np.int64([[2**63 - 1]])),
        (pa.array([True, False]), np.array([[True], [False]])),
        (pa.array([Decimal("1.10")]), np.array([[1.1]])),
        (pa.array([5, 6]).dictionary_encode(), np.int64([[5], [6]])),
        (pa.array([[1, 2], [3, 4]]), np.int64([[1, 2], [3, 4]])),
        (pa.array([[1, 2]], pa.list_(pa.float32(), 2)), np.float32([[1, 2]])),
        (pa.array([[1, 2]], pa.large_list(pa.float64())), np.float64([[1, 2]])),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(A), A),
    ],
)
def test_parquet_types(column, expected, tmp_path):
    matrix = load_quietly(parquet_of(tmp_path, x=column))
    assert matrix.dtype == expected.dtype
    for memory_bytes in (8, 2**20):
        assert_holds(matrix, expected, 3, memory_bytes)


def test_parquet_nulls_are_nan(tmp_path):
    path = parquet_of(tmp_path, a=[1, None], b=[None, [2, None]], c=[None, True], d=[None, None])
    with pytest.warns(RuntimeWarning, match="nulls in 'a', 'b', 'c', 'd'"):
        matrix = cm.load(path)
    assert_holds(matrix, [[1, NAN, NAN, NAN, NAN], [NAN, 2, NAN, 1, NAN]])
    assert matrix.column_labels.tolist() == ["a", "b[0]", "b[1]", "c", "d"]


def test_parquet_that_is_no_matrix(tmp_path):
    path = parquet_of(tmp_path, s=[{"p": 1, "q": None}], name=["x"], a=[1])
    with pytest.raises(TypeError, match=r"column 's'.*columns="):
        cm.load(path)
    assert load_quietly(path, columns="a").dtype == np.int64
    with pytest.raises(ValueError, match=r"cut\.parquet is damaged"):
        cm.load(saved(tmp_path, path.read_bytes()[:-9], "cut.parquet"))
    uneven = cm.load(parquet_of(tmp_path, x=[[1, 2], [3], [4, 5, 6]]))
    with pytest.raises(ValueError, match="row 1 of column 'x' has a list of 1"):
        read_tiles(uneven)
    parquet_of(tmp_path, y=[1, 2, 3])
    with pytest.raises(ValueError, match="has changed"):
        read_tiles(uneven)


def test_planning_parquet_reads_only_the_footer(tmp_path):
    content = parquet_of(tmp_path, a=A[0], b=A.T.tolist()).read_bytes()
    data_bytes = len(content) - 12 - int.from_bytes(content[-8:-4], "little")
    blanked = content[:4] + bytes(data_bytes) + content[4 + data_bytes :]
    matrix = cm.load(saved(tmp_path, blanked, "a.parquet"))
    assert matrix.shape == (7, 6)
    for memory_bytes in (8, 2**20):
        with pytest.raises(cm.CumulonError, match=r"a\.parquet.*row group 0"):
            read_tiles(matrix, 3, memory_bytes)


def test_a_spark_folder(tmp_path):
    for number, rows in [(10, [[5.5, 6]]), (2, [[1, 2], [3, 4]]), (3, [])]:
        table = pa.table({"v": pa.array(rows, None if rows else pa.list_(pa.int64()))})
        pq.write_table(table, tmp_path / f"part-{number}.snappy.parquet")
    for name in ("_SUCCESS", ".part-2.crc", "_temporary/part-0.parquet"):
        saved(tmp_path, "", name)
    assert_holds(load_quietly(tmp_path), [[1, 2], [3, 4], [5.5, 6]])
    saved(tmp_path, "{}", "_delta_log/0.json")
    with pytest.raises(ValueError, match="Delta table"):
        cm.load(tmp_path)


def test_partition_columns_are_left_out_only_when_the_user_chooses(tmp_path):
    pq.write_to_dataset(pa.table({"year": [2, 1], "x": [5, 6]}), tmp_path, ["year"])
    for place in (tmp_path, tmp_path / "*" / "*.parquet"):
        with pytest.raises(ValueError, match=r"partition columns 'year'.*columns="):
            cm.load(place)
        assert_holds(load_quietly(place, columns=slice(None)), [[6], [5]])
    assert_holds(load_quietly(tmp_path / "year=2"), [[5]])


@pytest.mark.parametrize(
    "options",
    [{"zarr_format": 2, "order": "F"}, {"zarr_format": 3}, {"zarr_format": 3, "shards": (4, 4)}],
)
def test_zarr(options, tmp_path):
    zarr.create_array(tmp_path / "a", data=A.astype(">f4"), chunks=(2, 2), **options)
    matrix = load_quietly(tmp_path / "a")
    assert matrix.dtype == np.float32
    assert_holds(matrix, A)


@pytest.mark.parametrize("array", [A, A.ravel()])
def test_small_tiles_share_one_decoding_of_a_zarr_chunk(array, monkeypatch, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=array, chunks=array.shape)
    reads, read = [], zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *call: reads.append(call) or read(*call))
    assert_holds(cm.load(tmp_path / "a.zarr"), array, tile=1)
    assert len(reads) == 1


def test_a_zarr_group(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("X", data=A)
    assert_holds(cm.load(tmp_path / "a.zarr"), A)
    group.create_array("more/y", data=A[0])
    with pytest.raises(ValueError, match="array= with one of 'X', 'more/y'"):
        cm.load(tmp_path / "a.zarr")
    assert_holds(cm.load(tmp_path / "a.zarr", array="more/y"), A[0])


def test_a_damaged_zarr_chunk_is_found_when_read(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=A, chunks=(3, 7))
    saved(tmp_path, "junk", "a.zarr/c/1/0")
    matrix = cm.load(tmp_path / "a.zarr")
    with pytest.raises(ValueError, match=r"a\.zarr is damaged: a chunk in rows 3 to 4"):
        read_tiles(matrix)


@pytest.mark.parametrize(
    "change",
    [
        {"filters": [{"id": "pickle"}]},
        {"compressor": {"id": "pickle"}},
        {"dtype": "|O", "filters": [{"id": "pickle"}]},
    ],
)
def test_zarr_never_unpickles(change, monkeypatch, tmp_path):
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("unpickled"))
    zarr.create_array(tmp_path / "a.zarr", data=A, zarr_format=2)
    loaded_before = cm.load(tmp_path / "a.zarr")
    metadata = tmp_path / "a.zarr" / ".zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | change))
    with pytest.raises(cm.CumulonError):
        cm.load(tmp_path / "a.zarr")
    assert_holds(loaded_before, A)
