"""The tiles that one node holds."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cumulon.tiles.sparse import AnyTile, in_standard_layout, tile_bytes
from cumulon.tiles.spilling import Spilled, spill

WHOLE = 0


class TileKey(NamedTuple):
    """A tile of a run. Layer `WHOLE` is the tile itself; layers from 1 are its partial sums."""

    matrix: int
    layer: int
    row: int
    column: int


@dataclass(eq=False, slots=True)
class _Entry:
    content: AnyTile | Spilled | None
    """None once dropped."""


class Space:
    """One node's memory for tiles, shared by its runs. Past its size, the oldest go to disk."""

    def __init__(self, memory_bytes: float = math.inf) -> None:
        self._free_bytes = memory_bytes
        self._resident: OrderedDict[_Entry, int] = OrderedDict()
        self._folder: TemporaryDirectory[str] | None = None
        self._names = count()
        # Reentrant, since the garbage collector may end a store at any point.
        self._lock = threading.RLock()

    def admit(self, tile: AnyTile) -> _Entry:
        entry, nbytes = _Entry(tile), tile_bytes(tile)
        with self._lock:
            self._resident[entry] = nbytes
            self._free_bytes -= nbytes
        while self._spill_oldest():
            pass
        return entry

    def forget(self, entry: _Entry) -> None:
        with self._lock:
            self._free_bytes += self._resident.pop(entry, 0)
            content, entry.content = entry.content, None
        if isinstance(content, Spilled):
            content.path.unlink(missing_ok=True)

    def _spill_oldest(self) -> bool:
        with self._lock:
            if self._free_bytes >= 0 or not self._resident:
                return False
            entry, nbytes = self._resident.popitem(last=False)
            self._free_bytes += nbytes
            self._folder = self._folder or TemporaryDirectory(prefix="cumulon-tiles-")
            tile, path = entry.content, Path(self._folder.name, f"{next(self._names)}.arrow")
        spilled = spill(tile, path)
        with self._lock:
            if entry.content is None:
                path.unlink()
            else:
                entry.content = spilled
        return True


class TileStore:
    """The tiles of one run on one node. Safe to use from several threads."""

    def __init__(self, space: Space | None = None) -> None:
        self._space = space or Space()
        self._matrices: dict[int, dict[TileKey, _Entry]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: TileKey) -> bool:
        return self._entry(key) is not None

    def put(self, key: TileKey, tile: AnyTile) -> None:
        entry = self._space.admit(in_standard_layout(tile))
        with self._lock:
            tiles = self._matrices.setdefault(key.matrix, {})
            earlier, tiles[key] = tiles.get(key), entry
        if earlier:
            self._space.forget(earlier)

    def get(self, key: TileKey) -> AnyTile | None:
        """A damaged tile is a lost tile."""
        if (entry := self._entry(key)) is None:
            return None
        if not isinstance(content := entry.content, Spilled):
            return content
        if (tile := content.read()) is None:
            with self._lock:
                self._matrices.get(key.matrix, {}).pop(key, None)
            self._space.forget(entry)
        return tile

    def held(self) -> list[TileKey]:
        with self._lock:
            return [key for tiles in self._matrices.values() for key in tiles]

    def drop(self, matrices: Iterable[int]) -> None:
        with self._lock:
            dropped = [self._matrices.pop(matrix, {}) for matrix in matrices]
        for entry in (entry for tiles in dropped for entry in tiles.values()):
            self._space.forget(entry)

    def __del__(self) -> None:
        # A task of an ended run may still write, so only now is the store sure to be done with.
        self.drop(list(self._matrices))

    def _entry(self, key: TileKey) -> _Entry | None:
        with self._lock:
            return self._matrices.get(key.matrix, {}).get(key)
