"""What every implementation of `DurableStore` must do."""

import numpy as np
import pytest

from cumulon.runtime.durable.folder_store import FolderStore
from cumulon.runtime.durable.node_store import NodeStore
from cumulon.tiles.store.tile_store import TileKey

KEYS = [TileKey(1, 0, 0, 0), TileKey(1, 0, 0, 1), TileKey(2, 0, 0, 0)]


@pytest.fixture(params=["folder", "nodes"])
def store(request, tmp_path):
    folder = FolderStore(tmp_path, "run")
    return folder if request.param == "folder" else NodeStore(folder)


def test_tiles_are_put_listed_read_and_deleted(store):
    for key in KEYS + KEYS:
        store.put(key, np.array([key], float))
    assert sorted(store.tile_keys()) == KEYS
    store.delete([1, 7])
    assert list(store.tile_keys()) == KEYS[2:]
    assert store.get(KEYS[0]) is None
    assert store.get(KEYS[2]).tolist() == [list(KEYS[2])]


def test_the_journal_keeps_its_order(store):
    assert store.read_journal() == []
    store.append_journal([False, False])
    store.append_journal([True])
    assert store.read_journal() == [False, False, True]


def test_new_nodes_share_out_what_a_lost_node_wrote_through(tmp_path):
    folder = FolderStore(tmp_path, "run")
    for key in KEYS:
        NodeStore(folder).put(key, np.array([key], float))
    nodes = [NodeStore(folder), NodeStore(folder)]
    for share, node in enumerate(nodes):
        node.adopt(share, len(nodes))
    found = [node.get(key).tolist() for node in nodes for key in node.tile_keys()]
    assert sorted(found) == [[list(key)] for key in KEYS]
