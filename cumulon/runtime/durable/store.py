"""The interface to storage that outlives the loss of the transient nodes.

There are two implementations: `NodeStore`, the primary nodes, and `ObjectStore`, the work
directory. A node writes to either with the same `Sync` command.
"""

from collections.abc import Iterable
from typing import Protocol

from cumulon.runtime.durable.pack import Pack
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import TileKey


class DurableStore(Protocol):
    def put_all(self, tiles: Iterable[tuple[TileKey, AnyTile]]) -> Pack | None:
        """Store some tiles of one instance. A tile never changes, so a late or repeated call is
        harmless. Returns the pack that holds them, unless they stay on the node."""
