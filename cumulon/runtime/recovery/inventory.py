"""The coordinator's map of which node holds which tile, and where each read should go."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.physical.lineage import Box
from cumulon.runtime.protocol import ClusterNode
from cumulon.runtime.routes import NOBODY, RouteMap, TileRead, find_read
from cumulon.tiles.grid import Mask
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.store.tile_store import WHOLE, TileKey

_PRIMARY, _TRANSIENT = 0, 1


class TileSet(NamedTuple):
    """Some tiles of an instance."""

    instance: int
    at: tuple[Any, ...]
    """A NumPy index into (layer, row, column)."""


class Inventory:
    """Each store has at most one known copy of a tile. A survey finds the second copies.

    A node counts as holding a tile from the moment it is told to cache it, and others in its
    store then ask that node. So a tile crosses between the stores once, however many want it.
    """

    def __init__(self, run: Unrolled, nodes: Iterable[ClusterNode]) -> None:
        self._run = run
        self._addresses: list[str] = []
        self._places: dict[str, tuple[int, int]] = {}
        self._holders: dict[int, NDArray[np.int32]] = {}
        self._merges: dict[int, Merge] = {}
        self._merged: set[int] = set()
        """Instances of which some tile may be whole."""
        for node in nodes:
            self.add_node(node)

    @property
    def matrices(self) -> list[int]:
        return sorted(self._holders)

    def add_node(self, node: ClusterNode) -> None:
        store = _PRIMARY if node.role == "primary" else _TRANSIENT
        self._places[node.address] = store, len(self._addresses)
        self._addresses.append(node.address)

    def add(self, node: str, tile_set: TileSet) -> None:
        store, number = self._places[node]
        if tile_set.instance not in self._holders:
            self._holders[tile_set.instance] = self._of(tile_set.instance)
            job = self._run.producer(tile_set.instance)
            self._merges[tile_set.instance] = (job and job.merge) or "add"
        self._holders[tile_set.instance][store][tile_set.at] = number
        if not isinstance(tile_set.at[0], int) or tile_set.at[0] == WHOLE:
            self._merged.add(tile_set.instance)

    def has_node(self, address: str) -> bool:
        return address in self._places

    def knows(self, matrix: int) -> bool:
        return matrix in self._holders

    def drop(self, matrix: int) -> None:
        del self._holders[matrix], self._merges[matrix]
        self._merged.discard(matrix)

    def existing(self, matrix: int) -> Mask:
        """By (layer, row, column), in either store."""
        held: Mask = self._of(matrix).max(axis=0) != NOBODY
        return held

    def held_by(self, matrix: int, nodes: Container[str]) -> Mask:
        """By (layer, row, column)."""
        # The last entry is for NOBODY.
        counts = np.array([*(address in nodes for address in self._addresses), False])
        held: Mask = counts[self._of(matrix)].max(axis=0)
        return held

    def durable(self, matrix: int) -> Mask:
        """By (layer, row, column): what a loss of the transient nodes would leave.

        Only this method knows that durable tiles are those on the primary nodes.
        """
        held: Mask = self._of(matrix)[_PRIMARY] != NOBODY
        return held

    def not_durable(self, matrix: int) -> Mask:
        """By (row, column): the tiles that have no whole durable copy."""
        absent: Mask = ~self.durable(matrix)[WHOLE]
        return absent

    def whole(self, matrix: int) -> Mask:
        """By (row, column), in either store."""
        held: Mask = self.existing(matrix)[WHOLE]
        return held

    def is_durable(self, matrix: int) -> bool:
        """Whether each tile is durable, whole or in all its parts."""
        held = self.durable(matrix)
        return bool((held[WHOLE] | held[1:].all(axis=0) if len(held) > 1 else held).all())

    def holder(self, key: TileKey) -> str:
        """A primary node if one holds it."""
        return self.holders(key)[0]

    def holders(self, key: TileKey) -> list[str]:
        numbers = self._holders[key.matrix][:, *key[1:]].tolist()
        return [self._addresses[number] for number in numbers if number != NOBODY]

    def last_holder(self, matrix: int, row: int, column: int) -> str | None:
        """A transient node if one holds the tile, since inputs are all on the primary store."""
        primary, transient = self._holders[matrix][:, -1, row, column].tolist()
        number = primary if transient == NOBODY else transient
        return None if number == NOBODY else self._addresses[number]

    def plan_reads(self, node: str, matrix: int, box: Box, cache: bool) -> RouteMap:
        """Route `node` to tiles or their partial results, noting what it will cache."""
        home, number = self._places[node]
        rows, columns, needed = box
        holders = self._holders[matrix][:: -1 if home else 1, :, rows, columns]
        first = int(holders.shape[1] > 1 and matrix not in self._merged)
        if holders.shape[1] > 1 and not first:
            # Once synced, a tile is read whole. Transient nodes still take the parts, which spares
            # the primary store.
            exists = holders.max(axis=0) != NOBODY
            whole = exists[WHOLE] & ~(exists[1:].all(axis=0) & (home == _TRANSIENT))
            layers = np.concat([whole[None], np.broadcast_to(~whole, exists[1:].shape)])
            needed = layers if needed is None else layers & needed
        if cache:
            absent = holders[0, first:] == NOBODY
            np.copyto(
                holders[0, first:], number, where=absent if needed is None else absent & needed
            )
        routes = holders.copy() if needed is None else np.where(needed, holders, NOBODY)
        return RouteMap(
            matrix, rows.start, columns.start, routes, self._addresses, self._merges[matrix]
        )

    def plan_read(self, node: str, matrix: int, row: int, column: int) -> TileRead:
        box = Box(slice(row, row + 1), slice(column, column + 1))
        return find_read([self.plan_reads(node, matrix, box, cache=False)], row, column)

    def _of(self, matrix: int) -> NDArray[np.int32]:
        """Node numbers by (store, layer, row, column)."""
        if matrix in self._holders:
            return self._holders[matrix]
        layers = self._run.written_layers(matrix).stop
        return np.full((2, layers, *self._run.grid(matrix).counts), NOBODY, np.int32)
