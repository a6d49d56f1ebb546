"""Which tiles to save first from nodes that are about to be preempted.

First come those that avoid the most recomputation for their bytes. Saving a tile spares its
ancestors only once every tile that needs them is saved too. So tiles are valued in bands of rows or
of columns, by working lineage out again as if they were saved.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.physical.layout import Unrolled
from cumulon.plans.physical.lineage import deficient_tiles
from cumulon.runtime.recovery.loss_cost import Existing, flops_to_make
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import WHOLE, TileKey

MAX_BANDS = 16
_ROWS, _COLUMNS = 1, 2

Tiles = NDArray[np.intp]
"""A row (layer, row, column) for each."""


class _Choice(NamedTuple):
    flops_per_byte: float
    instance: int
    axis: int
    tiles: Tiles


def tile_bytes_of(run: Unrolled, instance: int) -> float:
    """The mean, since a sparse tile's size is known only to its holder."""
    rows, columns = run.grid(instance).counts
    return max(run.stored(instance).nbytes / (rows * columns), 1)


def at_risk(run: Unrolled, safe: Existing, preempted: Existing) -> dict[int, Tiles]:
    """The computed tiles that a recovery would make again, and that a preempted node holds."""
    found = {}
    for instance, missing in deficient_tiles(run, safe).items():
        if run.producer(instance):
            held = preempted(instance)
            risky = np.zeros_like(held)
            risky[run.written_layers(instance)] = missing & ~held[WHOLE]
            risky[WHOLE] = missing.any(axis=0)
            if (risky := risky & held).any():
                found[instance] = np.argwhere(risky)
    return found


def best_to_save(
    run: Unrolled, safe: Existing, preempted: Existing, budget_bytes: float
) -> list[TileKey]:
    """The tiles, in order, of the matrix whose first `budget_bytes` avoid the most work.

    Ask again once they are saved.
    """
    flops = flops_to_make(run, deficient_tiles(run, safe))

    def spared_per_byte(instance: int, tiles: Tiles) -> float:
        saved = safe(instance).copy()
        saved[*tiles.T] = True

        def existing(other: int) -> Mask:
            return saved if other == instance else safe(other)

        spared = flops - flops_to_make(run, deficient_tiles(run, existing))
        return spared / (len(tiles) * tile_bytes_of(run, instance))

    choices = []
    for instance, tiles in at_risk(run, safe, preempted).items():
        fitting = max(int(min(budget_bytes / tile_bytes_of(run, instance), len(tiles))), 1)
        for axis in (_ROWS, _COLUMNS):
            lined_up = tiles[np.lexsort((tiles[:, _ROWS + _COLUMNS - axis], tiles[:, axis]))]
            # Score the first half too, in case there is less time than the notice says.
            sizes = {fitting, max(fitting // 2, 1)}
            worth = np.mean([spared_per_byte(instance, lined_up[:size]) for size in sizes])
            choices.append(_Choice(float(worth), instance, axis, lined_up))
    if not choices:
        return []
    _, instance, axis, tiles = max(choices, key=lambda choice: choice[:2])
    lines = np.flatnonzero(np.diff(tiles[:, axis])) + 1
    bands = np.split(tiles, lines[:: len(lines) // MAX_BANDS + 1])
    bands.sort(key=lambda band: -spared_per_byte(instance, band))
    return [TileKey(instance, *at) for at in np.concat(bands).tolist()]
