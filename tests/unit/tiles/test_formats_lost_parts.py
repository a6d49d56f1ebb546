"""An output that has lost or gained a piece is an error, and older outputs still load."""

import json
import shutil

import numpy as np
import pytest
import zarr

import cumulon as cm
from cumulon.tiles.formats import writing
from tests.support.helpers import FIXTURES
from tests.unit.tiles.loading import assert_holds, load_quietly, read_tiles

A = np.arange(12.0).reshape(6, 2)


@pytest.fixture
def written(monkeypatch, tmp_path):
    """Writes an array as an output of several small pieces."""
    monkeypatch.setattr(writing, "REGION_BYTES", 64)

    def write(name, array):
        path = tmp_path / name
        cm.run(
            cm.Program(**{path.stem: cm.asarray(array)}), out=path.parent, format=path.suffix[1:]
        )
        return path

    return write


@pytest.mark.parametrize("array", [A, np.zeros((2, 2)), A[0], A[0, 0]])
def test_a_zarr_output_that_lost_any_chunk_is_an_error(array, written):
    path = written("Y.zarr", array)
    assert_holds(load_quietly(path), array)
    chunks = [file for file in path.rglob("*") if file.is_file() and file.name != "zarr.json"]
    assert len(chunks) == array.size
    for chunk in (chunks[0], chunks[-1]):
        content = chunk.read_bytes()
        chunk.unlink()
        with pytest.raises(ValueError, match=rf"Y\.zarr is damaged.*{chunk.name} is missing"):
            read_tiles(cm.load(path), tile=6)
        chunk.write_bytes(content)


def test_a_missing_chunk_of_another_writer_holds_the_fill_value(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(4,), chunks=(2,), dtype="i2", fill_value=7)[0] = 1
    assert_holds(load_quietly(tmp_path / "a.zarr"), [1, 7, 7, 7])


def lose(path, other):
    (path / "part-00002.parquet").unlink()


def take_a_foreign_part(path, other):
    shutil.copy(other / "part-00001.parquet", path)


def repeat(path, other):
    shutil.copy(path / "part-00000.parquet", path / "part-00001.parquet")


def add(path, other):
    shutil.copy(path / "part-00000.parquet", path / "part-00003.parquet")


@pytest.mark.parametrize("damage", [lose, take_a_foreign_part, repeat, add])
def test_a_parquet_output_with_a_missing_or_foreign_part_is_an_error(damage, written):
    path, other = written("out/Y.parquet", A), written("Z.parquet", -A)
    assert_holds(load_quietly(path / "part-0000[01].parquet"), A[:4])
    damage(path, other)
    for place, options in [(path, {}), (path, {"columns": 0}), (path / "*", {}), (path.parent, {})]:
        with pytest.raises(ValueError, match=r"Y\.parquet is damaged.*part"):
            cm.load(place, **options)
    (path / "_cumulon.json").unlink()
    assert load_quietly(path).shape == (2 * len(list(path.iterdir())), 2)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_outputs_still_load(version, tmp_path):
    folder = shutil.copytree(FIXTURES / f"outputs-v{version}", tmp_path / "out")
    assert_holds(load_quietly(folder / "Y.zarr"), [[1, 2], [3, 4], [0, 0], [0, 0]])
    assert_holds(load_quietly(folder / "Y.parquet"), A)
    (folder / "Y.parquet" / "part-00001.parquet").unlink()
    with pytest.raises(ValueError, match="is damaged"):
        cm.load(folder / "Y.parquet", columns=0)


def test_a_manifest_of_a_later_version_is_refused(written):
    manifest = written("Y.parquet", A) / "_cumulon.json"
    manifest.write_text(json.dumps({"version": 3}))
    with pytest.raises(ValueError, match="upgrade cumulon"):
        cm.load(manifest.parent)
