"""The coordinator's map of which node holds which tile, and the two stores' read policy."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.layout import Unrolled
from cumulon.runtime.cluster import ClusterNode
from cumulon.runtime.messages import Route, TileRead
from cumulon.tiles.grid import Mask
from cumulon.tiles.store import WHOLE, TileKey

_PRIMARY, _TRANSIENT = 0, 1
_NOBODY = -1


class Inventory:
    """Each store has at most one known copy of a tile.

    A node counts as holding a tile from the moment it is told to cache it, and others in its
    store then ask that node. So a tile crosses between the stores once, however many want it.
    """

    def __init__(self, layout: Unrolled, nodes: Sequence[ClusterNode]) -> None:
        self._layout = layout
        self._addresses = [node.address for node in nodes]
        self._numbers = {node.address: number for number, node in enumerate(nodes)}
        self._stores = {n.address: _PRIMARY if n.role == "primary" else _TRANSIENT for n in nodes}
        self._holders: dict[int, NDArray[np.int32]] = {}

    @property
    def matrices(self) -> list[int]:
        return sorted(self._holders)

    def add(self, node: str, keys: Iterable[TileKey]) -> None:
        store, number = self._stores[node], self._numbers[node]
        for matrix, layer, row, column in keys:
            if matrix not in self._holders:
                self._holders[matrix] = self._of(matrix)
            self._holders[matrix][store, layer, row, column] = number

    def knows(self, matrix: int) -> bool:
        return matrix in self._holders

    def drop(self, matrix: int) -> None:
        del self._holders[matrix]

    def existing(self, matrix: int) -> Mask:
        """By (layer, row, column), in either store."""
        held: Mask = self._of(matrix).max(axis=0) != _NOBODY
        return held

    def unsynced(self, matrix: int) -> Mask:
        """By (row, column): not whole on the primary store."""
        absent: Mask = self._of(matrix)[_PRIMARY, WHOLE] == _NOBODY
        return absent

    def is_safe(self, matrix: int) -> bool:
        """Whether all of the matrix would outlive the transient nodes."""
        held = self._of(matrix)[_PRIMARY] != _NOBODY
        return bool((held[WHOLE] | held[self._layout.written_layers(matrix)].all(axis=0)).all())

    def primary_holder(self, key: TileKey) -> str:
        return self._addresses[int(self._holders[key.matrix][_PRIMARY, *key[1:]])]

    def plan_read(self, node: str, matrix: int, row: int, column: int, cache: bool) -> TileRead:
        """Route `node` to a tile or its partial sums, noting what it will cache."""
        home = self._stores[node]
        holders = self._holders[matrix][:, :, row, column]
        layers = self._layout.written_layers(matrix)
        if len(layers) > 1 and holders[:, WHOLE].max() != _NOBODY:
            # Synced. Transient nodes still take the parts, which spares the primary store.
            has_parts = holders[:, layers].max(axis=0).min() != _NOBODY
            layers = layers if home == _TRANSIENT and has_parts else range(WHOLE, WHOLE + 1)
        reads = []
        for layer in layers:
            if cache and holders[home, layer] == _NOBODY:
                holders[home, layer] = self._numbers[node]
            numbers = holders[home, layer], holders[1 - home, layer]
            route = Route(*(None if n == _NOBODY else self._addresses[n] for n in numbers))
            reads.append((TileKey(matrix, layer, row, column), route))
        job = self._layout.producer(matrix)
        return TileRead(reads, (job and job.merge) or "add")

    def _of(self, matrix: int) -> NDArray[np.int32]:
        """Node numbers by (store, layer, row, column)."""
        if matrix in self._holders:
            return self._holders[matrix]
        layers = self._layout.written_layers(matrix).stop
        return np.full((2, layers, *self._layout.grid(matrix).counts), _NOBODY, np.int32)
