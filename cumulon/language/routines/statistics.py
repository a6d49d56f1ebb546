"""Statistics that are made of sums and extremes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.functions import clip, concat, diag, nanmean
from cumulon.language.matrix import Matrix, apply, asarray
from cumulon.language.origins import user_line
from cumulon.language.reduction_methods import selected
from cumulon.language.routines.shapes import along, atleast_2d, broadcast_to, one_axis, squeeze
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.ufuncs import isnan, sqrt, square
from cumulon.tiles.errors import BadValueError, real_number, whole_number


def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Matrix:
    """How many elements are not zero.

    Examples
    --------
    >>> cm.count_nonzero([[0, 5], [3, 4]], axis=0).compute()
    array([1, 2])
    """
    return (asarray(a) != 0).sum(axis, keepdims=keepdims)


def ptp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Matrix:
    """The largest element less the smallest.

    Examples
    --------
    >>> cm.ptp([[0, 5], [3, 4]], axis=0).compute()
    array([3, 1])
    """
    matrix = asarray(a)
    return matrix.max(axis, keepdims=keepdims) - matrix.min(axis, keepdims=keepdims)


def average(a: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Matrix:
    """The mean, with weights of the same shape or along the axis. Weights that add up to zero
    give NaN or infinity.

    Examples
    --------
    >>> print(cm.average([1, 4], weights=[2, 1]).compute())
    2.0
    """
    matrix = asarray(a)
    if weights is None:
        return matrix.mean(axis, keepdims=keepdims)
    shares, axes = asarray(weights), reduced_axes(axis, matrix.ndim, user_line())
    dtype = np.result_type(matrix.dtype, shares.dtype, *[float][: matrix.dtype.kind != "f"])
    if shares.shape != matrix.shape and axes == (1, 0):
        shares = shares.T
    if shares.shape != matrix.shape:
        if len(axes) != 1 or shares.shape != (matrix.shape[axes[0]],):
            raise BadValueError(
                f"{user_line()}: weights of shape {shares.shape} fit neither {matrix.shape} nor "
                "its axis"
            )
        shares = shares[None] if axes[0] else shares[:, None]
    shares = shares.astype(dtype)
    return (matrix * shares).sum(axis, keepdims=keepdims) / shares.sum(axis, keepdims=keepdims)


def nanvar(
    a: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Matrix:
    """The variance of the elements that are not NaN.

    Examples
    --------
    >>> print(cm.nanvar([1, np.nan, 3]).compute())
    1.0
    """
    matrix = asarray(a)
    if matrix.dtype.kind != "f":
        return matrix.var(axis, ddof=ddof, keepdims=keepdims, where=where)
    # In float64, so that the deviations from a large mean are not rounded.
    wide = selected(matrix.astype(float), where, np.nan)
    is_missing, deviations = isnan(wide), wide - nanmean(wide, axis, keepdims=True)
    total = apply("where", (is_missing, 0, square(deviations))).sum(axis, keepdims=keepdims)
    freedom = (~is_missing).sum(axis, keepdims=keepdims) - real_number(f"{user_line()}: ddof", ddof)
    return apply("where", (freedom > 0, total / freedom, np.nan)).astype(matrix.dtype)


def nanstd(
    a: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Matrix:
    """The standard deviation of the elements that are not NaN.

    Examples
    --------
    >>> print(cm.nanstd([1, np.nan, 5]).compute())
    2.0
    """
    matrix = asarray(a)
    dtype = matrix.dtype if matrix.dtype.kind == "f" else np.dtype(float)
    variance = nanvar(matrix.astype(float), axis, ddof=ddof, keepdims=keepdims, where=where)
    return sqrt(variance).astype(dtype)


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    *,
    dtype: DTypeLike = float,
) -> Matrix:
    """The covariances of the rows, or without `rowvar` of the columns.

    Examples
    --------
    >>> cm.cov([[0, 1, 2], [2, 1, 0]]).compute().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    parts = [asarray(each, dtype or float) for each in ([m] if y is None else [m, y])]
    samples = [atleast_2d(p).T if rowvar or p.ndim < 2 else p for p in parts]
    X = samples[0] if y is None else concat(samples, 1)
    lost = int(not bias) if ddof is None else whole_number(f"{user_line()}: ddof", ddof, 0)
    centred = X - X.mean(axis=0)
    return squeeze(centred.T @ centred / max(len(X) - lost, 0))


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: DTypeLike = float) -> Matrix:
    """The correlations of the rows, or without `rowvar` of the columns.

    Examples
    --------
    >>> cm.corrcoef([0, 1, 2], [4, 2, 0]).compute().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    covariances = cov(x, y, rowvar, dtype=dtype)
    if not covariances.ndim:
        return covariances / covariances
    deviations = sqrt(diag(covariances))
    return clip(covariances / deviations[:, None] / deviations, -1, 1)


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Matrix:
    """Each element less the one before it, `n` times over.

    `prepend` and `append` are first joined to the ends of the axis.

    Examples
    --------
    >>> cm.diff([1, 4, 9]).compute()
    array([3, 5])
    """
    matrix = asarray(a)
    axis, n = one_axis(matrix, axis), whole_number(f"{user_line()}: n", n, 0)
    if n and not (prepend is None and append is None):
        edge = (*matrix.shape[:axis], 1, *matrix.shape[axis + 1 :])
        parts = (asarray(part) for part in (prepend, matrix, append) if part is not None)
        parts = (part if part.ndim else broadcast_to(part, edge) for part in parts)
        matrix = concat(parts, axis)
    for _ in range(min(n, matrix.shape[axis])):
        later, earlier = (along(matrix, axis, part) for part in (slice(1, None), slice(-1)))
        matrix = later != earlier if matrix.dtype.kind == "b" else later - earlier
    return matrix
