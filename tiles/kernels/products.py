"""Products of tiles. The same tiles give the same bits on any node of one CPU type."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from cumulon.tiles.blocks import in_row_order
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels import lapack
from cumulon.tiles.kernels.exact_sums import ExactSum
from cumulon.tiles.kernels.mixed_products import can_add_into, mixed_product
from cumulon.tiles.kernels.sparse_products import most_terms, sparse_product, sparse_sum
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import (
    AnyTile,
    as_csr,
    as_dense,
    entry_rows,
    is_sparse,
    tile_bytes,
    with_values,
)

MASKED_CHUNK_ELEMENTS = 2**14
"""Of each operand, gathered at once: few enough to stay in cache."""

MAX_NARROW_INNER = 4096
"""The most terms that one kernel call adds up in float32. No square tile is longer."""
MAX_NARROW_ADDITIONS = 256
"""The most results of such calls that are added up in float32. More are added in float64."""

_HALF, _SINGLE, _DOUBLE = map(np.dtype, ("f2", "f4", "f8"))
_NARROW = {_HALF, _SINGLE}
MIN_BLAS_TOTAL = 2**19
"""BLAS adds products straight to a total of so many elements, which spares two passes. Smaller
tiles would never repay the import of SciPy's BLAS."""

Total: TypeAlias = AnyTile | ExactSum
"""A tile that is being summed. It is an `ExactSum` for integers."""


def total_dtype(dtype: np.dtype[Any], count: int) -> np.dtype[Any]:
    """What so many products of tiles, or partial results, are added up in."""
    if dtype not in _NARROW:
        return dtype
    return _DOUBLE if count > MAX_NARROW_ADDITIONS else _SINGLE


def blas_adds_sums(dtype: np.dtype[Any], inner: int) -> bool:
    """BLAS rounds its total every few hundred terms, which in float32 suits only a short sum."""
    return dtype == _DOUBLE or (dtype == np.float32 and inner <= 4 * MAX_NARROW_INNER)


def is_quicker_transposed(dtype: np.dtype[Any], rows: int, inner: int, columns: int) -> bool:
    """OpenBLAS packs a float64 tile up to three times as fast on the right as on the left. That
    decides the time when the other side is thin."""
    return 1 < columns <= 256 and min(rows, inner) >= 1024 and dtype == _DOUBLE


class Multiplier:
    """Accumulates products of tiles, through one scratch buffer.

    `sparse` says for each side whether its matrix is sparse, so that its zeros cancel NaN and
    infinity. `symmetric` says that a tile may meet its own transpose, at half the flops. `inner`
    is the length of the whole inner axis and its number of tiles.
    """

    def __init__(
        self,
        dtype: np.dtype[Any],
        sparse: tuple[bool, bool] = (False, False),
        symmetric: bool = False,
        inner: tuple[int, int] = (1, 1),
    ) -> None:
        self._dtype, self._sparse, self._symmetric = dtype, sparse, symmetric
        self._scratch = np.empty(0, dtype)
        self._copied: tuple[Tile, Tile] | None = None
        self._is_plain = dtype == _DOUBLE and not any(sparse)
        self._may_add_in_blas = not (symmetric or any(sparse)) and blas_adds_sums(dtype, inner[0])
        self._total_dtype = total_dtype(dtype, max(inner[0] // MAX_NARROW_INNER, inner[1]))

    def add_product(self, total: Total | None, left: AnyTile, right: AnyTile) -> Total:
        """Return `total + left @ right`, in place once there is a dense total. The total may be
        wider than the dtype."""
        dense_bytes = left.shape[0] * right.shape[1] * self._total_dtype.itemsize
        if self._adds_in_blas(total, left, right):
            assert isinstance(total, np.ndarray)
            with lapack.one_thread_a_call():
                lapack.add_product(total, left, right)
            return total
        if self._is_plain and not isinstance(total, ExactSum):
            # The commonest case, without the checks that it does not need.
            require_bytes(dense_bytes)
            product = self._dense_product(as_dense(left), as_dense(right), total is None)
            return hold(product) if total is None else np.add(total, product, out=total)
        left, right = _usable(left, self._sparse[0], right), _usable(right, self._sparse[1], left)
        if not (is_sparse(left) and is_sparse(right)):
            require_bytes(dense_bytes)
        elif total is not None and not (left.nnz and right.nnz):
            return total
        if self._dtype.kind in "iu":
            total = total or ExactSum(self._dtype)
            count = min(tile.nnz if is_sparse(tile) else left.shape[1] for tile in (left, right))
            total.add_terms(integer_product, [left, right], min(int(count), int(left.shape[1])))
            return total
        assert not isinstance(total, ExactSum)
        if is_sparse(left) and not is_sparse(right):
            right = self._in_row_order(right)
        elif is_sparse(right) and not is_sparse(left):
            left = self._in_row_order(left.T).T
        if self._adds_in_place(total, left, right):
            left, right = (t if t.dtype == _DOUBLE else t.astype(_DOUBLE) for t in (left, right))
            return mixed_product(left, right, total)
        is_long = self._dtype in _NARROW and left.shape[1] > MAX_NARROW_INNER
        if is_sparse(left) or is_sparse(right):
            is_long = is_long and most_terms(left, right) > MAX_NARROW_INNER
            product = _sparse_product(left, right, np.dtype(float) if is_long else self._dtype)
            return self._add(total, product, dense_bytes)
        starts = range(MAX_NARROW_INNER, left.shape[1], MAX_NARROW_INNER) if is_long else ()
        for start, stop in pairwise([0, *starts, None]):
            keep = total is None or is_sparse(total)
            product = self._dense_product(left[:, start:stop], right[start:stop], keep)
            total = self._add(total, product, dense_bytes)
        return total

    def _adds_in_blas(self, total: Total | None, left: AnyTile, right: AnyTile) -> bool:
        return (
            isinstance(total, np.ndarray)
            and total.size >= MIN_BLAS_TOTAL
            and self._may_add_in_blas
            and not is_quicker_transposed(self._dtype, len(total), left.shape[1], total.shape[1])
            and lapack.accepts(total, left, right)
        )

    def _in_row_order(self, tile: Tile) -> Tile:
        """As SciPy needs the dense side. A round's sparse tiles all meet the same one."""
        if tile.flags.c_contiguous:
            return tile
        # The view that is kept stops any other tile from getting its address.
        if not self._copied or self._copied[0].__array_interface__ != tile.__array_interface__:
            self._copied = tile, hold(in_row_order(tile))
        return self._copied[1]

    def _adds_in_place(self, total: AnyTile | None, left: AnyTile, right: AnyTile) -> bool:
        """Not in a narrower dtype, whose long runs of additions would lose digits."""
        is_mixed = self._dtype == _DOUBLE and is_sparse(left) != is_sparse(right)
        return is_mixed and isinstance(total, np.ndarray) and can_add_into(total, left)

    def _add(self, total: AnyTile | None, product: AnyTile, dense_bytes: int) -> AnyTile:
        if total is None:
            total = product.astype(self._total_dtype, copy=False)
        elif not is_sparse(total):
            return np.add(total, as_dense(product), out=total)
        else:
            require_bytes(tile_bytes(total) + tile_bytes(product))
            total = sparse_sum(total, product) if is_sparse(product) else total + product
        return hold(as_dense(total) if tile_bytes(total) > dense_bytes else total)

    def _dense_product(self, left: Tile, right: Tile, keep: bool) -> Tile:
        # NumPy turns X @ X.T into SYRK, which rounds otherwise than GEMM, but only if both sides
        # are one buffer. That must follow from the expression, not from how a tile arrived.
        if not self._symmetric and np.may_share_memory(left, right):
            right = right.copy(order="K")
        shape = left.shape[0], right.shape[1]
        size = shape[0] * shape[1]
        if keep:
            product = np.empty(shape, self._dtype)
        else:
            if self._scratch.size < size:
                self._scratch = np.empty(size, self._dtype)
            product = self._scratch[:size].reshape(shape)
        if self._dtype.kind != "f":
            product[...] = integer_product(left, right, np.dtype(np.int64))
        elif self._dtype == _HALF:
            product[...] = np.matmul(left, right, dtype=np.float32)
        elif is_quicker_transposed(self._dtype, len(left), len(right), shape[1]):
            product[...] = np.matmul(right.T, left.T, dtype=self._dtype).T
        else:
            np.matmul(left, right, out=product, dtype=self._dtype)
        return product


class NanKeepingMultiplier(Multiplier):
    """Treats the zeros of sparse tiles as NumPy would: times NaN or infinity, they are NaN."""

    def add_product(self, total: Total | None, left: AnyTile, right: AnyTile) -> Total:
        total = super().add_product(total, left, right)
        for side, (zeros, partner) in enumerate([(left, right), (right.T, left.T)]):
            values = partner.data if is_sparse(partner) else partner
            if self._sparse[side] and not np.isfinite(values).all():
                require_bytes(3 * left.shape[0] * right.shape[1] * np.dtype(float).itemsize)
                is_not_finite = ~np.isfinite(as_dense(partner))
                meets_zero = (zeros != 0).astype(float) @ is_not_finite < is_not_finite.sum(axis=0)
                total = as_dense(total)
                total[meets_zero.T if side else meets_zero] = np.nan
        return total


def _sparse_product(left: AnyTile, right: AnyTile, dtype: np.dtype[Any]) -> AnyTile:
    working = np.promote_types(dtype, "f4") if dtype.kind == "f" else dtype
    left, right = left.astype(working, copy=False), right.astype(working, copy=False)
    multiply = sparse_product if is_sparse(left) and is_sparse(right) else mixed_product
    product = multiply(left, right)
    return product if working == dtype else as_dense(product).astype(dtype)


def _usable(tile: AnyTile, of_sparse_matrix: bool, partner: AnyTile) -> AnyTile:
    """The tile in a format whose kernel treats its zeros as its matrix requires."""
    if not of_sparse_matrix:
        return as_dense(tile)
    if is_sparse(tile) or np.isfinite(partner.data if is_sparse(partner) else partner).all():
        return tile
    return as_csr(tile)


def add_masked_product(total: Total | None, tiles: list[AnyTile], dtype: np.dtype[Any]) -> Total:
    """Of (mask, left, right): `total + left @ right`, where the mask is not zero."""
    mask, left, right = tiles
    mask = mask.tocsr() if is_sparse(mask) else mask

    def multiply(left: Tile, right: Tile, dtype: np.dtype[Any]) -> AnyTile:
        if is_sparse(mask):
            return with_values(mask, _product_at_entries(mask, left, right, dtype))
        if dtype.kind in "iu":
            product = integer_product(left, right, dtype)
        else:
            product = as_dense(Multiplier(dtype).add_product(None, left, right))
        product[mask == 0] = 0
        return product

    if dtype.kind in "iu":
        total = total or ExactSum(dtype)
        total.add_terms(multiply, [as_dense(left), as_dense(right)], left.shape[1])
        return total
    product = multiply(as_dense(left), as_dense(right), dtype)
    return product if total is None else total + product


def _product_at_entries(pattern: AnyTile, left: Tile, right: Tile, dtype: np.dtype[Any]) -> Tile:
    """The values of `left @ right` at the entries of a CSR tile."""
    rows, columns = entry_rows(pattern), pattern.indices
    left, right = left.astype(dtype, copy=False), right.T.astype(dtype, copy=False)
    if pattern.nnz > len(right):
        right = np.ascontiguousarray(right)
    values = np.empty(pattern.nnz, dtype)
    step = max(1, MASKED_CHUNK_ELEMENTS // max(left.shape[1], 1))
    for start in range(0, pattern.nnz, step):
        chunk = slice(start, start + step)
        pairs = _rows_at(left, rows[chunk]), _rows_at(right, columns[chunk])
        np.einsum("ij,ij->i", *pairs, out=values[chunk])
    return values


def _rows_at(tile: Tile, rows: Tile) -> Tile:
    """`take` is the faster, but would first copy all of a tile in another order."""
    return tile.take(rows, axis=0) if tile.flags.c_contiguous else tile[rows]


def integer_product(left: AnyTile, right: AnyTile, dtype: np.dtype[Any]) -> AnyTile:
    """A product that is known to fit `dtype` and int64. Dense tiles go to BLAS, as NumPy's own
    integer loop is far slower: in digits so short that doubles hold every sum of their products."""
    if is_sparse(left) or is_sparse(right):
        return _sparse_product(left, right, dtype)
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
