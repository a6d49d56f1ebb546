"""Splits a key into a view of the matrix, and the index arrays that apply to that view."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.language.matrix import Matrix, aligned, asarray, has_lazy_items
from cumulon.language.origins import user_line
from cumulon.language.semantics.indexing import (
    checked_positions,
    expand_key,
    is_basic,
    require_two_dimensions,
)
from cumulon.language.semantics.labels import is_pandas
from cumulon.plans.ir.leaves import Arange
from cumulon.plans.operators.indexed.checks import Position
from cumulon.plans.operators.tilewise import untransposed
from cumulon.tiles.errors import BadIndexError, from_numpy
from cumulon.tiles.grid import Tile

Indices = Matrix | Tile
"""Integers. Those of a NumPy array are checked, and count from the start of their axis."""


class Subscript(NamedTuple):
    part: Matrix
    """The view that the key's slices and integers give."""
    arrays: dict[int, Indices]
    """By the view's axis. A mask of two dimensions stands under the first."""
    new_axes: tuple[Any, ...]
    """The key that adds the axes of None to what the arrays select."""

    @property
    def mask(self) -> Matrix | None:
        """If a mask is all that selects: that mask, so that it broadcasts against the view."""
        if len(self.arrays) != 1 or None in self.new_axes:
            return None
        ((axis, array),) = self.arrays.items()
        if array.dtype.kind != "b":
            return None
        mask = asarray(array).copy()
        return mask[:, None] if axis + mask.ndim < self.part.ndim else mask

    @property
    def masked_axis(self) -> int | None:
        """The axis that the mask shortens; None if it covers every axis, and so gives a vector."""
        ((axis, mask),) = self.arrays.items()
        return None if mask.ndim == self.part.ndim else axis

    def indices(self) -> dict[int, Indices]:
        """The arrays, with each mask's positions in its place. That computes a lazy mask."""
        found: dict[int, Indices] = {}
        for axis, array in self.arrays.items():
            found |= enumerate(array.nonzero() if array.dtype.kind == "b" else [array], axis)
        return found


def parse(matrix: Matrix, key: Any) -> Subscript:
    items: list[Any] = []
    for item in map(_as_item, key if isinstance(key, tuple) else (key,)):
        covers_both = not is_basic(item) and item.dtype.kind == "b" and item.ndim == 2
        items += [item, _SECOND_AXIS] if covers_both else [item]
    items = expand_key(tuple(items), matrix.ndim, user_line())
    on_axes = [item for item in items if item is not None]
    part = matrix._part(tuple(item if is_basic(item) else slice(None) for item in on_axes))
    arrays: dict[int, Indices] = {}
    remaining = (item for item in on_axes if isinstance(item, slice) or not is_basic(item))
    for axis, item in enumerate(remaining):
        if not is_basic(item):
            arrays[axis] = _checked(item, part, axis)
    return Subscript(part, arrays, _new_axes(items))


_SECOND_AXIS = slice(None)
"""Stands for the second axis of a mask. It is told from a user's slice by identity."""


def _as_item(item: Any) -> Any:
    if is_basic(item) or isinstance(item, Matrix):
        return item
    is_series_mask = is_pandas(item) and np.asarray(item).dtype.kind == "b"
    if hasattr(item, "tocsr") or is_series_mask or has_lazy_items(item):
        return asarray(item)
    try:
        return np.array(item)
    except (ValueError, TypeError) as error:
        raise from_numpy(error, user_line()) from None


def _checked(array: Indices, part: Matrix, axis: int) -> Indices:
    context = f"{user_line()}: on axis {axis} of {part.shape}"
    if array.dtype.kind == "b" and 0 < array.ndim <= 2:
        if array.shape != part.shape[axis : axis + array.ndim]:
            raise BadIndexError(f"{context}: the boolean index has shape {array.shape}")
        for at in range(array.ndim):
            if isinstance(array, Matrix):
                array, _ = aligned(array, at, part.labels[axis + at])
        return array
    return checked_indices(array, part.shape[axis], context)


def checked_indices(array: Indices, length: int, context: str) -> Indices:
    require_two_dimensions(array.ndim, user_line())
    if not isinstance(array, Matrix):
        return checked_positions(array, length, context)
    if array.dtype.kind not in "iu":
        raise BadIndexError(
            f"{context}: a lazy index is integers or an array of booleans, not {array.dtype} of "
            f"shape {array.shape}"
        )
    return array


def _new_axes(items: list[Any]) -> tuple[Any, ...]:
    """As in NumPy, what the arrays select takes their place, or comes first if they are apart."""
    items = [item for item in items if item is not _SECOND_AXIS]
    advanced = [at for at, item in enumerate(items) if not isinstance(item, slice | None)]
    key: list[Any] = [None if item is None else slice(None) for item in items]
    key = [item for at, item in enumerate(key) if at not in advanced]
    is_together = advanced and advanced[-1] - advanced[0] < len(advanced)
    key.insert(advanced[0] if is_together else 0, ...)
    return tuple(key)


def positions_of(indices: Indices, length: int) -> Matrix:
    """Lazy, of int64, and counted from the start. One that is out of range fails the run."""
    if not isinstance(indices, Matrix):
        return asarray(indices)
    return Matrix(Position(length).of([indices.node], user_line()), indices.shape, indices.labels)


def common_shape(rows: Indices, columns: Indices) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(rows.shape, columns.shape)
    except ValueError:
        raise BadIndexError(
            f"{user_line()}: the indices of shapes {rows.shape} and {columns.shape} do not "
            "broadcast"
        ) from None


def flat_positions(matrix: Matrix, rows: Indices, columns: Indices) -> Matrix:
    """Of those elements, counted row after row."""
    height, width = matrix.shape
    if not isinstance(rows, Matrix) and not isinstance(columns, Matrix):
        return asarray(rows * width + columns)
    flat: Matrix = positions_of(rows, height) * width + positions_of(columns, width)
    return flat


def counts_up(indices: Indices, length: int) -> bool:
    """Whether they are `arange(length)`, as a vector, a row or a column."""
    if indices.size != length or length not in indices.shape:
        return False
    if isinstance(indices, Matrix):
        return untransposed(indices.node).op == Arange(0, 1)
    return np.array_equal(indices.reshape(-1), np.arange(length))


def is_diagonal(matrix: Matrix, rows: Indices, columns: Indices) -> bool:
    """Whether the pair names the whole diagonal of a square matrix."""
    n = len(matrix)
    is_square = matrix.shape == rows.shape + columns.shape == (n, n) and rows.ndim == 1
    return is_square and counts_up(rows, n) and counts_up(columns, n)


def axis_along(matrix: Matrix, rows: Indices, columns: Indices) -> int | None:
    """The axis along which the pair looks, if its other index only goes through every line."""
    height, width = matrix.shape
    is_by_row = rows.shape[:1] == columns.shape[:1] == (height,) and rows.ndim == columns.ndim
    if is_by_row and counts_up(rows, height):
        return 1
    if rows.shape[-1:] == columns.shape[-1:] == (width,) and counts_up(columns, width):
        return 0
    return None
