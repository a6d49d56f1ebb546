"""Packs the tiles of a work directory of version 1, which has a file for each."""

import re
from itertools import takewhile

from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.store.tile_file import decode_tile
from cumulon.tiles.store.tile_store import TileKey

_TILE = re.compile(r"tiles/(\d+)/(\d+)-(\d+)-(\d+)\.arrow")
_JOURNAL = "verdicts.txt"
_VERDICTS = {b"again\n": False, b"done!\n": True}


def pack_version_1(folder: RemoteFolder, store: ObjectStore) -> list[str]:
    """Returns the files that the packs replace. The run works out again what is damaged."""
    lines = (folder.read(_JOURNAL) or b"").splitlines(keepends=True)
    store = store.after(map(_VERDICTS.__getitem__, takewhile(_VERDICTS.__contains__, lines)))
    files = [found for name in folder.listing() if (found := _TILE.fullmatch(name))]
    for found in files:
        if (tile := decode_tile(folder.read(found.string) or b"")) is not None:
            store.put_all([(TileKey(*map(int, found.groups())), tile)])
    return [_JOURNAL, *(found.string for found in files)]
