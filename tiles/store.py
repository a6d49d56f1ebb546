"""The tiles that one node holds."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from cumulon.tiles.sparse import AnyTile, in_standard_layout

WHOLE = 0


class TileKey(NamedTuple):
    """A tile of a run. Layer `WHOLE` is the tile itself; layers from 1 are its partial sums."""

    matrix: int
    layer: int
    row: int
    column: int


class TileStore:
    """The tiles of one run on one node, in memory. Safe to use from several threads."""

    def __init__(self) -> None:
        self._matrices: dict[int, dict[TileKey, AnyTile]] = {}
        self._lock = threading.Lock()

    def put(self, key: TileKey, tile: AnyTile) -> None:
        tile = in_standard_layout(tile)
        with self._lock:
            self._matrices.setdefault(key.matrix, {})[key] = tile

    def get(self, key: TileKey) -> AnyTile | None:
        with self._lock:
            return self._matrices.get(key.matrix, {}).get(key)

    def held(self) -> list[TileKey]:
        with self._lock:
            return [key for tiles in self._matrices.values() for key in tiles]

    def drop(self, matrices: Iterable[int]) -> None:
        with self._lock:
            for matrix in matrices:
                self._matrices.pop(matrix, None)
