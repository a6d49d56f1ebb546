"""The primary nodes as a durable store."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cumulon.tiles.sparse import AnyTile, in_standard_layout
from cumulon.tiles.store.tile_store import TileKey, TileStore


@dataclass(frozen=True)
class NodeStore:
    """One node's part of the store."""

    tiles: TileStore
    send_to_mirror: Callable[[TileKey, AnyTile], None] | None = None

    def put(self, key: TileKey, tile: AnyTile) -> None:
        self.tiles.put(key, tile := in_standard_layout(tile))
        if self.send_to_mirror:
            self.send_to_mirror(key, tile)

    def put_all(self, tiles: Iterable[tuple[TileKey, AnyTile]]) -> None:
        for key, tile in tiles:
            self.put(key, tile)
