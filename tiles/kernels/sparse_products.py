"""Products and sums of two sparse tiles, in memory that follows their entries."""

from itertools import pairwise

import numpy as np

from cumulon.tiles.memory_limit import require_bytes, spare_bytes
from cumulon.tiles.sparse import (
    INDEX_BYTES,
    AnyTile,
    count_positions,
    from_entries,
    is_hypersparse,
    is_sparse,
    with_values,
)

COUNTED_STRIP_ENTRIES = 2**20
SAMPLED_ROWS, SAMPLED_PAIRS = 256, 2**22
PRODUCT_COPIES = 2
"""The product, and then its sum with the total so far, or its copy in another format."""


def sparse_product(left: AnyTile, right: AnyTile) -> AnyTile:
    """`left @ right`, of one dtype. Each entry's terms are added in the order of the inner axis."""
    shape = left.shape[0], right.shape[1]
    if not (left.nnz and right.nnz):
        nowhere = np.empty(0, np.int32)
        return from_entries(np.empty(0, left.dtype), nowhere, nowhere, shape)
    if not all(t.format == "coo" and is_hypersparse(t.shape, t.nnz) for t in (left, right)):
        return _checked_product(left, right)
    # Multiply only the rows and columns that have entries.
    rows, left_rows = np.unique(left.row, return_inverse=True)
    columns, right_columns = np.unique(right.col, return_inverse=True)
    inner, places = np.unique(np.concat([left.col, right.row]), return_inverse=True)
    product = _checked_product(
        from_entries(left.data, left_rows, places[: left.nnz], (len(rows), len(inner))),
        from_entries(right.data, places[left.nnz :], right_columns, (len(inner), len(columns))),
    ).tocoo(copy=False)
    return from_entries(product.data, rows[product.row], columns[product.col], shape)


def sparse_sum(left: AnyTile, right: AnyTile) -> AnyTile:
    if not right.nnz:
        return left
    are_coo = left.format == right.format == "coo"
    if not (are_coo and is_hypersparse(left.shape, left.nnz + right.nnz)):
        return left + right
    values, rows, columns = (
        np.concat([getattr(left, name), getattr(right, name)]) for name in ("data", "row", "col")
    )
    total = from_entries(values, rows, columns, left.shape)
    total.sum_duplicates()
    return total


def most_terms(left: AnyTile, right: AnyTile) -> int:
    """A bound on the terms in one entry of a product with a sparse side."""
    bounds = []
    for axis, tile in enumerate((left, right)):
        if is_sparse(tile):
            lines = tile.coords[axis] if tile.format == "coo" else None
            counts = (
                _line_counts(tile, axis)
                if lines is None
                else count_positions(lines, tile.shape[axis])[1]
            )
            bounds.append(int(counts.max(initial=0)))
    return min(bounds)


def sampled_product_entries(left: AnyTile, right: AnyTile) -> float:
    """Of the product of two CSR or CSC arrays, from some of its rows, in a few passes over them.

    A row is drawn in proportion to a bound on its entries, which keeps the estimate unbiased.
    """
    left, right = (with_values(each, np.ones(each.nnz, bool)) for each in (left, right))
    pairs = left @ _line_counts(right, 0)
    if not (bounds := np.minimum(pairs, right.shape[1])).any():
        return 0.0
    drawn = np.random.default_rng(0).choice(len(bounds), SAMPLED_ROWS, p=bounds / bounds.sum())
    affordable = np.cumsum(pairs[drawn]).searchsorted(max(SAMPLED_PAIRS, right.nnz), "right")
    drawn = drawn[: max(affordable, 1)]
    counts = np.diff((left[drawn].tocsr() @ right).indptr)
    return float(bounds.sum() * np.mean(counts / bounds[drawn]))


def _checked_product(left: AnyTile, right: AnyTile) -> AnyTile:
    """One full row and one full column have a dense product. Each bound on its entries here is
    tighter than the one before, and takes longer."""
    entry_bytes = PRODUCT_COPIES * (left.dtype.itemsize + INDEX_BYTES)
    max_entries = spare_bytes() / entry_bytes
    if (
        min(left.shape[0] * right.shape[1], int(left.nnz) * int(right.nnz)) > max_entries
        and _line_counts(left, 1) @ _line_counts(right, 0) > max_entries
    ):
        require_bytes(entry_bytes * _count_entries(left.tocsr(), right.tocsr(), max_entries))
    return left @ right


def _line_counts(tile: AnyTile, axis: int) -> AnyTile:
    """The entries of each row for axis 0, and of each column for axis 1."""
    if tile.format == "coo":
        return np.bincount(tile.coords[axis], minlength=tile.shape[axis])
    if tile.format == ("csr", "csc")[axis]:
        return np.diff(tile.indptr).astype(np.int64)
    return np.bincount(tile.indices, minlength=tile.shape[axis])


def _count_entries(left: AnyTile, right: AnyTile, enough: float) -> int:
    """Of the product of two CSR tiles, a strip of rows at a time, until they pass `enough`."""
    left, right = left.astype(bool), right.astype(bool)
    row_bounds = np.minimum(left @ _line_counts(right, 0), right.shape[1])
    strips = np.cumsum(row_bounds) // COUNTED_STRIP_ENTRIES
    count = 0
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(strips)) + 1, len(strips)]):
        count += int((left[start:stop] @ right).nnz)
        if count > enough:
            break
    return count
