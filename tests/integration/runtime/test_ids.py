"""Real workers read ids and write them, on a disk and in a bucket."""

import io
from unittest.mock import Mock

import fsspec
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import NearestNeighbors

import cumulon as cm
from cumulon.tiles.formats import writing
from cumulon.tiles.formats.binary.parquet_ids import ParquetIds
from cumulon.tiles.formats.writing import output_labels

VECTORS = np.random.default_rng(0).normal(size=(120, 8)).astype(np.float32)
IDS = np.array([f"{n:03}" if n % 2 else f'é, "{n}"' for n in range(len(VECTORS))], object)
PLACES = NearestNeighbors(n_neighbors=5, metric="cosine").fit(VECTORS).kneighbors()[1]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(writing, "REGION_BYTES", 12_000)


def load_items(folder):
    for number, rows in enumerate([slice(70), slice(70, None)]):
        frame = pd.DataFrame({"id": IDS[rows], "vector": list(VECTORS[rows])})
        with fsspec.open(f"{folder}/{number}.parquet", "wb") as file:
            file.write(frame.to_parquet(row_group_size=30))
    return cm.load(str(folder), index_col="id")


def neighbours_of(X):
    return cm.Program(nearest=cm.algorithms.nearest_neighbors(X, 5, metric="cosine").ids)


def assert_saved(url):
    store, path = fsspec.url_to_fs(str(url))
    store.invalidate_cache()
    if path.endswith("parquet"):
        frame = pd.read_parquet(path, filesystem=store)
    else:
        frame = pd.read_csv(io.BytesIO(store.cat_file(path)), dtype=str).set_index("id")
    assert (frame.index.tolist(), frame.to_numpy().tolist()) == (list(IDS), IDS[PLACES].tolist())


def test_each_ids_nearest_ids_through_a_hit_and_the_driver_reads_none(
    refilled, tmp_path, monkeypatch
):
    cluster = refilled(1)
    monkeypatch.setattr(ParquetIds, "chunks", None)
    program, out = neighbours_of(load_items(tmp_path / "items")), tmp_path / "out"
    result = cm.run(program, cluster, tile=32, hit_at=0.6, out=out, format="parquet")
    assert result.stats["hits"] == 1
    assert len(list(out.glob("*/part-*"))) > 1
    assert_saved(out / "nearest.parquet")


@pytest.mark.broad
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_from_a_bucket_to_a_bucket(format, s3_proxy, monkeypatch):
    bucket = s3_proxy.new_bucket()
    program = neighbours_of(load_items(f"{bucket}/items"))
    with cm.LocalCluster(primary=1) as cluster, monkeypatch.context() as patch:
        patch.setattr(ParquetIds, "chunks", None)
        result = cm.run(program, cluster, out=f"{bucket}/out", format=format)
    assert_saved(f"{bucket}/out/nearest.{format}")
    assert result["nearest"].compute().tolist() == IDS[PLACES].tolist()


def test_the_driver_writes_if_only_it_reaches_the_ids(refilled, tmp_path):
    X = load_items(f"memory://{tmp_path.name}")
    positions = cm.asarray(pd.DataFrame(PLACES, pd.Index(IDS, name="id")))
    program = cm.Program(nearest=cm.ids_at(X, positions))
    with pytest.warns(RuntimeWarning, match="nodes cannot read memory://"):
        cm.run(program, refilled(0), out=tmp_path, format="csv")
    assert_saved(tmp_path / "nearest.csv")


def test_ids_that_the_driver_holds_are_sent_unless_they_are_many(refilled, tmp_path, monkeypatch):
    program, relayed = neighbours_of(pd.DataFrame(VECTORS, pd.Index(IDS, name="id"))), []
    for most_bytes in (2**20, 100):
        monkeypatch.setattr(output_labels, "MAX_SENT_ID_BYTES", most_bytes)
        result = cm.run(program, refilled(0), out=tmp_path, format="parquet")
        relayed.append(result.stats["bytes_through_driver"])
        assert_saved(tmp_path / "nearest.parquet")
    assert relayed[1] - relayed[0] == PLACES.nbytes


def test_a_resumed_run_saves_the_ids(tmp_path, monkeypatch):
    places = {"out": tmp_path / "out", "workdir": tmp_path / "work", "format": "parquet"}
    X = load_items(tmp_path / "items")
    with monkeypatch.context() as patch, pytest.raises(cm.CumulonError, match="unreadable"):
        patch.setattr(ParquetIds, "chunks", Mock(side_effect=cm.CumulonError("unreadable")))
        cm.run(neighbours_of(X), **places)
    again = neighbours_of(cm.load(tmp_path / "items", index_col="id"))
    assert cm.run(again, resume=True, **places).stats["resumed"]
    assert_saved(tmp_path / "out/nearest.parquet")
