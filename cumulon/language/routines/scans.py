"""Running sums, running products and products."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix, as_dtype, asarray, reduce_matrix
from cumulon.language.origins import user_line
from cumulon.language.routines.shapes import atleast_1d, one_axis
from cumulon.language.semantics.patches import densified
from cumulon.language.semantics.reductions import Axes
from cumulon.language.subscripts.reading import as_rows
from cumulon.language.subscripts.writing import unwrapped
from cumulon.plans.operators.indexed.scans import scan
from cumulon.plans.operators.tilewise import transpose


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
    a: Any, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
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

    return _exactly(product, asarray(a), dtype)


def _running(name: str, a: Any, axis: int | None, dtype: DTypeLike | None) -> Matrix:
    matrix = asarray(a).ravel() if axis is None else atleast_1d(a)
    along = one_axis(matrix, axis or 0)

    def running(terms: Matrix) -> Matrix:
        expr = scan(name, as_rows(terms, along), user_line())
        return Matrix(
            transpose(expr) if along == terms.ndim - 1 else expr, terms.shape, terms.labels
        )

    return _exactly(running, matrix, dtype, can_wrap=name != "add" or matrix.dtype.itemsize > 4)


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
