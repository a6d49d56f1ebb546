"""Where lazy matrices come from."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cumulon.language.matrix import Matrix, as_dtype
from cumulon.language.origins import user_line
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

MAX_LENGTH = 2**31 - 1


def placeholder(
    shape: ShapeLike, density: float = 1.0, dtype: DTypeLike = float, name: str | None = None
) -> Matrix:
    """A matrix without data. A program over it can be explained and planned, but not run."""
    density = real_number(f"{user_line()}: density", density, 0, 1)
    leaf = Input(None if name is None else str(name), None, density if density < 1 else None)
    return Matrix.from_leaf(leaf, as_shape(shape), as_dtype(dtype))


def full(shape: ShapeLike, fill_value: Any, dtype: DTypeLike | None = None) -> Matrix:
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
    return full(shape, 0, as_dtype(dtype))


def ones(shape: ShapeLike, dtype: DTypeLike = float) -> Matrix:
    return full(shape, 1, as_dtype(dtype))


def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Matrix:
    diagonal = whole_number(f"{user_line()}: k", k, -MAX_LENGTH, MAX_LENGTH)
    return Matrix.from_leaf(Eye(diagonal), as_shape((N, N if M is None else M)), as_dtype(dtype))


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Matrix:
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
    given: Any = shape.tolist() if isinstance(shape, np.ndarray) else shape
    lengths = tuple(
        whole_number(f"{origin}: a length in shape {shape}", length, 0, MAX_LENGTH)
        for length in (given if isinstance(given, Iterable) else [given])
    )
    check_supported(f"{origin}: shape {lengths}", lengths, np.dtype(float))
    return lengths
