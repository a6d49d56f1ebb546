"""The coordinator's map of which node holds which tile, and where each read should go."""

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.physical.lineage import Box, needed_existing_tiles
from cumulon.runtime.protocol import ClusterNode
from cumulon.runtime.recovery.stored_tiles import StoredTiles
from cumulon.runtime.routes import NOBODY, EmptyTiles, Route, RouteMap, TileRead, find_read
from cumulon.tiles.grid import Index, Mask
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
    Where the bucket is the durable store, all nodes form one store.
    """

    def __init__(
        self,
        run: Unrolled,
        nodes: Iterable[ClusterNode],
        stored: StoredTiles,
        streamed: set[int],
        delivered: Callable[[int], Mask | None],
        uses_bucket: bool,
        empty: Callable[[int], Mask | None],
    ) -> None:
        """`streamed` are the inputs that tasks read from their files. They are never missing, and
        nor are the tiles that `delivered` or `empty` gives for a matrix of the template."""
        self._delivered_of, self._empty_of = delivered, empty
        self._run, self._uses_bucket = run, uses_bucket
        self.stored, self.streamed = stored, streamed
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
        store = _PRIMARY if node.role == "primary" or self._uses_bucket else _TRANSIENT
        self._places[node.address] = store, len(self._addresses)
        self._addresses.append(node.address)

    def add(self, node: str, tile_set: TileSet) -> None:
        store, number = self._places[node]
        self._known(tile_set.instance)[store][tile_set.at] = number
        if not isinstance(tile_set.at[0], int) or tile_set.at[0] == WHOLE:
            self._merged.add(tile_set.instance)

    def remove(self, key: TileKey) -> list[str]:
        """Returns the nodes that held it."""
        holders = self.holders(key)
        self._holders[key.matrix][:, *key[1:]] = NOBODY
        return holders

    def has_node(self, address: str) -> bool:
        return address in self._places

    def knows(self, matrix: int) -> bool:
        return matrix in self._holders

    def drop(self, matrix: int) -> None:
        del self._holders[matrix], self._merges[matrix]
        self._merged.discard(matrix)

    def empty(self, matrix: int) -> Mask:
        """By (row, column): the tiles that are known to have no entries. No node needs them."""
        empty = self._empty(matrix)
        return np.zeros(self._run.grid(matrix).counts, bool) if empty is None else empty

    def filled(self, matrix: int) -> list[Index]:
        """All other tiles."""
        return [(row, column) for row, column in np.argwhere(~self.empty(matrix)).tolist()]

    def existing(self, matrix: int) -> Mask:
        """By (layer, row, column), in either store."""
        held: Mask = self._of(matrix).max(axis=0) != NOBODY
        return self._or_empty(matrix, held)

    def available(self, matrix: int) -> Mask:
        """By (layer, row, column): on some node, or to be had without computing."""
        return self._or_outside_nodes(matrix, self.existing(matrix))

    def available_with(self, matrix: int, nodes: Container[str]) -> Mask:
        """The same if only these nodes were left."""
        return self._or_outside_nodes(matrix, self.held_by(matrix, nodes))

    def to_restore(self) -> dict[int, Mask]:
        """By (layer, row, column): what the run needs of the tiles that only the store has."""
        if self.stored.newest is None:
            return {}
        needed = needed_existing_tiles(self._run, self.available).items()
        return {m: tiles & ~self.existing(m) for m, tiles in needed if m in self.stored}

    def unsaved(self, matrix: int) -> Mask:
        """By (layer, row, column): what nodes hold and the object store lacks. A tile whose parts
        all exist counts as whole."""
        held, stored = self.existing(matrix), self.stored.mask(matrix)
        if self._delivered(matrix) is not None:
            # Its tiles are about to be written to their own file.
            return np.zeros_like(held)
        held[WHOLE] = _complete(held)
        held[1:] &= ~held[WHOLE]
        unsaved: Mask = held & ~self._or_empty(matrix, stored) & ~_complete(stored)
        return unsaved

    def held_by(self, matrix: int, nodes: Container[str]) -> Mask:
        """By (layer, row, column)."""
        # The last entry is for NOBODY.
        counts = np.array([*(address in nodes for address in self._addresses), False])
        held: Mask = counts[self._of(matrix)].max(axis=0)
        return held

    def durable(self, matrix: int) -> Mask:
        """By (layer, row, column): what a loss of the transient nodes would leave.

        Only this method knows which store is the durable one.
        """
        if self._uses_bucket:
            is_input = self._run.producer(matrix) is None
            return self._or_outside_nodes(matrix, np.full(self._of(matrix).shape[1:], is_input))
        held: Mask = self._of(matrix)[_PRIMARY] != NOBODY
        return ~np.zeros_like(held) if matrix in self.streamed else self._or_empty(matrix, held)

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
        return bool(_complete(self.durable(matrix)).all())

    def holder_count(self, matrix: int) -> int:
        """How many nodes of the first store hold some of it."""
        return len(set(np.unique(self._of(matrix)[_PRIMARY]).tolist()) - {NOBODY})

    def best_copier(self, key: TileKey) -> str:
        """A node that holds the tile, or else one of its parts. The parts take turns."""
        if holders := self.holders(key):
            return holders[0]
        parts = self._holders[key.matrix].shape[1] - 1
        return self.holder(key._replace(layer=1 + (key.row + key.column) % parts))

    def holder(self, key: TileKey) -> str:
        """A primary node if one holds it."""
        return self.holders(key)[0]

    def holders(self, key: TileKey) -> list[str]:
        numbers = self._holders[key.matrix][:, *key[1:]].tolist()
        return [self._addresses[number] for number in numbers if number != NOBODY]

    def last_holder(self, matrix: int, row: int, column: int) -> str | None:
        """A transient node if one holds the tile, since inputs are all on the primary store."""
        primary, transient = self._known(matrix)[:, -1, row, column].tolist()
        number = primary if transient == NOBODY else transient
        return None if number == NOBODY else self._addresses[number]

    def plan_reads(self, node: str, matrix: int, box: Box, cache: bool) -> RouteMap:
        """Route `node` to tiles or their partial results, noting what it will cache."""
        home, number = self._places[node]
        rows, columns, needed = box
        holders = self._known(matrix)[:: -1 if home else 1, :, rows, columns]
        empty = None
        if (mask := self._empty(matrix)) is not None and (mask := mask[rows, columns]).any():
            needed = ~mask if needed is None else needed & ~mask
            empty = EmptyTiles(mask, self._run.grid(matrix), self._run.stored(matrix).dtype)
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
            matrix, rows.start, columns.start, routes, self._addresses, self._merges[matrix], empty
        )

    def plan_read(
        self, node: str, matrix: int, row: int, column: int, cache: bool = False
    ) -> TileRead:
        box = Box(slice(row, row + 1), slice(column, column + 1))
        return find_read([self.plan_reads(node, matrix, box, cache)], row, column)

    def plan_copy(self, node: str, key: TileKey, living: Container[str]) -> TileRead:
        """Route `node` to one layer of a tile. A whole tile may be merged from its parts."""
        if not (holders := [holder for holder in self.holders(key) if holder in living]):
            return self.plan_read(node, key.matrix, key.row, key.column)
        # Of two holders, the first may still be waiting for the tile, and then asks the second.
        return TileRead([(key, Route(*[None, *holders][-2:]))], "add")

    def _delivered(self, instance: int) -> Mask | None:
        return self._delivered_of(self._run.history.instances[instance].matrix)

    def _empty(self, instance: int) -> Mask | None:
        return self._empty_of(self._run.history.instances[instance].matrix)

    def _or_empty(self, matrix: int, held: Mask) -> Mask:
        return held if (empty := self._empty(matrix)) is None else held | empty

    def _known(self, matrix: int) -> NDArray[np.int32]:
        """A matrix may be read although no node holds any of it, if those tiles are empty."""
        if matrix not in self._holders:
            self._holders[matrix], job = self._of(matrix), self._run.producer(matrix)
            self._merges[matrix] = (job and job.merge) or "add"
        return self._holders[matrix]

    def _or_outside_nodes(self, matrix: int, held: Mask) -> Mask:
        if matrix in self.streamed:
            return np.ones_like(held)
        held = self._or_empty(matrix, held)
        if (delivered := self._delivered(matrix)) is not None:
            held = held | delivered
        if matrix not in self.stored:
            return held
        either: Mask = held | (self.stored.mask(matrix) & ~_complete(held))
        return either

    def _of(self, matrix: int) -> NDArray[np.int32]:
        """Node numbers by (store, layer, row, column)."""
        if matrix in self._holders:
            return self._holders[matrix]
        layers = self._run.written_layers(matrix).stop
        return np.full((2, layers, *self._run.grid(matrix).counts), NOBODY, np.int32)


def _complete(held: Mask) -> Mask:
    """By (row, column): the tiles that are there whole or in all their parts."""
    complete: Mask = held[WHOLE] | held[1:].all(axis=0) if len(held) > 1 else held[WHOLE]
    return complete
