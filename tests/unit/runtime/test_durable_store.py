"""Packs in the object store."""

import numpy as np
import pytest
import scipy.sparse

from cumulon.runtime.durable import pack
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.tiles.io.locations import locate
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.sparse import as_dense
from cumulon.tiles.store.tile_store import TileKey

TILES = {
    TileKey(3, 0, 0, 0): np.arange(6.0).reshape(2, 3),
    TileKey(3, 2, 0, 1): np.zeros((0, 3), np.int8),
    TileKey(3, 0, 1, 0): scipy.sparse.csr_array(np.eye(9, dtype=np.float32)),
}


@pytest.fixture(params=["folder", "url"])
def store(request, tmp_path):
    place = tmp_path if request.param == "folder" else f"memory://{tmp_path.name}"
    return ObjectStore(RemoteFolder(locate(place, None)), "run")


def test_a_pack_gives_back_its_tiles_and_a_repeated_write_adds_nothing(store):
    made, again = store.put_all(TILES.items()), store.put_all(TILES.items())
    assert list(store.folder.listing()) == [made.name] == [again.name]
    found = pack.decode(made.name, store.folder.read(made.name))
    assert list(found) == list(TILES)
    for key, tile in TILES.items():
        np.testing.assert_array_equal(as_dense(found[key]), as_dense(tile), strict=True)


def test_a_long_index_is_read_whole(store):
    tiles = {TileKey(1, 0, row, 0): np.ones((1, 1)) for row in range(500)}
    store.after([False] * 9000).put_all(tiles.items())
    (found,), verdicts = store.leftovers()
    assert found.tiles.tolist() == [list(key[1:]) for key in tiles]
    assert verdicts == [False] * 9000


def test_packs_of_another_run_or_another_course_of_a_loop_are_ignored(store):
    def put(store, instance, *verdicts):
        store.after(verdicts).put_all([(TileKey(instance, 0, 0, 0), np.ones((1, 1)))])

    put(store, 1, False)
    put(store, 2, False, True)
    put(store, 3, False, False, False)
    put(ObjectStore(store.folder, "other"), 4, False, False, False, False)
    packs, verdicts = store.leftovers()
    assert (sorted(each.instance for each in packs), verdicts) == ([1, 3], [False] * 3)


def test_damage_anywhere_never_gives_other_values():
    made, buffer = pack.encode("run", [True], TILES)
    content = buffer.to_pybytes()
    refused = 0
    for at in range(0, len(content), 3):
        damaged = bytearray(content)
        damaged[at] ^= 1 << at % 8
        if (found := pack.decode(made.name, bytes(damaged))) is None:
            refused += 1
        else:
            assert all(np.array_equal(as_dense(found[k]), as_dense(t)) for k, t in TILES.items())
        index = pack.read_index(bytes(damaged))
        assert index is None or (index.verdicts, index.pack.name) == ([True], made.name)
        assert pack.decode(made.name, content[:at]) is None
    assert refused > 100
