"""How a task is told where its tiles are."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Grid, Mask, Shape, region_shape
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.store.tile_store import TileKey

NOBODY = -1


class Route(NamedTuple):
    """Where a node finds a tile that it does not hold."""

    home: str | None
    """The node of the reader's own store that holds the tile, or is to cache it."""
    other: str | None
    """The node of the other store that holds it."""


HERE = Route(None, None)


class TileRead(NamedTuple):
    parts: list[tuple[TileKey, Route]]
    """The tile itself, or its partial results in order."""
    merge: Merge
    """How partial results are combined."""
    empty: tuple[Shape, np.dtype[Any]] | None = None
    """For a tile with no entries, which has no parts. The reader makes it."""


class EmptyTiles(NamedTuple):
    mask: Mask
    """Over the rectangle of a `RouteMap`."""
    grid: Grid
    dtype: np.dtype[Any]


class RouteMap(NamedTuple):
    """The routes to a rectangle of tiles.

    It is one array, so that the coordinator's work does not grow with the tiles that a task reads.
    """

    instance: int
    top: int
    left: int
    holders: NDArray[np.int32]
    """Node numbers by (home or other store, layer, row, column), for the layers to be read."""
    addresses: Sequence[str]
    merge: Merge
    empty: EmptyTiles | None = None

    def read(self, row: int, column: int) -> TileRead | None:
        i, j = row - self.top, column - self.left
        if not (0 <= i < self.holders.shape[2] and 0 <= j < self.holders.shape[3]):
            return None
        if (empty := self.empty) and empty.mask[i, j]:
            shape = region_shape(empty.grid.region(row, column))
            return TileRead([], self.merge, (shape, empty.dtype))
        layers = list(enumerate(self.holders[:, :, i, j].T.tolist()))
        whole, *partial = layers
        chosen = partial if partial and max(whole[1]) == NOBODY else [whole]
        return TileRead(
            [self._routed(layer, row, column, *pair) for layer, pair in chosen], self.merge
        )

    def to_be_cached_by(self, address: str) -> Iterator[tuple[TileKey, Route]]:
        home, other = self.holders
        if other.max(initial=NOBODY) != NOBODY:
            mine = (home == self.addresses.index(address)) & (other != NOBODY)
            for layer, i, j in np.argwhere(mine).tolist():
                pair = home[layer, i, j], other[layer, i, j]
                yield self._routed(layer, self.top + i, self.left + j, *pair)

    def _routed(self, layer: int, row: int, column: int, *pair: int) -> tuple[TileKey, Route]:
        home, other = (None if number == NOBODY else self.addresses[number] for number in pair)
        return TileKey(self.instance, layer, row, column), Route(home, other)


class HeldHere(NamedTuple):
    """Stands for a `RouteMap` where every tile is on the reader's own node."""

    instance: int
    layers: range
    merge: Merge
    received: Collection[tuple[int, int, int]] = ()
    """The (layer, row, column) of those that came from other nodes."""

    def read(self, row: int, column: int) -> TileRead:
        keys = (TileKey(self.instance, layer, row, column) for layer in self.layers)
        return TileRead([(key, HERE) for key in keys], self.merge)

    def to_be_cached_by(self, address: str) -> Iterator[tuple[TileKey, Route]]:
        return iter(())


class ReadAgain:
    """Stands for a `RouteMap` that a task reads in each iteration of a loop."""

    def __init__(self, routes: "RouteMap | HeldHere | ReadAgain") -> None:
        self.routes, self._is_new = routes, True
        self.read: Callable[[int, int], TileRead | None] = cache(routes.read)

    def to_be_cached_by(self, address: str) -> Iterator[tuple[TileKey, Route]]:
        is_new, self._is_new = self._is_new, False
        return self.routes.to_be_cached_by(address) if is_new else iter(())


Routes = Sequence[RouteMap | HeldHere | ReadAgain]


def find_read(maps: Routes, row: int, column: int) -> TileRead:
    return next(read for each in maps if (read := each.read(row, column)))
