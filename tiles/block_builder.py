"""Puts one block together from pieces of others."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cumulon.tiles.cores import copy_into
from cumulon.tiles.grid import Overlap, Region, Shape, Tile, region_shape
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import (
    AnyTile,
    as_csr,
    as_dense,
    from_entries,
    is_sparse,
    region_of,
    whole_sparse,
)


class BlockBuilder:
    """Starts as zeros. A sparse one never holds more than its entries."""

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], sparse: bool, is_covered: bool = False
    ) -> None:
        """With `is_covered`, the pieces leave no gap, so nothing needs clearing first."""
        self._shape, self._dtype = shape, dtype
        self._dense = None if sparse else (np.empty if is_covered else np.zeros)(shape, dtype)
        self._entries = [(np.empty(0, dtype), np.empty(0, np.int32), np.empty(0, np.int32))]

    def put(self, rows: slice | Tile, columns: slice, piece: AnyTile) -> None:
        if self._dense is not None:
            if (
                isinstance(rows, slice)
                and (target := self._dense[rows, columns]).shape == piece.shape
            ):
                copy_into(target, as_dense(piece))
            else:
                self._dense[rows, columns] = as_dense(piece)
            return
        piece = piece.astype(self._dtype, copy=False)
        entries = (piece if is_sparse(piece) else as_csr(piece)).tocoo()
        placed = entries.row + rows.start if isinstance(rows, slice) else rows[entries.row]
        across = entries.col + columns.start
        self._entries.append((entries.data, placed.astype(np.int32), across))
        for array in self._entries[-1]:
            hold(array, self)

    def finished(self) -> AnyTile:
        if self._dense is not None:
            return self._dense
        require_bytes(2 * sum(array.nbytes for piece in self._entries for array in piece))
        values, rows, columns = map(np.concatenate, zip(*self._entries, strict=True))
        return whole_sparse(from_entries(values, rows, columns, self._shape))


def assemble(
    region: Region,
    dtype: np.dtype[Any],
    pieces: Iterable[tuple[Overlap, AnyTile]],
    sparse: bool = False,
) -> AnyTile:
    """A region of a matrix, from the tiles that overlap it."""
    builder = BlockBuilder(region_shape(region), dtype, sparse, is_covered=True)
    for overlap, tile in pieces:
        builder.put(*overlap.of_region, region_of(tile, overlap.of_tile))
    return builder.finished()
