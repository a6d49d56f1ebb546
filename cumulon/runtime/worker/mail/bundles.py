"""Many small tiles as one array, so that passing them on costs next to nothing for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.sparse import AnyTile, is_sparse
from cumulon.tiles.store.tile_store import TileKey


class Bundle(NamedTuple):
    instance: int
    places: NDArray[np.int32]
    """A row (layer, row, column) for each tile."""
    tiles: Any
    """Stacked if they are dense and alike, and otherwise a list."""

    @classmethod
    def of(cls, key: TileKey, tile: AnyTile) -> "Bundle":
        places = np.array([key[1:]], np.int32)
        return cls(key.matrix, places, [tile] if is_sparse(tile) else tile[None])


def joined(bundles: Sequence[Bundle]) -> Bundle:
    stacks = [each.tiles for each in bundles]
    forms = {None if isinstance(each, list) else (each.shape[1:], each.dtype) for each in stacks}
    are_alike = len(forms) == 1 and None not in forms
    tiles = np.concat(stacks) if are_alike else [tile for each in stacks for tile in each]
    return Bundle(bundles[0].instance, np.concat([each.places for each in bundles]), tiles)
