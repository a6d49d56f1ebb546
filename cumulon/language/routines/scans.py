"""Running sums, products and extremes, and the reductions that the matrix itself lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix, asarray, reduce_matrix
from cumulon.language.origins import user_line
from cumulon.language.reduction_methods import as_initial, selected
from cumulon.language.routines.shapes import atleast_1d, one_axis, squeeze
from cumulon.language.semantics.arrays import as_dtype
from cumulon.language.semantics.patches import densified
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.subscripts.reading import as_rows
from cumulon.language.subscripts.writing import unwrapped
from cumulon.language.ufuncs import exp, log1p
from cumulon.plans.operators.indexed.scans import scan
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.errors import BadValueError


def cumsum(a: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Matrix:
    """The running sum along an axis, or by default of all elements, row after row.

    Examples
    --------
    >>> cm.cumsum([1, 2, 3]).compute()
    array([1, 3, 6])
    """
    return _running("add", a, axis, dtype)


def cumprod(a: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Matrix:
    """The running product along an axis, or by default of all elements, row after row.

    Examples
    --------
    >>> cm.cumprod([1, 2, 3]).compute()
    array([1, 2, 6])
    """
    return _running("multiply", a, axis, dtype)


def prod(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Matrix:
    """The product of the elements, along those axes or by default all.

    Examples
    --------
    >>> cm.prod([[1, 2], [3, 4]], axis=0).compute()
    array([3, 8])
    """

    def product(factors: Matrix) -> Matrix:
        dense = Matrix(densified(factors.node, user_line()), factors.shape, factors.labels)
        return reduce_matrix("prod", dense, axis, keepdims, dtype=factors.dtype)

    result = _exactly(product, selected(asarray(a), where, 1), dtype)
    return result if initial is None else result * as_initial(initial, result)


def running_extreme(
    name: str, array: Any, axis: int | None = 0, dtype: DTypeLike | None = None
) -> Matrix:
    """`accumulate` of the ufunc "minimum" or "maximum"."""
    matrix = asarray(array, dtype)
    axes = reduced_axes(axis, matrix.ndim, user_line())
    if len(axes) != 1:
        raise BadValueError(f"{user_line()}: accumulate needs one axis, not {len(axes)}")
    return _scanned(name, matrix, axes[0])


def log_sum_exp(array: Any, axis: Axes = 0, *, keepdims: bool = False) -> Matrix:
    """`logaddexp.reduce`. The largest element is taken out first, so that nothing overflows."""
    matrix = asarray(array)
    dtype = np.result_type(matrix.dtype, np.float16)
    wide = matrix.astype(float)
    largest = wide.max(axis, keepdims=True, initial=None if wide.size else -np.inf)
    # Its term of 1 stays out of the sum, where it would round tiny terms away.
    is_largest = wide == largest
    others = exp(wide - largest).sum(axis, keepdims=True, where=~is_largest)
    result = log1p(others + (is_largest.sum(axis, keepdims=True) - 1)) + largest
    axes = reduced_axes(axis, matrix.ndim, user_line())
    return asarray(result if keepdims else squeeze(result, axes), dtype)


def _running(name: str, a: Any, axis: int | None, dtype: DTypeLike | None) -> Matrix:
    matrix = asarray(a).ravel() if axis is None else atleast_1d(a)
    running = partial(_scanned, name, axis=one_axis(matrix, axis or 0))
    return _exactly(running, matrix, dtype, can_wrap=name != "add" or matrix.dtype.itemsize > 4)


def _scanned(name: str, terms: Matrix, axis: int) -> Matrix:
    expr = scan(name, as_rows(terms, axis), user_line())
    return Matrix(transpose(expr) if axis == terms.ndim - 1 else expr, terms.shape, terms.labels)


def _exactly(
    function: Callable[[Matrix], Matrix],
    matrix: Matrix,
    dtype: DTypeLike | None,
    can_wrap: bool = True,
) -> Matrix:
    """In the dtype of NumPy's sums, or in that one. An integer that does not fit fails the run."""
    result = np.zeros(0, matrix.dtype).sum().dtype if dtype is None else as_dtype(dtype)
    terms = matrix.astype(result)
    if result.kind in "fb":
        return function(terms)
    totals = function(terms.astype(result.kind + "8"))
    if matrix.dtype.kind == "f" or (can_wrap and matrix.dtype.kind != "b"):
        totals = unwrapped(totals, function(terms.astype(float)))
    return totals.astype(result)
