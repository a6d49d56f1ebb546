"""Dense kernels. The same tiles give the same bits on any node of one CPU type."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile


class Multiplier:
    """Accumulates products of tiles, through one scratch buffer."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._scratch = np.empty(0, dtype)

    def add_product(self, total: Tile | None, left: Tile, right: Tile) -> Tile:
        """Return `total + left @ right`, in place once there is a total."""
        # NumPy turns X @ X.T into SYRK, which rounds otherwise than GEMM, but only if both sides
        # are one buffer. That depends on how the tile arrived, so it must never happen.
        if np.may_share_memory(left, right):
            right = right.copy(order="K")
        shape = left.shape[0], right.shape[1]
        size = shape[0] * shape[1]
        if total is None:
            product = np.empty(shape, self._dtype)
        else:
            if self._scratch.size < size:
                self._scratch = np.empty(size, self._dtype)
            product = self._scratch[:size].reshape(shape)
        # SciPy's GEMM could add in place, but it holds the GIL and would stall tile serving.
        np.matmul(left, right, out=product, dtype=self._dtype)
        return product if total is None else np.add(total, product, out=total)


def add_in_order(parts: Iterable[Tile]) -> Tile:
    """Sum partial tiles by index, leaving each as it was."""
    first, *rest = parts
    if not rest:
        return first
    total: Tile = first + rest[0]
    for part in rest[1:]:
        total += part
    return total
