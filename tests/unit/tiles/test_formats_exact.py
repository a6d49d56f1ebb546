"""Loading never changes a value: it is kept, or refused with its place."""

import base64
import struct
import warnings
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr

import cumulon as cm
from cumulon.tiles.formats.exact import first_rounded
from tests.unit.tiles.loading import assert_holds, load_quietly, read_tiles, saved

ODD = 9007199254740993
NAN = np.nan
MATRIX_MARKET = "%%MatrixMarket matrix {} general\n"


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_rounding_is_found_as_python_finds_it(dtype):
    limits = np.iinfo(dtype)
    bases = product([-(2**63), -(2**53), 0, 2**53, 2**63, 2**64], [-2048, -1024, -1, 0, 1, 2])
    for number in (n for n in map(sum, bases) if limits.min <= n <= limits.max):
        assert first_rounded(np.array([5, number], dtype)) == (
            None if float(number) == number else 1
        )


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("a.csv", "id\n{}\n", "line 2, column 'id'"),
        ("a.csv", "x;id\n1,5;2\n3;-{},0\n", "line 3, column 'id'"),
        ("a.edges", "0 1 2\n1 0 {}\n", "line 2, column 2"),
        ("a.triplets", "0 0 {}\n", "line 1, column 2"),
        ("a.svm", "1 1:2\n1 1:{}\n", "line 2"),
        ("a.svm", "1 1:2\n{} 1:2\n", "line 2"),
        ("a.mtx", MATRIX_MARKET.format("coordinate real") + "% c\n1 1 1\n1 1 {}\n", "a.mtx"),
        ("a.mtx", MATRIX_MARKET.format("array real") + "1 1\n{}\n", "a.mtx"),
    ],
)
def test_a_number_in_text_is_exact_or_refused(name, text, place, tmp_path):
    for number in (ODD, 10**30, "1" + "0" * 400):
        with pytest.raises(ValueError, match=rf"{place}: -?{str(number)[:16]}.*float64"):
            cm.load(saved(tmp_path, text.format(number), name))
    values = read_tiles(load_quietly(saved(tmp_path, text.format(ODD + 1), name)))
    assert int(abs(values).max()) == ODD + 1


def test_a_number_with_an_exponent_may_be_rounded_but_not_to_infinity(tmp_path):
    assert_holds(load_quietly(saved(tmp_path, "1e30,-inf\n")), [[1e30, -np.inf]])
    with pytest.raises(ValueError, match="1e999 is too large"):
        cm.load(saved(tmp_path, "1e999,2\n"))


def test_matrix_market_integers_stay_exact(tmp_path):
    start = MATRIX_MARKET.format("coordinate integer")
    path = saved(tmp_path, f"{start}1 1 1\n1 1 {ODD}\n", "a.mtx")
    assert read_tiles(load_quietly(path)).tolist() == [[ODD]]
    for entries in (f"1\n1 1 {2**63}\n", f"2\n1 1 {2**62}\n1 1 {2**62}\n"):
        with pytest.raises(cm.CumulonError, match=r"a\.mtx"):
            cm.load(saved(tmp_path, f"{start}1 1 {entries}", "a.mtx"))


def test_repeated_entries_of_an_npz_never_wrap(tmp_path):
    def load(values):
        matrix = scipy.sparse.coo_array((np.int8(values), ([0, 0, 0], [0, 0, 1])))
        scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
        return cm.load(tmp_path / "a.npz")

    assert_holds(load([100, 27, 100]), [[127, 100]])
    with pytest.raises(OverflowError, match="does not fit int8"):
        load([100, 28, 1])


@pytest.mark.parametrize(
    "columns",
    [
        lambda ids: {"id": ids, "x": np.float32([1, 2, 3])},
        lambda ids: {"id": [*ids, None]},
        lambda ids: {"id": np.uint64(ids), "x": [-1, 0, 1]},
        lambda ids: {"id": [ids], "x": [0.5]},
        lambda ids: {"id": list(map(Decimal, ids))},
    ],
)
@pytest.mark.filterwarnings("ignore:.*has nulls")
def test_a_parquet_integer_is_exact_or_refused_by_column(columns, tmp_path):
    def load(*ids):
        pq.write_table(pa.table(columns(list(ids))), tmp_path / "a.parquet")
        return cm.load(tmp_path / "a.parquet")

    with pytest.raises(ValueError, match=f"column 'id': {ODD}"):
        load(1, 2, ODD)
    # Here the statistics do not show it.
    with pytest.raises(ValueError, match=f"column 'id': {ODD}"):
        read_tiles(load(1, ODD, 2**60))
    assert {ODD + 1, 2**60} < set(read_tiles(load(1, ODD + 1, 2**60)).ravel().tolist())


def test_parquet_columns_get_a_dtype_that_holds_them_all(tmp_path):
    table = pa.table({"n": np.int32([2**24 + 1]), "x": np.float32([0.1]), "id": [ODD]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert read_tiles(cm.load(path, columns=["n", "x"])).tolist() == [[2**24 + 1, np.float32(0.1)]]
    assert read_tiles(cm.load(path, columns=["n", "id"])).tolist() == [[2**24 + 1, ODD]]


@pytest.mark.parametrize(
    ("extension", "save"),
    [
        ("npy", np.save),
        ("npz", np.savez),
        ("npz", lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.csr_array(rows))),
        ("zarr", lambda path, rows: zarr.create_array(path, data=rows, overwrite=True)),
        ("parquet", lambda path, rows: pd.DataFrame(rows).to_parquet(path)),
    ],
)
def test_files_of_different_dtypes_stack_exactly_or_not_at_all(extension, save, tmp_path):
    def stacked(integers):
        save(tmp_path / f"a.{extension}", np.float32([[0.5, 1]]))
        save(tmp_path / f"b.{extension}", integers)
        return read_tiles(cm.load(tmp_path / "*")).tolist()

    assert stacked(np.int32([[1, 2**24 + 1]])) == [[0.5, 1], [1, 2**24 + 1]]
    assert stacked(np.int64([[1, 2**60]])) == [[0.5, 1], [1, 2**60]]
    with pytest.raises(ValueError, match=rf"b\.{extension}, column '?1'?: {ODD}"):
        stacked(np.int64([[1, ODD]]))


PACKED = {"scale_factor": 0.01, "add_offset": 273}
XARRAY = {"_ARRAY_DIMENSIONS": ["x"]}
STORED = np.int16([150, -9999, 250])


@pytest.mark.parametrize(
    ("stored", "version", "fill", "attributes", "expected"),
    [
        (STORED, 2, -9999, PACKED, [274.5, NAN, 275.5]),
        (STORED, 3, -9999, PACKED, [274.5, NAN, 275.5]),
        (STORED, 3, 0, PACKED | {"_FillValue": -9999}, [274.5, NAN, 275.5]),
        (STORED, 2, -9999, XARRAY, [150, NAN, 250]),
        (STORED, 3, 0, {"missing_value": [150, -9999]}, [NAN, NAN, 250]),
        (STORED, 3, -9999, {}, STORED),
        (np.int16([0, 100]), 3, 0, PACKED, [273.0, 274]),
        (np.int16([0, 100]), 2, 0, PACKED | XARRAY, [NAN, 274]),
        (np.int8([-1, -2]), 3, 0, {"_Unsigned": "true", "_FillValue": -1}, [NAN, 254]),
        (np.int64([-ODD, 5]), 3, 0, {"_FillValue": -ODD}, [NAN, 5]),
        (
            np.float32([1e20, 2]),
            3,
            NAN,
            {"_FillValue": base64.b64encode(struct.pack("<d", 1e20)).decode()},
            np.float32([NAN, 2]),
        ),
    ],
)
def test_packed_zarr_is_decoded(stored, version, fill, attributes, expected, tmp_path):
    path = tmp_path / "a.zarr"
    zarr.create_array(
        path, data=stored, zarr_format=version, fill_value=fill, attributes=attributes
    )
    matrix = load_quietly(path)
    assert matrix.dtype == np.asarray(expected).dtype
    assert_holds(matrix, expected, tile=2)


def test_packed_zarr_that_cannot_be_decoded_exactly(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=np.int64([[1, ODD]]))
    array.attrs["_FillValue"] = -1
    with pytest.raises(ValueError, match=f"column 1: {ODD}"):
        read_tiles(cm.load(tmp_path / "a.zarr"))
    array.attrs["scale_factor"] = "half"
    with pytest.raises(ValueError, match="scale_factor is not one number"):
        cm.load(tmp_path / "a.zarr")


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_that_pandas_saves_is_read_whole_or_asked_about(separator, tmp_path):
    rng, loaded = np.random.default_rng(ord(separator)), 0
    for width, is_whole, has_names, header, has_gap in product([1, 3], *[[False, True]] * 4):
        values = rng.integers(0, 3, (4, width)) if is_whole else rng.normal(size=(4, width))
        frame = pd.DataFrame(values, columns=list("abc"[:width]) if has_names else None)
        if has_gap:
            frame = frame.reindex([0, -1, 1, 2, 3])
        frame.to_csv(tmp_path / "a.csv", sep=separator, header=header, index=False)
        with warnings.catch_warnings(action="ignore"):
            try:
                matrix, loaded = cm.load(tmp_path / "a.csv"), loaded + 1
            except ValueError as error:
                assert "header=" in str(error) or "keep_empty_rows=" in str(error)
                matrix = cm.load(tmp_path / "a.csv", header=header, keep_empty_rows=True)
        assert_holds(matrix, frame.to_numpy(), tile=9)
    assert loaded > 12


@pytest.mark.parametrize(
    "rows",
    [
        [0, 5.5, 6.5],
        [0, 1, 0],
        [2020, 7],
        [[1990, 2000], [1, 2]],
        [[4, 9], [0.5, NAN], [1.5, 1e30]],
    ],
)
def test_a_csv_output_never_starts_like_a_header(rows, tmp_path):
    cm.run(cm.Program(Y=cm.asarray(np.array(rows))), out=tmp_path, format="csv")
    assert_holds(load_quietly(tmp_path / "Y.csv"), np.reshape(rows, (len(rows), -1)))
