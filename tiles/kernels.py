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
        if self._dtype.kind != "f":
            product[...] = _exact_product(left, right)
        elif self._dtype == np.float16:
            product[...] = np.matmul(left, right, dtype=np.float32)
        else:
            # SciPy's GEMM could add in place, but it holds the GIL and would stall tile serving.
            np.matmul(left, right, out=product, dtype=self._dtype)
        return product if total is None else np.add(total, product, out=total)


def _exact_product(left: Tile, right: Tile) -> Tile:
    """An integer product modulo 2**64, by BLAS: NumPy's own integer loop is far slower.

    Operands are cut into digits so short that doubles hold every sum of their products exactly.
    """
    bits = (53 - left.shape[1].bit_length()) // 2
    total = np.zeros((left.shape[0], right.shape[1]), np.int64)
    right_digits = _digits(right, bits)
    for left_place, left_digit in enumerate(_digits(left, bits)):
        for place, right_digit in enumerate(right_digits, left_place):
            if place * bits < 64:
                total += (left_digit @ right_digit).astype(np.int64) << (place * bits)
    return total


def _digits(tile: Tile, bits: int) -> list[Tile]:
    """Least significant first. The last one has the sign."""
    rest, digits = tile.astype(np.int64), []
    while max(int(rest.max(initial=0)), -int(rest.min(initial=0))) > 2**bits:
        digits.append((rest & (2**bits - 1)).astype(float))
        rest >>= bits
    return [*digits, rest.astype(float)]


def add_in_order(parts: Iterable[Tile]) -> Tile:
    """Sum partial tiles by index, leaving each as it was."""
    first, *rest = parts
    if not rest:
        return first
    total: Tile = first + rest[0]
    for part in rest[1:]:
        total += part
    return total
