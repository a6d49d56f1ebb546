"""Joins the partial results of a job that is split along its inner axis."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cumulon.tiles.errors import from_numpy
from cumulon.tiles.kernels.exact_sums import ExactSum
from cumulon.tiles.kernels.graphs.semirings import JoinedEntries
from cumulon.tiles.kernels.ordering.leaders import LeadersOfParts
from cumulon.tiles.kernels.products import total_dtype
from cumulon.tiles.kernels.sparse_products import sparse_sum
from cumulon.tiles.sparse import (
    AnyTile,
    as_dense,
    compact,
    compact_with_zeros,
    has_stored_zeros,
    is_sparse,
)


class WideSum(NamedTuple):
    """Partial sums that may be wider than their total: float64, or those of an `ExactSum`."""

    dtype: np.dtype[Any]
    origin: str
    transposed: bool = False
    """Whether each was transposed after it was made."""


Merge = str | WideSum | LeadersOfParts | JoinedEntries
"""A string names the ufunc that joins them."""


def merge_in_order(parts: Iterable[AnyTile], merge: Merge = "add") -> AnyTile:
    """Combine partial results by index, leaving each as it was."""
    first, *rest = parts
    if not rest:
        return first
    if isinstance(merge, LeadersOfParts):
        return merge.merged([first, *rest])
    if isinstance(merge, JoinedEntries):
        return compact_with_zeros(merge.merged([first, *rest]))
    if any(map(has_stored_zeros, (first, *rest))):
        # Picked rows, each of which is in one part. SciPy's sum would drop their zeros.
        return compact_with_zeros(JoinedEntries("add").merged([first, *rest]))
    if merge == "add":
        wide = first.astype(total_dtype(first.dtype, len(rest)), copy=False)
        total = _fold(wide, rest, np.add).astype(first.dtype, copy=False)
    elif isinstance(merge, str):
        total = _fold(first, rest, getattr(np, merge))
    elif merge.dtype.kind == "f":
        total = _fold(first, rest, np.add).astype(merge.dtype, copy=False)
    else:
        total = _exact_total([first, *rest], merge)
    return compact(total) if is_sparse(total) else total


def _fold(first: AnyTile, rest: list[AnyTile], ufunc: np.ufunc) -> AnyTile:
    if all(map(is_sparse, (first, *rest))):
        # Only sums have sparse parts.
        return reduce(sparse_sum, rest, first)
    total = ufunc(as_dense(first), as_dense(rest[0]))
    for part in rest[1:]:
        ufunc(total, as_dense(part), out=total)
    return total


def _exact_total(parts: list[AnyTile], merge: WideSum) -> AnyTile:
    total = ExactSum(merge.dtype)
    for part in parts:
        total.add_partial(part.T if merge.transposed else part)
    try:
        tile = total.total()
    except OverflowError as error:
        raise from_numpy(error, merge.origin) from None
    tile = tile.T if merge.transposed else tile
    return tile if is_sparse(tile) else np.ascontiguousarray(tile)
