"""NumPy's indexing and reshaping, on an expression and the shape that its user sees."""

import math
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from cumulon.language.semantics.labels import AxisLabels, is_pandas, match, pandas_labels, picked
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.indexed.reshapes import reshaped
from cumulon.plans.operators.selections import Take
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.errors import (
    BadIndexError,
    BadValueError,
    NoLazyFormError,
    from_numpy,
    whole_number,
)
from cumulon.tiles.grid import Tile
from cumulon.tiles.sources import as_matrix

Shaped = tuple[Expression, tuple[int, ...]]
MAX_LENGTH = 2**31 - 1
LEADING_ITEMS = 100
"""Of a list, so many are searched for a lazy one, so that a long list is not walked twice."""
_KEEPS_PLACE = slice | EllipsisType | None


class Selected(NamedTuple):
    expr: Expression
    shape: tuple[int, ...]
    labels: tuple[AxisLabels, ...]
    slices: tuple[range, range] | None
    """The operand's rows and columns that it takes, if NumPy would give a view."""


def is_basic(item: Any) -> bool:
    """Whether it is a slice, an integer, None or `...`."""
    if isinstance(item, np.ndarray):
        return not item.ndim and item.dtype.kind in "iu"
    return isinstance(item, _KEEPS_PLACE | int | np.integer)


def is_plain(key: Any) -> bool:
    """Whether `select` takes it: it has at most one array, which is a vector and is not lazy."""
    items = key if isinstance(key, tuple) else (key,)
    arrays = [item for item in items if not is_basic(item)]
    if len(arrays) != 1:
        return not arrays
    (array,) = arrays
    if isinstance(array, list | tuple):
        is_vector = not any(isinstance(item, list | tuple | np.ndarray) for item in array[:1])
        is_vector &= not any(hasattr(type(item), "node") for item in array[:LEADING_ITEMS])
    else:
        is_vector = not hasattr(type(array), "node") and getattr(array, "ndim", 1) == 1
    # An integer counts as an array here: NumPy moves their axis to the front if they are apart.
    advanced = [at for at, item in enumerate(items) if not isinstance(item, _KEEPS_PLACE)]
    return is_vector and advanced[-1] - advanced[0] <= 1


def select(matrix: Shaped, labels: tuple[AxisLabels, ...], key: Any, origin: str) -> Selected:
    expr, shape = matrix
    items = expand_key(key if isinstance(key, tuple) else (key,), len(shape), origin)
    result: list[int] = []
    kept_labels: list[AxisLabels] = []
    taken: list[range | Tile] = [range(1), range(1)]
    axis = 0
    for item in items:
        if item is None:
            result.append(1)
            kept_labels.append(None)
            continue
        item = _matched_mask(item, labels[axis], shape[axis])
        rows, keeps_axis = _rows(item, shape[axis], f"{origin}: on axis {axis} of {shape}")
        if keeps_axis:
            result.append(len(rows))
            kept_labels.append(picked(labels[axis], rows, shape[axis]))
        taken.append(rows)
        take = Take.of_rows(rows)
        axis += 1
        is_last = axis == len(shape)
        expr = transpose(take.of(transpose(expr), origin)) if is_last else take.of(expr, origin)
    require_two_dimensions(len(result), origin)
    down, across = taken[-2:]
    slices = (down, across) if isinstance(down, range) and isinstance(across, range) else None
    return Selected(*reshape(expr, shape, tuple(result), origin), tuple(kept_labels), slices)


def reshape(
    expr: Expression, shape: tuple[int, ...], wanted: tuple[int, ...], origin: str
) -> Shaped:
    lengths = [whole_number(f"{origin}: a length", length, -1) for length in wanted]
    size, known = math.prod(expr.shape), math.prod(n for n in lengths if n != -1)
    if lengths.count(-1) == 1 and known:
        lengths[lengths.index(-1)] = size // known
    if -1 in lengths or math.prod(lengths) != size:
        raise BadValueError(f"{origin}: cannot reshape {shape} into {wanted}")
    if len(lengths) > 2:
        raise NoLazyFormError(too_many_dimensions(len(lengths), origin))
    if max(lengths, default=0) > MAX_LENGTH:
        raise BadValueError(
            f"{origin}: cannot reshape {shape} into {wanted}: an axis has at most "
            f"{MAX_LENGTH:,} elements"
        )
    return reshaped(expr, as_matrix(tuple(lengths)), origin), tuple(lengths)


def too_many_dimensions(ndim: int, origin: str) -> str:
    return (
        f"{origin}: the result has {ndim} dimensions; the most is 2. Write a sum over pairs of "
        "rows as a product: the squared distances ((X[:, None] - C[None]) ** 2).sum(axis=2) are "
        "(X**2).sum(axis=1)[:, None] - 2 * X @ C.T + (C**2).sum(axis=1). Or apply the code to "
        "bands of rows with cm.map_blocks"
    )


def require_two_dimensions(ndim: int, origin: str) -> None:
    if ndim > 2:
        raise BadIndexError(too_many_dimensions(ndim, origin))


def expand_key(items: tuple[Any, ...], ndim: int, origin: str) -> list[Any]:
    """The key, with a slice for each axis that is left out."""
    dots = [at for at, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None for item in items) - len(dots)
    if given > ndim or len(dots) > 1:
        raise BadIndexError(f"{origin}: too many indices for a matrix of {ndim} dimensions")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * (ndim - given), *items[at + 1 :]]


def _matched_mask(item: Any, labels: AxisLabels, length: int) -> Any:
    """A pandas Series of booleans picks by its index."""
    if not is_pandas(item) or item.shape != (length,) or item.dtype.kind != "b":
        return item
    order = match(labels, pandas_labels(item)[0]).order
    return item if order is None else item.iloc[order]


def _rows(item: Any, length: int, context: str) -> tuple[range | Tile, bool]:
    """What an index picks, and whether its axis remains."""
    try:
        if isinstance(item, slice):
            return range(length)[item] or range(0), True
        array = np.array(item)
    except (ValueError, TypeError) as error:
        raise from_numpy(error, context) from None
    if array.ndim == 1 and array.dtype.kind == "b":
        if len(array) != length:
            raise BadIndexError(f"{context}: the boolean index has length {len(array)}")
        return np.flatnonzero(array), True
    positions = checked_positions(array, length, context)
    if array.ndim == 0:
        return range(int(positions), int(positions) + 1), False
    return positions, True


def checked_positions(array: Tile, length: int, context: str) -> Tile:
    """Counted from the start of their axis."""
    if array.size and isinstance(array.flat[0], str):
        raise BadIndexError(
            f"{context}: a matrix is indexed by position, not by a name such as "
            f"{str(array.flat[0])!r}. To choose columns by name, load them with "
            "cm.load(path, columns=[...])"
        )
    if array.size and array.dtype.kind not in "iu":
        raise BadIndexError(
            f"{context}: an index is a slice, an integer, None, or an array of integers or booleans"
        )
    if (outside := array[(array < -length) | (array >= length)]).size:
        raise BadIndexError(f"{context}: index {outside[0]} is out of bounds")
    return array.astype(np.int64) % max(length, 1)
