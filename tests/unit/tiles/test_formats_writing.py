import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import zarr

import cumulon as cm
from cumulon.tiles.formats import writing
from cumulon.tiles.formats.writing import OUTPUT_FORMATS, make_sink, parquet_sink
from cumulon.tiles.outputs.output_folder import output_folder
from cumulon.tiles.sources import as_matrix
from tests.unit.tiles.loading import assert_holds, dense, load_quietly, saved, source_of

A = np.random.default_rng(0).normal(size=(13, 11))
BY_REGIONS = ["npy", "csv", "parquet", "zarr"]
ARRAYS = {
    "matrix": A,
    "wide": A.reshape(1, -1),
    "vector": A.ravel(),
    "scalar": np.array(2.5),
    "float32": A.astype(np.float32),
    "float16": A.astype(np.float16),
    "bool": A > 0,
    "counting": np.arange(12, dtype=np.uint8).reshape(3, 4),
    "counting floats": np.array([[0, 1, 2], [0.5, 1, 1]]),
    "large": np.array([[2**63, 1]], np.uint64),
    "extreme": np.array([[np.nan, np.nan], [np.inf, -np.inf], [5e-324, 1.7976931348623157e308]]),
    "symmetric": np.eye(3),
    "no rows": np.empty((0, 3), np.int32),
    "no columns": np.empty((3, 0)),
    "no length": np.empty(0),
}
USUAL_TOOLS = {
    "npy": np.load,
    "npz": lambda path: np.load(path)["arr_0"],
    "mtx": scipy.io.mmread,
    "csv": lambda path: np.loadtxt(path, delimiter=","),
    "parquet": pd.read_parquet,
    "zarr": lambda path: zarr.open(path, mode="r")[...],
}


@pytest.fixture
def small_regions(monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 400)


def fill(sink, array):
    if sink.on_driver:
        assert sink.regions == []
        return sink.write_whole(array)
    matrix = dense(array).reshape(as_matrix(array.shape))
    numbered = list(enumerate(sink.regions))
    for number, region in numbered[::-1] + numbered[:1]:
        pickle.loads(pickle.dumps(sink)).write(number, matrix[region])
    return None


@contextmanager
def open_sink(path, *facts):
    (folder := output_folder(path.parent, [path.name], False)).check()
    sink = make_sink(str(path), folder.draft_of(path.name), *facts)
    with folder.drafting([sink]) as [sink]:
        yield sink
        with folder.committed(lambda _: None):
            pass


def sink_for(path, array):
    sparse = scipy.sparse.issparse(array)
    return open_sink(path, array.shape, array.dtype, sparse, array.size)


def write(path, array):
    with sink_for(path, array) as sink:
        fill(sink, array)
    return path


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_an_output_loads_again_exactly(format, name, small_regions, tmp_path):
    array = ARRAYS[name]
    path = write(tmp_path / f"Y.{format}", array)
    assert names_in(tmp_path) == [path.name]
    matrix = load_quietly(path)
    if format in ("csv", "mtx"):
        assert_holds(matrix, array.reshape((*array.shape, 1, 1)[:2]), tile=50)
    else:
        assert matrix.dtype == array.dtype
        assert_holds(matrix, array, tile=50)
    if array.size or format != "csv":
        assert np.array_equal(dense(USUAL_TOOLS[format](path)).ravel(), array.ravel(), True)


@pytest.mark.parametrize("dtype", [float, bool, np.int8])
@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_a_sparse_output(format, dtype, tmp_path):
    array = scipy.sparse.csr_array((A * (A > 1)).astype(dtype))
    matrix = load_quietly(path := write(tmp_path / f"Y.{format}", array))
    assert_holds(matrix, array, tile=50)
    assert (source_of(matrix).density is None) == (format in BY_REGIONS)
    if format == "npz":
        assert (scipy.sparse.load_npz(path) != array).nnz == 0


@pytest.mark.parametrize("format", ["npz", "mtx"])
def test_a_sparse_vector_may_come_as_one_row(format, tmp_path):
    with open_sink(tmp_path / f"Y.{format}", (3,), float, True, 1) as sink:
        sink.write_whole(scipy.sparse.csr_array([[0, 2.0, 0]]))
    assert_holds(cm.load(sink.path), [0, 2, 0] if format == "npz" else [[0], [2], [0]])
    assert format != "npz" or scipy.sparse.load_npz(sink.path).format == "csr"


def test_a_very_wide_parquet_output_is_one_list_column(monkeypatch, tmp_path):
    monkeypatch.setattr(parquet_sink, "MAX_PLAIN_COLUMNS", 5)
    assert_holds(load_quietly(path := write(tmp_path / "Y.parquet", A)), A)
    assert pq.read_table(path)["values"].to_pylist() == A.tolist()


def test_a_parquet_output_that_lost_a_part_is_refused(small_regions, tmp_path):
    (write(tmp_path / "Y.parquet", A) / "part-00001.parquet").unlink()
    with pytest.raises(ValueError, match=r"written with shape \(13, 11\)"):
        cm.load(tmp_path / "Y.parquet")


@pytest.mark.parametrize("shape", [(10**5, 10**4), (10**8, 3), (50, 10**6), (10**9,)])
@pytest.mark.parametrize("format", BY_REGIONS)
def test_regions_are_small_and_cover_the_matrix(format, shape, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**50))
    with (
        pytest.raises(RuntimeError, match="is not whole"),
        open_sink(tmp_path / f"Y.{format}", shape, float, False, 0) as sink,
    ):
        cells = [(r.stop - r.start) * (c.stop - c.start) for r, c in sink.regions]
        assert sum(cells) == np.prod(shape)
        assert 2**23 < 8 * max(cells) <= 2**26
        assert len(pickle.dumps(sink)) < 1000
    assert names_in(tmp_path) == []


def test_processes_write_several_outputs_at_once(small_regions, tmp_path):
    with (
        ExitStack() as stack,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        sinks = [stack.enter_context(sink_for(tmp_path / f"Y.{f}", A)) for f in BY_REGIONS]
        writes = [pool.submit(s.write, n, A[r]) for s in sinks for n, r in enumerate(s.regions)]
        for done in writes:
            done.result()
        assert all(name.startswith(".") for name in names_in(tmp_path))
    for sink in sinks:
        assert_holds(cm.load(sink.path), A, tile=50)


@pytest.mark.parametrize("format", ["csv", "parquet", "zarr"])
def test_what_an_interrupted_write_leaves_stays_out(format, monkeypatch, tmp_path):
    with sink_for(tmp_path / f"Y.{format}", A) as sink:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Path, "replace", lambda *_: 1 / 0)
            patch.setattr(Path, "unlink", lambda *_, **__: None)
            sink.write(0, -A)
        sink.write(0, A)
    assert_holds(load_quietly(sink.path), A, tile=50)
    assert not list(tmp_path.rglob("scratch-*"))


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_a_failed_run_leaves_the_older_output_and_a_good_one_replaces_it(format, tmp_path):
    path = write(tmp_path / f"Y.{format}", A)
    with pytest.raises(KeyboardInterrupt), sink_for(path, A.T) as sink:
        fill(sink, A.T)
        raise KeyboardInterrupt
    assert_holds(cm.load(path), A, tile=50)
    assert_holds(cm.load(write(path, A[:2])), A[:2], tile=50)
    assert names_in(tmp_path) == [path.name]


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_a_folder_of_other_things_is_never_replaced(format, tmp_path):
    path = tmp_path / f"Y.{format}"
    with pytest.raises(OSError, match=r"notes\.txt"), sink_for(path, A) as sink:
        fill(sink, A)
        saved(path, "mine", "notes.txt")
    with pytest.raises(OSError, match="cumulon did not write"):
        sink_for(path, A).__enter__()
    assert (names_in(tmp_path), names_in(path)) == ([path.name], ["notes.txt"])


def test_a_zarr_group_is_never_replaced(tmp_path):
    zarr.create_group(tmp_path / "Y.zarr").create_array("mine", data=A)
    with pytest.raises(OSError, match="cumulon did not write"):
        write(tmp_path / "Y.zarr", A)


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "entries", "cause"),
    [
        ("npz", (10**5, 10**4), float, None, "limit for this format is 4 GiB"),
        ("npz", (10**6, 10**6), float, 1e9, "limit"),
        ("npz", (10**9, 2), float, 5, "100,000,000 rows"),
        ("mtx", (10**4, 10**4), float, None, "limit for this format is 1 GiB"),
        *[(format, (10**8, 10**8), float, None, "the disk has") for format in BY_REGIONS],
        ("npy", (2,), complex, None, "complex"),
    ],
)
def test_refusals_come_on_entry(format, shape, dtype, entries, cause, tmp_path):
    sink = open_sink(tmp_path / "out" / f"Y.{format}", shape, dtype, bool(entries), entries or 0)
    with pytest.raises(cm.CumulonError, match=cause):
        sink.__enter__()
    assert names_in(tmp_path) == []


def test_a_place_that_cannot_be_written(tmp_path):
    with pytest.raises(OSError, match="is not a folder"):
        write(saved(tmp_path, "x", "file") / "Y.npy", A)


def test_a_csv_refuses_an_integer_that_would_load_as_another(tmp_path):
    with pytest.raises(OverflowError, match="9007199254740993"):
        write(tmp_path / "Y.csv", np.array([2**53 + 1]))
    assert names_in(tmp_path) == []
