"""Counts what a run wrote, lost, recomputed and moved."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.layout import Unrolled
from cumulon.tiles.grid import Mask
from cumulon.tiles.store import WHOLE, TileKey

_NEVER_MADE, _STANDING, _GONE = range(3)


@dataclass
class Counts:
    """Tiles are those that jobs compute; a partial sum counts as one."""

    hits: int = 0
    tiles_written: int = 0
    tiles_lost: int = 0
    tiles_recomputed: int = 0
    bytes_to_primary: int = 0
    bytes_to_transient: int = 0
    syncs: list[int] = field(default_factory=list)


class Ledger:
    def __init__(self, layout: Unrolled) -> None:
        self.counts = Counts()
        self._layout = layout
        self._states: dict[int, NDArray[np.int8]] = {}

    def written(self, keys: Iterable[TileKey]) -> None:
        for matrix, layer, row, column in keys:
            layers = self._layout.written_layers(matrix)
            if layer not in layers or self._layout.producer(matrix) is None:
                continue
            if matrix not in self._states:
                self._states[matrix] = np.zeros_like(self._layout.all_tiles(matrix), np.int8)
            states, at = self._states[matrix], (layer - layers.start, row, column)
            # A tile that stands already is only being copied.
            self.counts.tiles_written += bool(states[at] != _STANDING)
            self.counts.tiles_recomputed += bool(states[at] == _GONE)
            states[at] = _STANDING

    def dropped(self, matrices: Iterable[int]) -> None:
        for matrix in matrices:
            if matrix in self._states:
                self._states[matrix][:] = _GONE

    def surveyed(self, existing: Callable[[int], Mask]) -> None:
        for matrix, states in self._states.items():
            held = existing(matrix)
            lost = (states == _STANDING) & ~held[WHOLE] & ~held[self._layout.written_layers(matrix)]
            self.counts.tiles_lost += int(lost.sum())
            states[lost] = _GONE
