"""Functions of matrices, under NumPy's names."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix, aligned, apply, asarray, multiply
from cumulon.language.origins import user_line
from cumulon.language.reduction_methods import extreme, selected
from cumulon.language.semantics.labels import AxisLabels, joined, match
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.sources import MAX_LENGTH, eye, zeros
from cumulon.plans.operators.graphs.semirings import SEMIRINGS, SemiringProduct
from cumulon.plans.operators.products import MatMul
from cumulon.plans.operators.selections import diagonal, stack
from cumulon.plans.operators.tilewise import IsEntry, transpose
from cumulon.tiles.errors import BadValueError, whole_number


def where(condition: Any, x: Any, y: Any) -> Matrix:
    """Take each element from `x` where `condition` holds, and otherwise from `y`.

    Parameters
    ----------
    condition, x, y : array_like
        They broadcast together. An integer fault in an element that is not taken is ignored.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.where(cm.arange(4) > 1, 1, -1).compute()
    array([-1, -1,  1,  1])
    """
    return apply("where", (asarray(condition), x, y))


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Matrix:
    """Limit the elements to an interval.

    Parameters
    ----------
    a : array_like
        The values.
    a_min, a_max : array_like, optional
        The bounds, which broadcast against `a`. None means no bound.
    min, max : array_like, optional
        Other names for the bounds, as in NumPy.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.clip(cm.arange(5), 1, 3).compute()
    array([1, 1, 2, 3, 3])
    """
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if (matrix := asarray(a)).dtype.kind in "iu" and (low is None or high is None):
        # As in NumPy, a bound beyond the dtype's range is none.
        limits = np.iinfo(matrix.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is not None and high is not None:
        return apply("clip", (matrix, low, high))
    if low is not None:
        return apply("maximum", (matrix, low))
    return matrix.copy() if high is None else apply("minimum", (matrix, high))


def matmul(
    x1: Any, x2: Any, *, semiring: str | None = None, split: tuple[int, int, int] | None = None
) -> Matrix:
    """The matrix product `x1 @ x2`, or its like in another semiring.

    Parameters
    ----------
    x1, x2 : array_like
        Matrices or vectors.
    semiring : {"min_plus", "max_plus", "max_times", "min_second", "or_and"}, optional
        What takes the place of the sum, and of the product of two elements. "second" gives the
        element of `x2`. An absent entry of a sparse operand gives no term, and a stored zero does.
        An element with no term is infinity for a minimum and minus infinity for a maximum, or
        absent if both are sparse matrices. In a dense operand, that infinity gives no term.
    split : (int, int, int), optional
        Into how many groups the job divides the rows, the columns and the inner axis. The
        product is then a job of its own, which no rewrite takes apart.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.matmul([[1, 2]], [[3], [4]], split=(1, 1, 2)).compute()
    array([[11]])
    >>> cm.matmul([[1, 2]], [[3], [4]], semiring="min_plus").compute()
    array([[4.]])
    """
    left, right, origin = asarray(x1), asarray(x2), user_line()
    if split is not None:
        split = _checked_split(split, left, right, origin)
    if semiring is None:
        return multiply(left, right, MatMul(split))
    if not isinstance(semiring, str) or semiring not in SEMIRINGS:
        listed = ", ".join(map(repr, SEMIRINGS))
        raise BadValueError(f"{origin}: semiring is one of {listed}, not {semiring!r}")
    if semiring == "or_and" and left.node.is_sparse == right.node.is_sparse:
        # NumPy's own product of booleans has faster kernels, but none that follows a frontier.
        return multiply(left.astype(bool), right.astype(bool), MatMul(split))
    op = SemiringProduct(split, *SEMIRINGS[semiring])
    product = multiply(left, right, op)
    if product.ndim == 2 or not product.node.is_sparse:
        return product
    # A vector comes back dense, where an absent entry would pass for a zero.
    has_term = Matrix(IsEntry().of([product.node], origin), product.shape)
    return where(has_term, product, op.ring.identity(product.dtype))


def _checked_split(split: Any, left: Matrix, right: Matrix, origin: str) -> tuple[int, int, int]:
    if (left.ndim, right.ndim) != (2, 2) or not isinstance(split, tuple | list) or len(split) != 3:
        raise BadValueError(f"{origin}: split is (rows, columns, inner), for two 2-d matrices")
    lengths = left.shape[0], right.shape[1], left.shape[1]
    rows, columns, inner = (
        whole_number(f"{origin}: the split of a length of {length}", groups, 1, length or 1)
        for groups, length in zip(split, lengths, strict=True)
    )
    return rows, columns, inner


def concat(arrays: Iterable[Any], axis: int | None = 0) -> Matrix:
    """Join matrices or vectors along an axis.

    Parameters
    ----------
    arrays : iterable of array_like
        The parts, whose other axis must have the same length.
    axis : int or None
        The axis that grows. None joins vectors, rows and columns into a vector.

    Returns
    -------
    Matrix
        Sparse if any part is.

    Examples
    --------
    >>> cm.concat([cm.zeros(2), cm.ones(1)]).compute()
    array([0., 0., 1.])
    """
    parts, origin = [asarray(array) for array in arrays], user_line()
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    if not parts or not parts[0].ndim:
        raise BadValueError(f"{origin}: concat needs matrices or vectors, at least one")
    first = parts[0].shape
    (axis,) = reduced_axes(axis, len(first), origin)
    for shape in (part.shape for part in parts):
        if len(shape) != len(first) or (len(shape) == 2 and shape[1 - axis] != first[1 - axis]):
            raise BadValueError(f"{origin}: cannot concat {first} and {shape} along axis {axis}")
    labels: list[AxisLabels] = [None] * len(first)
    labels[axis] = joined([part.labels[axis] for part in parts])
    if len(first) == 2:
        for at, part in enumerate(parts):
            parts[at], labels[1 - axis] = aligned(part, 1 - axis, labels[1 - axis])
    if len(first) == 2 and axis == 0:
        expr = stack([part.node for part in parts], origin)
    else:
        expr = transpose(stack([transpose(part.node) for part in parts], origin))
    return Matrix(expr, expr.shape[-len(first) :], labels)


def diag(v: Any, k: int = 0) -> Matrix:
    """A matrix's diagonal, or the matrix with a vector on its diagonal.

    Parameters
    ----------
    v : array_like
        A matrix or a vector.
    k : int
        Which diagonal: 0 is the main one, and positive ones lie above it.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.diag([[1, 2], [3, 4]]).compute()
    array([1, 4])
    """
    matrix, origin = asarray(v), user_line()
    k = whole_number(f"{origin}: k", k, -MAX_LENGTH, MAX_LENGTH)
    if matrix.ndim == 1:
        if k:
            padding = zeros(abs(k), matrix.dtype)
            matrix = concat([padding, matrix] if k > 0 else [matrix, padding])
        square = where(eye(matrix.size, k=k, dtype=bool), matrix, matrix.dtype.type(0))
        return Matrix(square.node, square.shape, matrix.labels * 2)
    if matrix.ndim != 2:
        raise BadValueError(f"{origin}: diag needs a vector or a matrix")
    if matrix.shape[0] == matrix.shape[1]:
        matrix, _ = aligned(matrix, 1, matrix.labels[0], strict=False)
    top, left = max(-k, 0), max(k, 0)
    length = max(0, min(matrix.shape[0] - top, matrix.shape[1] - left))
    square = matrix[top : top + length, left : left + length]
    order, labels = (None, None) if k else match(square.labels[0], square.labels[1], strict=False)
    return Matrix(diagonal(square.node, origin), (length,), [labels if order is None else None])


def trace(a: Any, offset: int = 0) -> Matrix:
    """The sum of a matrix's diagonal.

    Parameters
    ----------
    a : array_like
        A matrix.
    offset : int
        Which diagonal: 0 is the main one, and positive ones lie above it.

    Returns
    -------
    Matrix
        A scalar.

    Examples
    --------
    >>> print(cm.trace([[1, 2], [3, 4]]).compute())
    5
    """
    matrix = asarray(a)
    if matrix.ndim != 2:
        raise BadValueError(f"{user_line()}: trace needs a matrix, not shape {matrix.shape}")
    return diag(matrix, offset).sum()


def nansum(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Matrix:
    """The sum, with NaN counted as zero.

    Parameters
    ----------
    a : array_like
        The values.
    axis : int or tuple of int, optional
        The axes to reduce; by default all.
    dtype : dtype, optional
        The result's type.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    initial, where : optional
        One more element for each result, and which elements count, as in `Matrix.sum`.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.nansum([[1, np.nan], [3, 4]], axis=0).compute()
    array([4., 4.])
    """
    matrix = asarray(a)
    if matrix.dtype.kind == "f":
        matrix = apply("where", (apply("isnan", [matrix]), 0, matrix))
    return matrix.sum(axis, dtype, keepdims=keepdims, initial=initial, where=where)


def nanmean(a: Any, axis: Axes = None, *, keepdims: bool = False, where: Any = True) -> Matrix:
    """The mean of the elements that are not NaN.

    Parameters
    ----------
    a : array_like
        The values.
    axis : int or tuple of int, optional
        The axes to reduce; by default all.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    where : array_like of bool
        Which elements count.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.nanmean([[1, np.nan], [3, 4]], axis=0).compute()
    array([2., 4.])
    """
    matrix = asarray(a)
    if matrix.dtype.kind != "f":
        return matrix.mean(axis, keepdims=keepdims, where=where)
    matrix = selected(matrix, where, np.nan)
    count = math.prod(matrix.shape[at] for at in reduced_axes(axis, matrix.ndim, user_line()))
    missing = apply("isnan", [matrix]).sum(axis, keepdims=keepdims)
    return (nansum(matrix, axis, keepdims=keepdims) / (count - missing)).astype(matrix.dtype)


def nanmin(
    a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Matrix:
    """The smallest element that is not NaN, or NaN if there is none.

    Parameters
    ----------
    a : array_like
        The values.
    axis : int or tuple of int, optional
        The axes to reduce; by default all.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    initial, where : optional
        One more element for each result, and which elements count, as in `Matrix.min`.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.nanmin([[1, np.nan], [3, 4]], axis=0).compute()
    array([1., 4.])
    """
    return extreme("nanmin", asarray(a), axis, None, keepdims, initial, where)


def nanmax(
    a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Matrix:
    """The largest element that is not NaN, or NaN if there is none.

    Parameters
    ----------
    a : array_like
        The values.
    axis : int or tuple of int, optional
        The axes to reduce; by default all.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    initial, where : optional
        One more element for each result, and which elements count, as in `Matrix.max`.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.nanmax([[1, np.nan], [3, 4]], axis=0).compute()
    array([3., 4.])
    """
    return extreme("nanmax", asarray(a), axis, None, keepdims, initial, where)
