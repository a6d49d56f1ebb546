"""The interface to storage that outlives the loss of the transient nodes.

There are two implementations: `NodeStore`, the primary nodes, and `FolderStore`, the files of a
work directory. A store that nodes read and write themselves, such as a bucket, implements
`DurableStore`, can be pickled, and is set as `CoordinatorConfig.shared_store`. Commands then carry
it to the nodes, which write through to it and find their tiles in it after a loss.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_store import TileKey


class StoreSpec(NamedTuple):
    """What time estimates assume about a store."""

    bytes_per_second: float = 1e8
    """How fast one writer gets tiles into it."""


class DurableStore(Protocol):
    """The tiles of one run, and its journal.

    A tile never changes, so a late or repeated `put` is harmless. The journal holds the outcome of
    each check of a loop's condition, which a resumed run needs to number its matrices as before.
    """

    @property
    def spec(self) -> StoreSpec: ...

    def put(self, key: TileKey, tile: AnyTile) -> None: ...

    def get(self, key: TileKey) -> AnyTile | None:
        """None if the tile is missing or damaged."""

    def tile_keys(self) -> Iterable[TileKey]: ...

    def delete(self, instances: Collection[int]) -> None:
        """Delete every tile of these matrix instances."""

    def read_journal(self) -> list[bool]: ...

    def append_journal(self, verdicts: Sequence[bool]) -> None:
        """Call it before storing any tile that follows from these verdicts."""
