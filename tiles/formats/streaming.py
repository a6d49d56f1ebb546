"""Reads many tiles of a source, in an order that is known in advance."""

from collections.abc import Sequence

from cumulon.tiles.grid import Region
from cumulon.tiles.sources import Source
from cumulon.tiles.sparse import AnyTile


class TileStream:
    """For one thread. Each region is taken at most once, in about the given order."""

    def __init__(self, source: Source, regions: Sequence[Region], memory_bytes: float) -> None:
        """`memory_bytes` bounds what it holds besides the tiles that were taken."""
        self._source, self._regions = source, regions

    def take(self, number: int) -> AnyTile:
        return self._source.read(self._regions[number])

    def close(self) -> None:
        """Stop reading, and free what was not taken."""
