"""Functions that join matrices, and those that make one of the same shape as another."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.building import with_labels
from cumulon.language.functions import concat
from cumulon.language.matrix import Matrix, asarray, has_lazy_items
from cumulon.language.origins import user_line
from cumulon.language.routines.shapes import along, atleast_1d, atleast_2d, expand_dims
from cumulon.language.semantics.arrays import as_dtype
from cumulon.language.sources import ShapeLike, full
from cumulon.plans.ir.leaves import Eye
from cumulon.tiles.errors import (
    BadValueError,
    NoLazyFormError,
    NoLazyTypeError,
    from_numpy,
    whole_number,
)
from cumulon.tiles.grid import Tile

_PADDED_FROM: dict[str, Callable[[Tile, int], Tile]] = {
    "edge": lambda at, n: at.clip(0, n - 1),
    "reflect": lambda at, n: n - 1 - abs(at % max(2 * n - 2, 1) - (n - 1)),
    "symmetric": lambda at, n: np.minimum(at % (2 * n), (-1 - at) % (2 * n)),
    "wrap": lambda at, n: at % n,
}
"""For each mode of `pad`, which elements of an axis of length n fill those places outside it."""


def concatenate(
    arrays: Iterable[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Matrix:
    """Join matrices or vectors along an axis, as `concat` does.

    Examples
    --------
    >>> cm.concatenate([cm.arange(2), [7]], dtype=float).compute()
    array([0., 1., 7.])
    """
    return concat([same_kind(array, dtype) for array in arrays], axis)


def same_kind(operand: Any, dtype: DTypeLike | None) -> Matrix:
    """For an option `dtype=`, under which NumPy refuses to turn real numbers into integers."""
    if dtype is None:
        return asarray(operand)
    is_number, wanted = type(operand) in (int, float), as_dtype(dtype)
    given = np.result_type(operand, wanted) if is_number else (operand := asarray(operand)).dtype
    if not np.can_cast(given, wanted, "same_kind"):
        raise NoLazyTypeError(f"{user_line()}: cannot cast {given} to {wanted}. Use .astype")
    return asarray(operand, wanted)


def append(arr: Any, values: Any, axis: int | None = None) -> Matrix:
    """Join two matrices along an axis, or by default into one vector.

    Examples
    --------
    >>> cm.append(cm.arange(2), 7).compute()
    array([0, 1, 7])
    """
    return concat([arr, values], axis)


def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: DTypeLike | None = None) -> Matrix:
    """Join vectors or scalars of one shape along a new axis.

    Examples
    --------
    >>> cm.stack([cm.zeros(3), cm.ones(3)], axis=1).shape
    (3, 2)
    """
    parts = [asarray(array) for array in arrays]
    if len(shapes := {part.shape for part in parts}) > 1:
        raise BadValueError(f"{user_line()}: stack needs one shape, not {sorted(shapes)}")
    return concatenate([expand_dims(part, axis) for part in parts], axis, dtype=dtype)


def vstack(tup: Iterable[Any], *, dtype: DTypeLike | None = None) -> Matrix:
    """Put matrices below each other. A vector is a row.

    Examples
    --------
    >>> cm.vstack([cm.zeros((2, 3)), cm.ones(3)]).shape
    (3, 3)
    """
    return concatenate(map(atleast_2d, tup), dtype=dtype)


def hstack(tup: Iterable[Any], *, dtype: DTypeLike | None = None) -> Matrix:
    """Put matrices side by side, or vectors end to end.

    Examples
    --------
    >>> cm.hstack([cm.zeros((2, 3)), cm.ones((2, 1))]).shape
    (2, 4)
    """
    return concatenate(map(atleast_1d, tup), -1, dtype=dtype)


def column_stack(tup: Iterable[Any]) -> Matrix:
    """Put matrices side by side. A vector is a column.

    Examples
    --------
    >>> cm.column_stack([cm.zeros((2, 3)), cm.ones(2)]).shape
    (2, 4)
    """
    return concat([m if m.ndim == 2 else atleast_2d(m).T for m in map(asarray, tup)], 1)


def block(arrays: Any) -> Matrix:
    """Put a matrix together from a list of rows of blocks, or from one such row.

    Examples
    --------
    >>> cm.block([[cm.eye(2), cm.ones((2, 1))], [cm.ones(2), 0]]).shape
    (3, 3)
    """

    def row(parts: Any, least_ndim: int) -> Matrix:
        if not isinstance(parts, list) or any(isinstance(part, list | tuple) for part in parts):
            raise NoLazyFormError(f"{user_line()}: block takes a list, or a list of lists")
        matrices = list(map(asarray, parts))
        is_flat = all(max(least_ndim, matrix.ndim) < 2 for matrix in matrices)
        return hstack(matrices if is_flat else map(atleast_2d, matrices))

    if isinstance(arrays, list) and any(isinstance(each, list) for each in arrays):
        return vstack([row(each, 2) for each in arrays])
    return row(arrays, 1)


def pad(
    array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> Matrix:
    """Add so many elements before and after each axis, which then loses its ids.

    The `mode` is "constant", by default with zeros, or "edge", "reflect", "symmetric" or "wrap".

    Examples
    --------
    >>> cm.pad([1, 2, 3], (1, 2), "edge").compute()
    array([1, 1, 2, 3, 3, 3])
    """
    matrix, origin = asarray(array).copy(), user_line()
    is_copied = isinstance(mode, str) and mode in _PADDED_FROM and constant_values is None
    if not (mode == "constant" or (is_copied and matrix.size)) or isinstance(pad_width, dict):
        raise NoLazyFormError(f"{origin}: a lazy pad has the modes {['constant', *_PADDED_FROM]}")
    try:
        widths = np.broadcast_to(np.asarray(pad_width), (matrix.ndim, 2)).tolist()
        given = 0 if constant_values is None else constant_values
        values = np.broadcast_to(
            asarray(given) if has_lazy_items(given) else given, (matrix.ndim, 2)
        )
    except ValueError as error:
        raise from_numpy(error, origin) from None
    for axis, length in enumerate(matrix.shape):
        before, after = (whole_number(f"{origin}: pad_width", width, 0) for width in widths[axis])
        if not (before or after):
            continue
        matrix.labels = tuple(None if at == axis else ids for at, ids in enumerate(matrix.labels))
        ends = []
        for side, places in enumerate([range(-before, 0), range(length, length + after)]):
            if is_copied:
                sources = _PADDED_FROM[mode](np.arange(places.start, places.stop), length)
                ends.append(along(matrix, axis, sources))
            else:
                shape = (*matrix.shape[:axis], len(places), *matrix.shape[axis + 1 :])
                ends.append(full_like(matrix, values[axis][side], shape=shape))
        matrix = concat([ends[0], matrix, ends[1]], axis)
    return matrix


def full_like(
    a: Any, fill_value: Any, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
) -> Matrix:
    """A dense matrix of one value, with the shape, dtype and ids of `a`, whose values are not read.

    Examples
    --------
    >>> cm.full_like(cm.arange(3), 7).compute()
    array([7, 7, 7])
    """
    like = asarray(a)
    lengths, dtype = like.shape if shape is None else shape, like.dtype if dtype is None else dtype
    is_number = not (isinstance(fill_value, Matrix) or np.ndim(fill_value))
    filled = full(lengths, fill_value if is_number else 0, dtype)
    if shape is None:
        filled.labels = like.labels
    if not is_number:
        filled[...] = fill_value
    return filled


def zeros_like(a: Any, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None) -> Matrix:
    """`full_like` with zeros, which are sparse if `a` is.

    Examples
    --------
    >>> cm.zeros_like(cm.arange(3)).compute()
    array([0, 0, 0])
    """
    like = asarray(a)
    zeros = full_like(like, 0, dtype, shape=shape)
    if not (like.node.is_sparse and zeros.ndim == 2):
        return zeros
    # That diagonal lies outside the matrix.
    empty = Matrix.from_leaf(Eye(zeros.shape[1], sparse=True), zeros.shape, zeros.dtype)
    return with_labels(empty, *zeros.labels)


def ones_like(a: Any, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None) -> Matrix:
    """`full_like` with ones.

    Examples
    --------
    >>> cm.ones_like(cm.arange(3)).compute()
    array([1, 1, 1])
    """
    return full_like(a, 1, dtype, shape=shape)


def empty_like(
    prototype: Any, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
) -> Matrix:
    """The same as `zeros_like`, since a lost tile must come back as it was.

    Examples
    --------
    >>> cm.empty_like(cm.arange(3)).shape
    (3,)
    """
    return zeros_like(prototype, dtype, shape=shape)
