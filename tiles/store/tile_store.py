"""The tiles that one node holds, in memory or on disk."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Index
from cumulon.tiles.sparse import AnyTile, in_standard_layout, resident_bytes
from cumulon.tiles.store.spare_copies import SpareCopies, SpareCopy
from cumulon.tiles.store.tile_file import read_tile, write_tile

WHOLE = 0

Held = dict[int, NDArray[np.int32]]
"""For each matrix, a row (layer, row, column) for each of its tiles."""
Reread = Callable[[], AnyTile | None]


class TileKey(NamedTuple):
    """A tile of a run. Layer `WHOLE` is the tile itself; layers from 1 are its partial sums."""

    matrix: int
    layer: int
    row: int
    column: int

    @property
    def at(self) -> Index:
        return self.row, self.column


@dataclass(eq=False, slots=True)
class _Entry:
    tile: AnyTile | None
    reread: Reread | None
    read_source: Reread | None = None
    spill_file: Path | None = None
    is_dropped: bool = False
    stores: int = 1
    """How many have it. A persisted tile is shared with the runs that read it."""


class TileMemory:
    """One node's memory for tiles, shared by its runs. Past its size, spare copies are given up,
    and then the oldest tiles spill to disk."""

    def __init__(
        self,
        size: float | Callable[[float], float] = math.inf,
        parent: str | None = None,
    ) -> None:
        """`size` is in bytes, or gives them from what the runs have reserved for their tasks.
        Tiles spill into a folder of their own in `parent`, by default the temporary folder."""
        self._parent, self._size = parent, size if callable(size) else lambda _: size
        self.memory_bytes, self._held_bytes = self._size(0), 0
        self.spares = SpareCopies()
        self._reserved: dict[str, float] = {}
        self._resident: OrderedDict[_Entry, int] = OrderedDict()
        self._folder: TemporaryDirectory[str] | None = None
        self._names = count()
        # Reentrant, since the garbage collector may end a store at any point.
        self._lock = threading.RLock()

    @property
    def has_spilled(self) -> bool:
        return self._folder is not None

    @property
    def free_bytes(self) -> float:
        """Spare copies count as free."""
        return self.memory_bytes - self._held_bytes

    def has_room(self, *tiles: AnyTile) -> bool:
        """Whether the tiles fit without spilling another."""
        return sum(map(resident_bytes, tiles)) <= self.free_bytes

    def reserve(self, run: str, working_bytes: float) -> None:
        """Keep so much free for a run's tasks, until it is called again with 0."""
        with self._lock:
            if working_bytes:
                self._reserved[run] = working_bytes
            else:
                self._reserved.pop(run, None)
            self.memory_bytes = self._size(sum(self._reserved.values()))

    def spill_excess(self) -> None:
        self.spares.shrink_to(self.free_bytes)
        while self._evict_oldest():
            pass

    def admit(self, entry: _Entry) -> None:
        with self._lock:
            if entry.is_dropped:
                return
            self._resident[entry] = nbytes = resident_bytes(entry.tile)
            self._held_bytes += nbytes
        self.spill_excess()

    def evict_first(self, entry: _Entry) -> None:
        """If its source can give it again, it is the next to go, and is not written to disk."""
        with self._lock:
            if entry in self._resident and (reread := entry.reread or entry.read_source):
                entry.reread = reread
                self._resident.move_to_end(entry, last=False)

    def keep_spare(self, copy: SpareCopy, index: Index, tile: AnyTile) -> None:
        self.spares.add(copy, index, tile)
        self.spares.shrink_to(self.free_bytes)

    def share(self, entry: _Entry) -> bool:
        """Count one more store that has it. False if it is gone."""
        with self._lock:
            entry.stores += not entry.is_dropped
            return not entry.is_dropped

    def forget(self, entry: _Entry) -> bool:
        """Count one store fewer. Returns whether that was the last."""
        with self._lock:
            entry.stores -= 1
            if entry.stores:
                return False
            self._held_bytes -= self._resident.pop(entry, 0)
            entry.is_dropped = True
        if entry.spill_file:
            entry.spill_file.unlink(missing_ok=True)
        return True

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _evict_oldest(self) -> bool:
        with self._lock:
            if self._held_bytes <= self.memory_bytes or not self._resident:
                return False
            entry, nbytes = self._resident.popitem(last=False)
            self._held_bytes -= nbytes
            if entry.reread is None:
                if not self._folder:
                    self._folder = TemporaryDirectory(prefix="cumulon-tiles-", dir=self._parent)
                entry.spill_file = Path(self._folder.name, f"{next(self._names)}.arrow")
        if entry.spill_file:
            write_tile(entry.tile, entry.spill_file)
            entry.reread = partial(read_tile, entry.spill_file)
            if entry.is_dropped:
                entry.spill_file.unlink(missing_ok=True)
        entry.tile = None
        return True


class TileStore:
    """The tiles of one run on one node. Safe to use from several threads."""

    def __init__(self, memory: TileMemory | None = None) -> None:
        self._memory = memory or TileMemory()
        self.spent: set[int] = set()
        """The inputs whose tiles only a recovery needs after their next read."""
        self.spares: dict[int, SpareCopy] = {}
        """For each persisted input, the tiles that outlast the run. `get` finds them too."""
        self._fetched: dict[int, SpareCopy] = {}
        self._matrices: dict[int, dict[TileKey, _Entry]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: TileKey) -> bool:
        return self._entry(key) is not None

    def has(self, key: TileKey) -> bool:
        """If only as a spare copy."""
        return key in self or self.get(key) is not None

    def put(
        self,
        key: TileKey,
        tile: AnyTile | None,
        reread: Reread | None = None,
        read_source: Reread | None = None,
    ) -> None:
        """With `reread` the tile is never spilled, and need not be given. `read_source` is slower
        than a spill, and takes its place only once the tile is spent."""
        entry = _Entry(None if tile is None else in_standard_layout(tile), reread, read_source)
        self._set(key, entry)
        if tile is not None:
            self._memory.admit(entry)

    def share(self, key: TileKey, other: "TileStore", other_key: TileKey) -> bool:
        """Hold the very tile that another store has, in memory or on disk. False if it has none."""
        entry = other._entry(other_key)
        if is_shared := entry is not None and self._memory.share(entry):
            self._set(key, entry)
        return is_shared

    def keep_fetched(self, run: str, matrix: int) -> None:
        """Until it is dropped, keep as spares the tiles of this matrix that come from peers."""
        if matrix not in self.spares:
            self.spares[matrix] = self._fetched[matrix] = self._memory.spares.open(run, matrix)

    def keep_spare(self, key: TileKey, tile: AnyTile) -> None:
        """Keep the tile for later runs, if it is of a persisted input and there is room."""
        if key.layer == WHOLE and (copy := self.spares.get(key.matrix)):
            self._memory.keep_spare(copy, key.at, in_standard_layout(tile))

    def take_spare(self, key: TileKey) -> AnyTile | None:
        return self._memory.spares.take(self.spares[key.matrix], key.at)

    def get(self, key: TileKey) -> AnyTile | None:
        """None if it is absent, or if its file is gone or damaged."""
        if (entry := self._entry(key)) is None:
            copy = self.spares.get(key.matrix)
            return copy.tiles.get(key.at) if copy and key.layer == WHOLE else None
        if (tile := entry.tile) is None and entry.reread and (tile := entry.reread()) is None:
            # No other store may take it up again.
            entry.is_dropped = True
            with self._lock:
                if self._matrices.get(key.matrix, {}).get(key) is not entry:
                    return None
                del self._matrices[key.matrix][key]
        if key.matrix in self.spent:
            self._memory.evict_first(entry)
        return tile

    def in_memory(self, key: TileKey) -> AnyTile | None:
        return None if self.is_on_disk(key) else self.get(key)

    def is_on_disk(self, key: TileKey) -> bool:
        """Whether `get` would have to read a file."""
        return (entry := self._entry(key)) is not None and entry.tile is None

    def tile_keys(self) -> list[TileKey]:
        with self._lock:
            return [key for tiles in self._matrices.values() for key in tiles]

    def held(self, verify: bool = False) -> Held:
        for key in self.tile_keys() if verify else ():
            if (entry := self._entry(key)) and entry.spill_file:
                self.get(key)
        with self._lock:
            keys = {matrix: list(tiles) for matrix, tiles in self._matrices.items() if tiles}
        return {matrix: np.array(tiles, np.int32)[:, 1:] for matrix, tiles in keys.items()}

    def drop(self, matrices: Iterable[int]) -> None:
        for matrix in self._fetched.keys() & (matrices := list(matrices)):
            self._memory.spares.empty(self._fetched.pop(matrix))
            del self.spares[matrix]
        with self._lock:
            dropped = [self._matrices.pop(matrix, {}) for matrix in matrices]
        for key, entry in (item for tiles in dropped for item in tiles.items()):
            if self._memory.forget(entry) and (tile := entry.tile) is not None:
                self.keep_spare(key, tile)

    def remove(self, keys: Iterable[TileKey]) -> None:
        with self._lock:
            removed = [self._matrices.get(key.matrix, {}).pop(key, None) for key in keys]
        for entry in filter(None, removed):
            self._memory.forget(entry)

    def __del__(self) -> None:
        # A task of an ended run may still write, so the tiles can be freed only now.
        self.drop([*self._matrices, *self._fetched])

    def _set(self, key: TileKey, entry: _Entry) -> None:
        with self._lock:
            tiles = self._matrices.setdefault(key.matrix, {})
            earlier, tiles[key] = tiles.get(key), entry
        if earlier:
            self._memory.forget(earlier)

    def _entry(self, key: TileKey) -> _Entry | None:
        with self._lock:
            return self._matrices.get(key.matrix, {}).get(key)
