"""NumPy's indexing and reshaping, on an expression and the shape that its user sees."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from cumulon.language.semantics.labels import AxisLabels, is_pandas, match, pandas_labels, picked
from cumulon.plans.ir.expression import Expression
from cumulon.plans.operators.selections import Take
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.errors import BadIndexError, BadValueError, from_numpy, whole_number
from cumulon.tiles.grid import Tile
from cumulon.tiles.sources import as_matrix

Shaped = tuple[Expression, tuple[int, ...]]


class Selected(NamedTuple):
    expr: Expression
    shape: tuple[int, ...]
    labels: tuple[AxisLabels, ...]
    slices: tuple[range, range] | None
    """The operand's rows and columns that it takes, if NumPy would give a view."""


def select(matrix: Shaped, labels: tuple[AxisLabels, ...], key: Any, origin: str) -> Selected:
    expr, shape = matrix
    items = _expand_key(key if isinstance(key, tuple) else (key,), len(shape), origin)
    result: list[int] = []
    kept_labels: list[AxisLabels] = []
    taken: list[range | Tile] = [range(1), range(1)]
    fancy: list[int] = []
    axis = 0
    for position, item in enumerate(items):
        if item is None:
            result.append(1)
            kept_labels.append(None)
            continue
        item = _matched_mask(item, labels[axis], shape[axis])
        rows, keeps_axis = _rows(item, shape[axis], f"{origin}: on axis {axis} of {shape}")
        if keeps_axis:
            result.append(len(rows))
            kept_labels.append(picked(labels[axis], rows, shape[axis]))
        if not isinstance(item, slice):
            fancy.append(position)
        taken.append(rows)
        take = Take.of_rows(rows)
        axis += 1
        is_last = axis == len(shape)
        expr = transpose(take.of(transpose(expr), origin)) if is_last else take.of(expr, origin)
    arrays = sum(np.ndim(items[position]) for position in fancy)
    if arrays > 1 or (arrays and fancy[-1] - fancy[0] > 1):
        raise BadIndexError(
            f"{origin}: a lazy matrix takes one index array at a time, as in A[rows][:, columns]"
        )
    if len(result) > 2:
        raise BadIndexError(f"{origin}: the result has {len(result)} dimensions; the most is 2")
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
    if -1 in lengths or math.prod(lengths) != size or len(lengths) > 2:
        raise BadValueError(f"{origin}: cannot reshape {shape} into {wanted}")
    rows, columns = as_matrix(tuple(lengths))
    if expr.shape == (rows, columns):
        return expr, tuple(lengths)
    if expr.shape == (columns, rows) and 1 in expr.shape:
        return transpose(expr), tuple(lengths)
    raise BadValueError(
        f"{origin}: cannot reshape {shape} into {wanted}: only vectors, rows and columns reshape"
    )


def _expand_key(items: tuple[Any, ...], ndim: int, origin: str) -> list[Any]:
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
    if hasattr(item, "node"):
        raise BadIndexError(
            f"{context}: a lazy matrix cannot be an index. Use cm.where, or compute it first"
        )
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
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise BadIndexError(
            f"{context}: an index is a slice, an integer, None, or a 1-d array of integers or "
            "booleans"
        )
    if (outside := array[(array < -length) | (array >= length)]).size:
        raise BadIndexError(f"{context}: index {outside[0]} is out of bounds")
    if array.ndim == 0:
        start = operator.index(array) % length
        return range(start, start + 1), False
    return array.astype(np.int64) % max(length, 1), True
