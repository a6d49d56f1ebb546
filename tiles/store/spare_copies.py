"""Copies of tiles that a node keeps between runs, for as long as it has memory to spare."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from cumulon.tiles.grid import Grid, Index
from cumulon.tiles.sparse import AnyTile, tile_bytes

CopyName = tuple[str, Grid | int]
"""The run that holds the original matrix, and how the copy is cut or else its number there."""


@dataclass(eq=False)
class SpareCopy:
    """Some tiles of one matrix. Any of them may go at any time, so nothing relies on them."""

    tiles: dict[Index, AnyTile] = field(default_factory=dict)
    is_freed: bool = False


class SpareCopies:
    """All those of one node. Safe to use from several threads."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._copies: OrderedDict[CopyName, SpareCopy] = OrderedDict()
        # Reentrant, since the garbage collector may end a store at any point.
        self._lock = threading.RLock()

    def open(self, run: str, which: Grid | int) -> SpareCopy:
        with self._lock:
            copy = self._copies.setdefault((run, which), SpareCopy())
            self._copies.move_to_end((run, which))
            return copy

    def add(self, copy: SpareCopy, index: Index, tile: AnyTile) -> None:
        with self._lock:
            if not (copy.is_freed or index in copy.tiles):
                copy.tiles[index] = tile
                self.nbytes += tile_bytes(tile)

    def take(self, copy: SpareCopy, index: Index) -> AnyTile | None:
        with self._lock:
            if (tile := copy.tiles.pop(index, None)) is not None:
                self.nbytes -= tile_bytes(tile)
            return tile

    def shrink_to(self, nbytes: float) -> None:
        """The matrix that was opened longest ago goes first. Within one, the newest tile does:
        otherwise each scan of a matrix that does not fit would evict just what the next needs."""
        with self._lock:
            for copy in list(self._copies.values()) if self.nbytes > max(nbytes, 0) else ():
                while copy.tiles and self.nbytes > nbytes:
                    _, tile = copy.tiles.popitem()
                    self.nbytes -= tile_bytes(tile)

    def free(self, run: str) -> None:
        with self._lock:
            for copy in [self._copies.pop(name) for name in list(self._copies) if name[0] == run]:
                copy.is_freed = True
                self.empty(copy)

    def empty(self, copy: SpareCopy) -> None:
        for index in list(copy.tiles):
            self.take(copy, index)
