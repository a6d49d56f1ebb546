"""A stream gives the right tiles in any order, and reads only the version that was loaded."""

import errno
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import cumulon as cm
from cumulon.tiles.formats.reading import spool
from cumulon.tiles.io.traffic import TrafficMeter
from tests.support.marks import slow, slow_except
from tests.support.s3_proxy import S3Proxy
from tests.unit.tiles.loading import read_tiles, streamed, tile_regions

# The first column repeats its values, so that Parquet keeps a dictionary for it.
X = np.random.default_rng(0).normal(size=(600, 12)) * [0, *[1] * 11] + np.arange(600)[:, None] % 3
SMALL_PAGES = {"data_page_size": 200, "dictionary_pagesize_limit": 400, "write_batch_size": 20}


def write_table(path, values, **options):
    pq.write_table(
        pa.table(list(values.T), list(map(str, range(values.shape[1])))), path, **options
    )


def write_lists(path, values):
    table = pa.table({"a": values[:, 0], "b": values[:, 1:-1].tolist(), "c": values[:, -1]})
    pq.write_table(table, path, row_group_size=400, **SMALL_PAGES)


def write_parts(write, suffix):
    def write_folder(path, values):
        path.mkdir()
        for number, rows in enumerate(np.array_split(values, 20)):
            write(path / f"{number}{suffix}", rows)

    return write_folder


def write_zarr(**options):
    return lambda path, values: zarr.create_array(path, data=values, **options)


WRITERS = {
    "c.npy": np.save,
    "f.npy": lambda path, values: np.save(path, values.astype(">f8", "F")),
    "npy-parts": write_parts(np.save, ".npy"),
    "pandas.parquet": lambda path, values: pd.DataFrame(values).to_parquet(path),
    "groups.parquet": lambda path, values: write_table(path, values, row_group_size=25),
    "pages.parquet": lambda path, values: write_table(
        path, values, row_group_size=350, write_page_checksum=True, **SMALL_PAGES
    ),
    "pages-v2.parquet": lambda path, values: write_table(
        path, values, data_page_version="2.0", compression="zstd", **SMALL_PAGES
    ),
    "lists.parquet": write_lists,
    "parquet-parts": write_parts(write_table, ".parquet"),
    "a.csv": partial(np.savetxt, delimiter=","),
    "a.csv.gz": partial(np.savetxt, delimiter=","),
    "chunks.zarr": write_zarr(chunks=(70, 5)),
    "shards.zarr": write_zarr(chunks=(50, 6), shards=(400, 12)),
    "index-first.zarr": write_zarr(
        chunks=(100, 4), shards={"shape": (300, 8), "index_location": "start"}
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, write in WRITERS.items():
        write(folder / name, X)
    return folder


@pytest.fixture(scope="module")
def proxy():
    with closing(S3Proxy()) as proxy, proxy.as_aws():
        yield proxy


@pytest.fixture(scope="module")
def bucket(folder, proxy):
    return proxy.new_bucket(folder)


@pytest.mark.parametrize(
    "name",
    slow_except(WRITERS, "f.npy", "pages-v2.parquet", "lists.parquet", "index-first.zarr", "a.csv"),
)
@pytest.mark.parametrize("is_remote", [False, slow(True)])
def test_any_regions_in_any_order(name, is_remote, folder, bucket):
    matrix, rng = cm.load(f"{bucket if is_remote else folder}/{name}"), np.random.default_rng(0)
    for memory_bytes in (20_000, 2**26):
        regions = [
            tuple(slice(*sorted(rng.integers(n + 1, size=2).tolist())) for n in X.shape)
            for _ in range(6)
        ]
        for region, tile in streamed(matrix, regions * 2, memory_bytes):
            assert np.array_equal(tile, X[region])


@pytest.mark.parametrize(
    "name",
    slow_except(WRITERS, "c.npy", "groups.parquet", "pages.parquet", "shards.zarr", "a.csv.gz"),
)
def test_a_pass_fetches_each_byte_once(name, folder, bucket, proxy):
    matrix, memory_bytes = cm.load(f"{bucket}/{name}"), 40_000
    proxy.reset()
    with (meter := TrafficMeter()).counting():
        assert np.array_equal(read_tiles(matrix, 5, memory_bytes), X)
    files = [folder / name, *(folder / name).rglob("*")]
    stored_bytes = sum(file.stat().st_size for file in files if file.is_file())
    assert meter.take() == proxy.total() == proxy.total("GET")
    assert proxy.total().bytes_read <= stored_bytes


@pytest.mark.parametrize("name", slow_except(WRITERS, "npy-parts", "groups.parquet", "chunks.zarr"))
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_read_never_gives_another_version(name, is_remote, folder, bucket, proxy):
    path = folder / f"changing-{is_remote}-{name}"
    WRITERS[name](path, X)
    matrix = cm.load(f"{bucket if is_remote else folder}/{path.name}")
    WRITERS[name](other := folder / f"other-{path.name}", -X)
    last = max(other.rglob("*[0-9]*"), default=other)
    shutil.copyfile(last, changed := path / last.relative_to(other))
    os.utime(changed, (1e9, 1e9))
    with pytest.raises(ValueError, match="has changed"):
        for region, tile in streamed(matrix, tile_regions(matrix, 100), 40_000):
            assert np.array_equal(tile, X[region])


def test_a_chunk_that_is_new_or_behind_a_link_is_never_the_fill_value(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(4, 2), chunks=(2, 2), dtype="f8")
    array[:2] = 1
    before = cm.load(tmp_path / "a.zarr")
    array[2:] = 2
    with pytest.raises(ValueError, match="has changed"):
        read_tiles(before)
    (tmp_path / "a.zarr/c").rename(tmp_path / "elsewhere")
    (tmp_path / "a.zarr/c").symlink_to(tmp_path / "elsewhere")
    assert read_tiles(cm.load(tmp_path / "a.zarr"))[:, 0].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(("shape", "spools"), [slow((2**15, 64), False), ((64, 2**15), True)])
def test_memory_is_bounded_and_only_a_wide_band_goes_to_disk(
    shape, spools, folder, bucket, proxy, monkeypatch
):
    values, memory_bytes, segments = np.random.default_rng(0).random(shape), 2**22, []
    np.save(folder / f"large-{spools}.npy", values)
    matrix = cm.load(f"{bucket}/large-{spools}.npy")
    monkeypatch.setattr(spool, "_Segment", lambda new=spool._Segment: segments.append(1) or new())
    proxy.reset()
    tracemalloc.start()
    try:
        for region, tile in streamed(matrix, tile_regions(matrix, 1024), memory_bytes):
            assert np.array_equal(tile, values[region])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * memory_bytes and bool(segments) == spools
    assert proxy.total()[:2] == (16, values.nbytes)


def test_later_ranges_are_fetched_while_an_earlier_one_is_awaited(bucket, proxy):
    matrix = cm.load(f"{bucket}/c.npy")
    proxy.reset()
    held = [proxy.inject("hold", "GET") for _ in range(2)]
    with ThreadPoolExecutor(1) as thread:
        values = thread.submit(read_tiles, matrix, 12, 40_000)
        are_both_asked = all(fault.reached.wait(30) for fault in held)
        proxy.reset()
    assert are_both_asked and np.array_equal(values.result(), X)


@pytest.mark.parametrize("is_remote", [False, slow(True)])
def test_damaged_pages_give_an_error_or_the_right_values(is_remote, folder, bucket):
    content, rng = (folder / "pages.parquet").read_bytes(), np.random.default_rng(0)
    start = pq.read_metadata(folder / "pages.parquet").row_group(0).column(1).data_page_offset
    for at in rng.integers(start, start + 100, 6):
        damaged = folder / f"damaged-{is_remote}.parquet"
        damaged.write_bytes(content[:at] + bytes([content[at] ^ 0x5A]) + content[at + 1 :])
        matrix = cm.load(f"{bucket if is_remote else folder}/{damaged.name}")
        try:
            assert np.array_equal(read_tiles(matrix, 100, 20_000), X)
        except cm.CumulonError as error:
            assert "is damaged: in row group 0" in str(error)


def test_a_full_temporary_folder_is_named(bucket, monkeypatch):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    with pytest.raises(cm.CumulonError, match=r"No space left.*TMPDIR"):
        read_tiles(cm.load(f"{bucket}/f.npy"), 12, 4000)
