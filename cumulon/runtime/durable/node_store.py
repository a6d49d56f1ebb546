"""The primary nodes as a durable store."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from cumulon.runtime.durable.store import DurableStore, StoreSpec
from cumulon.tiles.sparse import AnyTile, in_standard_layout
from cumulon.tiles.store.tile_store import TileKey, TileStore


@dataclass(frozen=True)
class NodeStore:
    """One process's part of the store: a node has its own tiles, and the driver has none."""

    shared: DurableStore | None = None
    """Gets every write too. Without it nothing outlives the run, so no journal is kept."""
    tiles: TileStore = field(default_factory=TileStore)
    send_to_mirror: Callable[[TileKey, AnyTile], None] | None = None
    spec: StoreSpec = field(default_factory=StoreSpec)

    def put(self, key: TileKey, tile: AnyTile) -> None:
        tile, reread = in_standard_layout(tile), None
        if self.shared:
            self.shared.put(key, tile)
            reread = partial(self.shared.get, key)
        self.tiles.put(key, tile, reread)
        if self.send_to_mirror:
            self.send_to_mirror(key, tile)

    def get(self, key: TileKey) -> AnyTile | None:
        return self.tiles.get(key)

    def tile_keys(self) -> list[TileKey]:
        return self.tiles.tile_keys()

    def delete(self, instances: Collection[int]) -> None:
        self.tiles.drop(instances)
        if self.shared:
            self.shared.delete(instances)

    def read_journal(self) -> list[bool]:
        return self.shared.read_journal() if self.shared else []

    def append_journal(self, verdicts: Sequence[bool]) -> None:
        if self.shared:
            self.shared.append_journal(verdicts)

    def adopt(self, share: int, shares: int) -> None:
        """Take over a share of the shared store's tiles. They are read only when needed."""
        if self.shared:
            for key in self.shared.tile_keys():
                if sum(key) % shares == share and key not in self.tiles:
                    self.tiles.put(key, None, partial(self.shared.get, key))
