"""Exact quantiles. They are a few ranks of a sort, which a long axis finds without sorting."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.routines.indexed import take_along_axis
from cumulon.language.routines.shapes import split
from cumulon.language.routines.sorting import sort
from cumulon.language.semantics.labels import AxisLabels
from cumulon.language.semantics.reductions import Axes, reduced_axes
from cumulon.language.sources import full
from cumulon.language.ufuncs import isnan
from cumulon.tiles.errors import NoLazyFormError, from_numpy

_PICKS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
"""The methods that choose one element."""
_METHODS = {"linear", "midpoint", *_PICKS}


class _Statistic(NamedTuple):
    in_numpy: Callable[..., Any]
    """Takes the values, `q` and `method=`."""
    largest_q: int = 1
    is_mean_of_middle: bool = False
    """A median adds its two elements, which rounds otherwise than interpolating does."""


_MEDIAN = _Statistic(lambda a, q, method: np.median(a), is_mean_of_middle=True)
_QUANTILE, _PERCENTILE = _Statistic(np.quantile), _Statistic(np.percentile, largest_q=100)


def median(
    a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Matrix:
    """The middle element, or the mean of the two in the middle. It is NaN if any element is.

    Examples
    --------
    >>> cm.median([[1, 7], [2, 4], [9, 5]], axis=0).compute()
    array([2., 5.])
    """
    return _quantiles(_MEDIAN, a, 0.5, axis, "midpoint", keepdims)


def nanmedian(
    a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Matrix:
    """The median of the elements that are not NaN.

    Examples
    --------
    >>> print(cm.nanmedian([1, np.nan, 4]).compute())
    2.5
    """
    return _quantiles(_MEDIAN, a, 0.5, axis, "midpoint", keepdims, skips_nan=True)


def quantile(
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Matrix:
    """The values below which those shares of the elements lie. Several `q` make the first axis.

    Between two elements, the `method` is "linear", "midpoint", "lower", "higher" or "nearest".

    Examples
    --------
    >>> cm.quantile([4, 0, 8], [0.25, 1]).compute()
    array([2., 8.])
    """
    return _quantiles(_QUANTILE, a, q, axis, method, keepdims)


def nanquantile(
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Matrix:
    """`quantile` of the elements that are not NaN.

    Examples
    --------
    >>> print(cm.nanquantile([4, np.nan, 8], 0.25).compute())
    5.0
    """
    return _quantiles(_QUANTILE, a, q, axis, method, keepdims, skips_nan=True)


def percentile(
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Matrix:
    """`quantile`, with `q` from 0 to 100.

    Examples
    --------
    >>> cm.percentile([4, 0, 8], [25, 100]).compute()
    array([2., 8.])
    """
    return _quantiles(_PERCENTILE, a, q, axis, method, keepdims)


def nanpercentile(
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Matrix:
    """`percentile` of the elements that are not NaN.

    Examples
    --------
    >>> print(cm.nanpercentile([4, np.nan, 8], 25).compute())
    5.0
    """
    return _quantiles(_PERCENTILE, a, q, axis, method, keepdims, skips_nan=True)


def _quantiles(
    statistic: _Statistic,
    a: Any,
    q: Any,
    axis: Axes,
    method: str,
    keepdims: bool,
    skips_nan: bool = False,
) -> Matrix:
    matrix, origin = asarray(a), user_line()
    axes = reduced_axes(axis, matrix.ndim, origin)
    try:
        # NumPy, run on one element, gives its own dtype and its own errors.
        q = np.asarray(q) if isinstance(q, Matrix) else q
        dtype = statistic.in_numpy(np.zeros(1, matrix.dtype), q, method=method).dtype
    except (ValueError, TypeError) as error:
        raise from_numpy(error, origin) from None
    kept = [at for at in range(matrix.ndim) if keepdims or at not in axes]
    shape = (*np.shape(q), *(1 if at in axes else matrix.shape[at] for at in kept))
    if method not in _METHODS or len(shape) > 2 or (np.ndim(q) > 1 and shape != np.shape(q)):
        raise NoLazyFormError(
            f"{origin}: a lazy quantile has up to 2 dimensions, and a method of {sorted(_METHODS)}"
        )
    labels: list[AxisLabels] = [None] * np.ndim(q)
    labels += [None if at in axes else matrix.labels[at] for at in kept]
    if not (matrix.size and all(shape)):
        result = full(shape, np.nan, dtype if dtype.kind == "f" else float)
        return Matrix(result.node, shape, labels)
    matrix = matrix.drop_labels()
    if len(axes) == matrix.ndim:
        columns = matrix.ravel()[:, None]
    else:
        columns = matrix if axes == (0,) else matrix.T if axes else matrix.ravel()[None]
    shares = np.reshape(q, (-1, 1)) / statistic.largest_q
    method = "mean" if statistic.is_mean_of_middle else method
    result = _of_columns(columns, shares, method, skips_nan, dtype)
    return Matrix(result.reshape(shape).node, shape, labels)


def _of_columns(
    columns: Matrix, shares: Any, method: str, skips_nan: bool, dtype: np.dtype[Any]
) -> Matrix:
    """A row for each share, by NumPy's own arithmetic."""
    ordered, may_have_nan = sort(columns, axis=0), columns.dtype.kind == "f"
    last: Any = len(columns) - 1
    if skips_nan and may_have_nan:
        last = np.maximum(last - isnan(columns).sum(axis=0, keepdims=True), 0)
    places = last * shares

    def at(*ranks: Any) -> list[Matrix]:
        """In one selection, which a long axis makes in one search."""
        rows = np.concat(ranks).astype(np.intp)
        is_lazy = isinstance(rows, Matrix)
        values = take_along_axis(ordered, rows, 0) if is_lazy else ordered[rows.ravel()]
        return split(values.astype(dtype), len(ranks))

    if method in _PICKS or dtype.kind != "f":
        (result,) = at(_PICKS.get(method, np.floor)(places))
    elif method == "mean":
        is_odd, wide = np.floor(places) == places, np.promote_types(dtype, np.float32)
        low, high = at(np.floor(places), np.ceil(places))
        result = where(is_odd, low, ((low.astype(wide) + high) / 2).astype(dtype))
    else:
        below = np.floor(places)
        low, high = at(below, np.minimum(below + 1, last))
        way = (places - below) if method == "linear" else (places > below) / 2
        span, rest = high - low, (1 - way).astype(dtype)
        result = where(way < 0.5, low + span * way.astype(dtype), high - span * rest)
    return where(isnan(ordered[-1]), np.nan, result) if may_have_nan and not skips_nan else result
