"""Functions that rearrange a matrix's axes or elements."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cumulon.language.functions import concat, diag, where
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.sources import MAX_LENGTH, ShapeLike, arange, as_shape, full
from cumulon.tiles.errors import BadValueError, NoLazyFormError, whole_number


def along(matrix: Matrix, axis: int, key: Any) -> Matrix:
    return matrix[(*[slice(None)] * one_axis(matrix, axis), key)]


def one_axis(matrix: Matrix, axis: int) -> int:
    (found,) = reduced_axes((axis,), matrix.ndim, user_line())
    return found


def transpose(a: Any, axes: Sequence[int] | None = None) -> Matrix:
    """Reverse the axes, or put them in the given order. The result is a view.

    Examples
    --------
    >>> cm.transpose(cm.ones((2, 3))).shape
    (3, 2)
    """
    matrix = asarray(a)
    if axes is None:
        return matrix.T
    if len(order := reduced_axes(tuple(axes), matrix.ndim, user_line())) != matrix.ndim:
        raise BadValueError(f"{user_line()}: the axes {axes} do not match shape {matrix.shape}")
    return matrix.T if order == (1, 0) else matrix


def matrix_transpose(x: Any) -> Matrix:
    """The transpose of a matrix of two dimensions.

    Examples
    --------
    >>> cm.matrix_transpose(cm.ones((2, 3))).shape
    (3, 2)
    """
    return transpose(x, (1, 0))


def squeeze(a: Any, axis: Axes = None) -> Matrix:
    """Drop those axes, or by default all, that have length 1.

    Examples
    --------
    >>> cm.squeeze(cm.ones((3, 1))).shape
    (3,)
    """
    matrix = asarray(a)
    axes = reduced_axes(axis, matrix.ndim, user_line())
    if axis is not None and any(matrix.shape[at] != 1 for at in axes):
        raise BadValueError(f"{user_line()}: axis {axis} of {matrix.shape} does not have length 1")
    return matrix.reshape([n for at, n in enumerate(matrix.shape) if n != 1 or at not in axes])


def expand_dims(a: Any, axis: int | tuple[int, ...] = 0) -> Matrix:
    """Add axes of length 1.

    Examples
    --------
    >>> cm.expand_dims(cm.ones(3), 1).shape
    (3, 1)
    """
    matrix = asarray(a)
    if (ndim := matrix.ndim + int(np.size(axis))) > 2:
        raise NoLazyFormError(f"{user_line()}: the result has {ndim} dimensions; the most is 2")
    new = reduced_axes(axis, ndim, user_line())
    return matrix[tuple(None if at in new else slice(None) for at in range(ndim))]


def atleast_1d(*arys: Any) -> Any:
    """Turn each scalar into a vector.

    Examples
    --------
    >>> cm.atleast_1d(cm.ones(())).shape
    (1,)
    """
    return _at_least(1, arys)


def atleast_2d(*arys: Any) -> Any:
    """Turn each scalar or vector into a row.

    Examples
    --------
    >>> cm.atleast_2d(cm.ones(3)).shape
    (1, 3)
    """
    return _at_least(2, arys)


def _at_least(ndim: int, arrays: Sequence[Any]) -> Any:
    found = [m[(None,) * (ndim - m.ndim)] if m.ndim < ndim else m for m in map(asarray, arrays)]
    return found[0] if len(found) == 1 else tuple(found)


def broadcast_to(array: Any, shape: ShapeLike) -> Matrix:
    """Repeat a matrix along new axes, and along those of length 1.

    Examples
    --------
    >>> cm.broadcast_to(cm.arange(2), (2, 2)).compute().tolist()
    [[0, 1], [0, 1]]
    """
    if isinstance(shape, Sequence) and len(shape) > 2:
        raise NoLazyFormError(f"{user_line()}: a lazy matrix has at most 2 dimensions")
    matrix, lengths = asarray(array), as_shape(shape)
    result = where(full(lengths, True), matrix, matrix.dtype.type(0))
    if result.shape != lengths:
        raise BadValueError(f"{user_line()}: cannot broadcast {matrix.shape} to {lengths}")
    return result


def flip(m: Any, axis: Axes = None) -> Matrix:
    """Reverse the elements along those axes, or by default all.

    Examples
    --------
    >>> cm.flip(cm.arange(3)).compute()
    array([2, 1, 0])
    """
    matrix = asarray(m)
    axes = reduced_axes(axis, matrix.ndim, user_line())
    return matrix[tuple(slice(None, None, -1 if at in axes else 1) for at in range(matrix.ndim))]


def flipud(m: Any) -> Matrix:
    """A view with the rows in reverse.

    Examples
    --------
    >>> cm.flipud([[1], [2]]).compute().tolist()
    [[2], [1]]
    """
    return flip(m, 0)


def fliplr(m: Any) -> Matrix:
    """A view with the columns in reverse.

    Examples
    --------
    >>> cm.fliplr([[1, 2]]).compute().tolist()
    [[2, 1]]
    """
    return flip(m, 1)


def roll(a: Any, shift: int, axis: int | None = None) -> Matrix:
    """Shift the elements along one axis. Those that leave at one end come back at the other.

    Examples
    --------
    >>> cm.roll(cm.arange(3), 1).compute()
    array([2, 0, 1])
    """
    matrix = asarray(a)
    if np.ndim(shift) or np.ndim(np.array(axis)):
        raise NoLazyFormError(f"{user_line()}: roll takes one axis at a time")
    if axis is None:
        return roll(matrix.ravel(), shift, 0).reshape(matrix.shape)
    length = matrix.shape[one_axis(matrix, axis)]
    cut = -whole_number(f"{user_line()}: shift", shift, -(2**63)) % max(length, 1)
    parts = [along(matrix, axis, part) for part in (slice(cut, None), slice(cut))]
    # The ids stay where they are, or else x - roll(x, 1) would be matched back to zero.
    return Matrix(concat(parts, axis).node, matrix.shape, matrix.labels)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Matrix]:
    """Cut into so many views of nearly equal length, or at those positions.

    Examples
    --------
    >>> [part.shape for part in cm.array_split(cm.ones(5), 2)]
    [(3,), (2,)]
    """
    matrix = asarray(ary)
    length = matrix.shape[one_axis(matrix, axis)]
    if np.ndim(indices_or_sections):
        cuts = [0, *np.asarray(indices_or_sections).tolist(), length]
    else:
        count = whole_number(f"{user_line()}: the number of sections", indices_or_sections, 1)
        cuts = [at * (length // count) + min(at, length % count) for at in range(count + 1)]
    return [along(matrix, axis, slice(*ends)) for ends in pairwise(cuts)]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Matrix]:
    """Cut into so many views of equal length, or at those positions.

    Examples
    --------
    >>> [part.shape for part in cm.split(cm.ones(5), [1])]
    [(1,), (4,)]
    """
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape[axis] != parts[-1].shape[axis]:
        raise BadValueError(f"{user_line()}: {np.shape(ary)} has no {len(parts)} equal parts")
    return parts


def hsplit(ary: Any, indices_or_sections: Any) -> list[Matrix]:
    """`split` between columns, or between a vector's elements.

    Examples
    --------
    >>> [part.shape for part in cm.hsplit(cm.ones((2, 5)), [1])]
    [(2, 1), (2, 4)]
    """
    return split(ary, indices_or_sections, -1)


def vsplit(ary: Any, indices_or_sections: Any) -> list[Matrix]:
    """`split` between the rows of a matrix.

    Examples
    --------
    >>> [part.shape for part in cm.vsplit(cm.ones((4, 3)), 2)]
    [(2, 3), (2, 3)]
    """
    return split(ary, indices_or_sections, -2)


def diagonal(a: Any, offset: int = 0) -> Matrix:
    """A copy of a matrix's diagonal. A positive offset lies above the main one.

    Examples
    --------
    >>> cm.diagonal([[1, 2], [3, 4]]).compute()
    array([1, 4])
    """
    if (matrix := asarray(a)).ndim != 2:
        raise BadValueError(f"{user_line()}: diagonal needs a matrix, not shape {matrix.shape}")
    return diag(matrix, offset)


def triu(m: Any, k: int = 0) -> Matrix:
    """A copy with zeros below the diagonal `k`.

    Examples
    --------
    >>> cm.triu([[1, 2], [3, 4]]).compute().tolist()
    [[1, 2], [0, 4]]
    """
    matrix, diagonals, columns = _with_diagonal(m, k)
    return where(columns >= diagonals, matrix, matrix.dtype.type(0))


def tril(m: Any, k: int = 0) -> Matrix:
    """A copy with zeros above the diagonal `k`.

    Examples
    --------
    >>> cm.tril([[1, 2], [3, 4]]).compute().tolist()
    [[1, 0], [3, 4]]
    """
    matrix, diagonals, columns = _with_diagonal(m, k)
    return where(columns <= diagonals, matrix, matrix.dtype.type(0))


def _with_diagonal(m: Any, k: int) -> tuple[Matrix, Matrix, Matrix]:
    """The matrix, where that diagonal meets each of its rows, and the numbers of its columns."""
    matrix, k = asarray(m), whole_number(f"{user_line()}: k", k, -MAX_LENGTH, MAX_LENGTH)
    if not matrix.ndim:
        raise BadValueError(f"{user_line()}: a scalar has no triangle")
    return matrix, arange(k, k + matrix.shape[0])[:, None], arange(matrix.shape[-1])
