"""Functions that take, repeat, put or count by position."""

from typing import Any

import numpy as np

from cumulon.language.matrix import Matrix, aligned, asarray
from cumulon.language.needed_values import Need, cheap_values, needed_values
from cumulon.language.origins import user_line
from cumulon.language.routines.shapes import along, atleast_1d, broadcast_to, one_axis
from cumulon.language.semantics.indexing import too_many_dimensions
from cumulon.language.sources import MAX_LENGTH, arange, as_shape, full
from cumulon.language.subscripts.items import write
from cumulon.language.subscripts.keys import Indices, checked_indices, positions_of
from cumulon.language.subscripts.reading import at_flat
from cumulon.language.subscripts.writing import with_diagonal
from cumulon.plans.ir.expression import Expression, all_expressions
from cumulon.plans.operators.indexed.checks import Bin
from cumulon.plans.operators.indexed.scatters import Scatter
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.errors import (
    BadIndexError,
    BadTypeError,
    BadValueError,
    NoLazyFormError,
    from_numpy,
    whole_number,
)
from cumulon.tiles.sparse import as_dense

MAX_CHECKED_STEPS = 200
"""Or else a Python loop with `bincount` would compute all its earlier rounds again in each."""


def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Matrix:
    """The elements at those positions along an axis, or by default counted row after row.

    An index out of range is an error, unless `mode` is "wrap" or "clip".

    Examples
    --------
    >>> cm.take([10, 20, 30], cm.asarray([2, 0])).compute()
    array([30, 10])
    """
    matrix, index = atleast_1d(a), _as_indices(indices)
    length = matrix.size if axis is None else matrix.shape[one_axis(matrix, axis)]
    if mode not in ("raise", "wrap", "clip"):
        raise BadValueError(f"{user_line()}: mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if (ndim := index.ndim + (0 if axis is None else matrix.ndim - 1)) > 2:
        raise NoLazyFormError(too_many_dimensions(ndim, user_line()))
    if mode != "raise" and length and index.dtype.kind in "iu":
        wide = index.astype(np.int64)
        index = wide % length if mode == "wrap" else np.clip(wide, 0, length - 1)
    if axis is not None or matrix.ndim == 1:
        return along(matrix, axis or 0, index).copy()
    return at_flat(matrix, positions_of(checked_indices(index, length, user_line()), length))


def _as_indices(indices: Any) -> Indices:
    index = indices if isinstance(indices, Matrix) else np.asarray(indices)
    return index.astype(np.intp) if index.dtype.kind == "b" else index


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Matrix:
    """From each row or column, the elements that the same row or column of `indices` names.

    Examples
    --------
    >>> cm.take_along_axis([[1, 2], [3, 4]], cm.asarray([[1], [0]]), axis=1).compute().tolist()
    [[2], [3]]
    """
    matrix = asarray(arr).ravel() if axis is None else asarray(arr)
    return matrix[_key_along(matrix, indices, axis or 0)]


def put_along_axis(arr: Matrix, indices: Any, values: Any, axis: int | None) -> None:
    """Assign to the elements that `take_along_axis` would take.

    Examples
    --------
    >>> X = cm.zeros((2, 2), int)
    >>> cm.put_along_axis(X, [[1], [0]], 7, axis=1)
    >>> X.compute().tolist()
    [[0, 7], [7, 0]]
    """
    matrix = _changeable(arr, "put_along_axis")
    matrix = matrix.ravel() if axis is None else matrix
    matrix[_key_along(matrix, indices, axis or 0)] = values


def _key_along(matrix: Matrix, indices: Any, axis: int) -> tuple[Any, ...]:
    index = indices if isinstance(indices, Matrix) else np.asarray(indices)
    axis = one_axis(matrix, axis)
    if index.dtype.kind not in "iu":
        raise BadIndexError(f"{user_line()}: the indices must be integers, not {index.dtype}")
    if index.ndim != matrix.ndim:
        raise BadValueError(
            f"{user_line()}: indices of shape {index.shape} need the {matrix.ndim} dimensions of "
            f"{matrix.shape}"
        )
    if matrix.ndim == 1:
        return (index,)
    lines = arange(matrix.shape[1 - axis])
    return (lines[:, None], index) if axis else (index, lines)


def _changeable(array: Any, name: str) -> Matrix:
    if not isinstance(array, Matrix):
        raise NoLazyFormError(f"{user_line()}: cm.{name} changes a lazy matrix, and got none")
    return array


def fill_diagonal(a: Matrix, val: Any, wrap: bool = False) -> None:
    """Assign to a matrix's diagonal, as an element-wise step. A short `val` is repeated.

    Examples
    --------
    >>> X = cm.ones((2, 2), int)
    >>> cm.fill_diagonal(X, 0)
    >>> X.compute().tolist()
    [[0, 1], [1, 0]]
    """
    matrix = _changeable(a, "fill_diagonal")
    if matrix.ndim != 2:
        raise BadValueError(f"{user_line()}: fill_diagonal needs a matrix, not {matrix.shape}")
    if wrap and matrix.shape[0] > matrix.shape[1]:
        raise NoLazyFormError(f"{user_line()}: fill_diagonal does not wrap")
    if np.isscalar(val):
        value = full((), val, matrix.dtype)
    elif not (value := asarray(val, matrix.dtype).ravel()).size:
        return
    if value.size not in (1, length := min(matrix.shape)):
        value = value[np.arange(length) % value.size]
    write(matrix, with_diagonal(matrix, value))


def delete(arr: Any, obj: Any, axis: int | None = None) -> Matrix:
    """A copy without those rows or columns, or by default those elements. A lazy `obj` is computed.

    Examples
    --------
    >>> cm.delete([[1, 2, 3]], 1, axis=1).compute()
    array([[1, 3]])
    """
    matrix = asarray(arr).ravel() if axis is None else asarray(arr)
    length = matrix.shape[axis := one_axis(matrix, axis or 0)]
    if isinstance(obj, Matrix):
        obj = as_dense(needed_values(obj.node, Need.SHAPE)).reshape(obj.shape)
    try:
        kept = np.delete(np.arange(length), obj)
    except (IndexError, ValueError, TypeError) as error:
        raise from_numpy(error, user_line()) from None
    return along(matrix, axis, kept)


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Matrix:
    """Repeat each row or column, or by default each element, so often. Lazy `repeats` are computed.

    Examples
    --------
    >>> cm.repeat(cm.arange(2), 2).compute()
    array([0, 0, 1, 1])
    """
    matrix = asarray(a).ravel() if axis is None else atleast_1d(a)
    axis = one_axis(matrix, axis or 0)
    if isinstance(repeats, Matrix):
        repeats = as_dense(needed_values(repeats.node, Need.SHAPE)).reshape(repeats.shape)
    if matrix.shape[axis] == 1 and np.isscalar(repeats):
        return _copies(matrix, axis, whole_number(f"{user_line()}: repeats", repeats, 0))
    try:
        order = np.arange(matrix.shape[axis]).repeat(repeats)
    except (ValueError, TypeError) as error:
        raise from_numpy(error, user_line()) from None
    return along(matrix, axis, order)


def tile(A: Any, reps: Any) -> Matrix:
    """Repeat a whole matrix so often along each axis.

    Examples
    --------
    >>> cm.tile(cm.arange(2), 2).compute()
    array([0, 1, 0, 1])
    """
    if (ndim := np.size(reps)) > 2:
        raise NoLazyFormError(too_many_dimensions(ndim, user_line()))
    matrix, counts = asarray(A), as_shape(reps)
    matrix = matrix[(None,) * (len(counts) - matrix.ndim)]
    for axis, count in enumerate(counts, matrix.ndim - len(counts)):
        matrix = _copies(matrix, axis, count)
    return matrix.copy()


def _copies(matrix: Matrix, axis: int, count: int) -> Matrix:
    """Of the whole matrix, one after another."""
    length = matrix.shape[axis]
    if count == 1:
        return matrix.copy()
    if length == 1:
        return broadcast_to(matrix, (*matrix.shape[:axis], count, *matrix.shape[axis + 1 :]))
    return along(matrix, axis, np.tile(np.arange(length), count))


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Matrix:
    """How often each of 0, 1, 2, ... occurs in a vector, or the sum of their weights.

    The length depends on the largest value, which is computed at once and kept. With `minlength`,
    it is computed only if that takes a moment. Otherwise a larger value fails the run.

    Examples
    --------
    >>> cm.bincount([0, 2, 2]).compute()
    array([1, 0, 2])
    """
    vector, origin = asarray(x), user_line()
    if vector.ndim != 1:
        raise BadValueError(f"{origin}: bincount needs a vector, not shape {vector.shape}")
    if vector.dtype.kind == "f" and vector.size:
        raise BadTypeError(f"{origin}: bincount counts integers, not {vector.dtype}")
    values = full(vector.shape, 1) if weights is None else asarray(weights, float)
    if values.shape != vector.shape:
        raise BadValueError(f"{origin}: the weights have shape {values.shape}, not {vector.shape}")
    values, _ = aligned(values, 0, vector.labels[0])
    length = _bin_count(vector, whole_number(f"{origin}: minlength", minlength, 0, MAX_LENGTH))
    bins = Bin(length).of([vector.astype(np.int64).node], origin)
    operands = transpose(bins), transpose(values.node)
    counts = Expression(Scatter("add", False), operands, (length, 1), values.dtype, origin)
    return Matrix(transpose(counts), (length,))


def _bin_count(vector: Matrix, least: int) -> int:
    if not vector.size:
        return least
    root = vector.max().node
    if not least:
        largest = needed_values(root, Need.BINS)
    # Nothing is kept, or the program would no longer be the one that was planned.
    elif (
        len(all_expressions([root])) > MAX_CHECKED_STEPS or (largest := cheap_values(root)) is None
    ):
        return least
    bins = max(int(as_dense(largest).item()) + 1, least)
    return whole_number(f"{user_line()}: the number of bins", bins, 0, MAX_LENGTH)
