"""Where lazy matrices come from."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.semantics import indexing
from cumulon.language.semantics.arrays import as_dtype
from cumulon.plans.ir.leaves import Arange, Eye, Full, Input
from cumulon.tiles.errors import (
    BadTypeError,
    BadValueError,
    OutOfRangeError,
    from_numpy,
    real_number,
    whole_number,
)
from cumulon.tiles.kernels.integers import require_fit
from cumulon.tiles.sources import check_supported

ShapeLike = int | Iterable[int]

MAX_LENGTH = indexing.MAX_LENGTH


def placeholder(
    shape: ShapeLike, density: float = 1.0, dtype: DTypeLike = float, name: str | None = None
) -> Matrix:
    """A matrix without data. A program over it can be explained and planned, but not run.

    Parameters
    ----------
    shape : int or tuple of int
        At most two lengths.
    density : float
        The share of entries that are not zero. Below 1, the matrix is sparse.
    dtype : dtype
        The type of the elements.
    name : str, optional
        What reports call it.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.placeholder((10**6, 10**6), density=0.001)
    cumulon.Matrix(shape=(1000000, 1000000), dtype=float64, density=0.001)
    """
    density = real_number(f"{user_line()}: density", density, 0, 1)
    leaf = Input(None if name is None else str(name), None, density if density < 1 else None)
    return Matrix.from_leaf(leaf, as_shape(shape), as_dtype(dtype))


def full(shape: ShapeLike, fill_value: Any, dtype: DTypeLike | None = None) -> Matrix:
    """A matrix with one value everywhere. Each task makes only the tiles that it needs.

    Parameters
    ----------
    shape : int or tuple of int
        At most two lengths.
    fill_value : scalar
        The value.
    dtype : dtype, optional
        By default that of `fill_value`.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.full(3, 7).compute()
    array([7, 7, 7])
    """
    if isinstance(fill_value, Matrix) or np.ndim(fill_value):
        raise BadTypeError(f"{user_line()}: fill_value must be one number")
    try:
        if dtype is not None:
            require_fit(np.asarray(fill_value), np.dtype(dtype))
        value = np.full((), fill_value, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise from_numpy(error, user_line()) from None
    return Matrix.from_leaf(Full(value.item()), as_shape(shape), as_dtype(value.dtype))


def zeros(shape: ShapeLike, dtype: DTypeLike = float) -> Matrix:
    """A dense matrix of zeros.

    Parameters
    ----------
    shape : int or tuple of int
        At most two lengths.
    dtype : dtype
        The type of the elements.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.zeros(3).compute()
    array([0., 0., 0.])
    """
    return full(shape, 0, as_dtype(dtype))


def ones(shape: ShapeLike, dtype: DTypeLike = float) -> Matrix:
    """A matrix of ones.

    Parameters
    ----------
    shape : int or tuple of int
        At most two lengths.
    dtype : dtype
        The type of the elements.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.ones((1, 2), int).compute()
    array([[1, 1]])
    """
    return full(shape, 1, as_dtype(dtype))


def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Matrix:
    """A matrix with ones on a diagonal and zeros elsewhere.

    Parameters
    ----------
    N, M : int
        The numbers of rows and columns. M is N by default.
    k : int
        Which diagonal: 0 is the main one, and positive ones lie above it.
    dtype : dtype
        The type of the elements.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.eye(2, 3, k=1, dtype=int).compute().tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    diagonal = whole_number(f"{user_line()}: k", k, -MAX_LENGTH, MAX_LENGTH)
    return Matrix.from_leaf(Eye(diagonal), as_shape((N, N if M is None else M)), as_dtype(dtype))


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Matrix:
    """A vector of evenly spaced numbers.

    Parameters
    ----------
    start, stop : number
        The first value, and the end, which is left out. One number alone is the end, from 0.
    step : number
        The spacing, which cannot be 0.
    dtype : dtype, optional
        By default int64 if all three are integers, and otherwise float64.

    Returns
    -------
    Matrix

    Examples
    --------
    >>> cm.arange(1, 7, 2).compute()
    array([1, 3, 5])
    """
    origin = user_line()
    if stop is None:
        start, stop = 0, start
    for name, value in {"start": start, "stop": stop, "step": step}.items():
        real_number(f"{origin}: {name}", value)
    if not step:
        raise BadValueError(f"{origin}: the step of arange is zero")
    kind = as_dtype(
        np.result_type(int, *map(np.array, (start, stop, step))) if dtype is None else dtype
    )
    if kind.kind == "b":
        raise BadTypeError(f"{origin}: arange makes numbers, not booleans")
    length = max(0, math.ceil((stop - start) / step))
    # As in NumPy, the step is the difference of the first two values once they are rounded.
    if kind.kind == "f":
        first, second = np.array([start, start + step]).astype(kind).tolist()
    else:
        first, second = int(start), int(start + step)
        ends, limits = (first, first + (length - 1) * (second - first)), np.iinfo(kind)
        if length and not limits.min <= min(ends) <= max(ends) <= limits.max:
            raise OutOfRangeError(f"{origin}: {ends[0]} to {ends[1]} does not fit {kind}")
    return Matrix.from_leaf(Arange(first, second - first), as_shape(length), kind)


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    origin = user_line()
    given: Any = shape.tolist() if isinstance(shape, np.ndarray | Matrix) else shape
    lengths = tuple(
        whole_number(f"{origin}: a length in shape {shape}", length, 0, MAX_LENGTH)
        for length in (given if isinstance(given, Iterable) else [given])
    )
    check_supported(f"{origin}: shape {lengths}", lengths, np.dtype(float))
    return lengths
