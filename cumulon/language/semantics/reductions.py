"""NumPy's reductions, on an expression and the shape that its user sees."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cumulon.language.semantics.indexing import Shaped, reshape
from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Arange, Full
from cumulon.plans.operators.reductions import reduce
from cumulon.plans.operators.tilewise import cast, transpose, ufunc
from cumulon.tiles.errors import BadAxisError, from_numpy

Axes = int | tuple[int, ...] | None


def reduced_axes(axis: Axes, ndim: int, origin: str) -> tuple[int, ...]:
    try:
        return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)
    except np.exceptions.AxisError as error:
        raise BadAxisError(f"{origin}: {error}") from None
    except (ValueError, TypeError) as error:
        raise from_numpy(error, origin) from None


def reduce_axes(
    name: str, matrix: Shaped, axis: Axes, keepdims: bool, origin: str, **options: Any
) -> Shaped:
    expr, shape = matrix
    axes = reduced_axes(axis, len(shape), origin)
    try:
        # NumPy, run on one element or none, gives its own dtype and its own errors.
        sample = np.zeros([min(length, 1) for length in shape], expr.dtype)
        dtype = getattr(np, name)(sample, axis=axis, **options).dtype
    except (ValueError, TypeError) as error:
        raise from_numpy(error, origin) from None
    own = [at + 2 - len(shape) for at in axes]
    if name.startswith("arg") and len(own) == 2 and 1 not in expr.shape:
        expr = _flat_position(name, expr, origin)
    else:
        # The short axis first, so that both fit into one job.
        own = sorted((at for at in own if expr.shape[at] != 1), key=lambda at: expr.shape[at])
        for at in own:
            expr = _along(at, name, expr, dtype, origin)
        if not own:
            expr = _single(name, expr, dtype, origin)
    kept = [1 if at in axes else n for at, n in enumerate(shape) if keepdims or at not in axes]
    return reshape(expr, shape, tuple(kept), origin)


def _along(axis: int, name: str, expr: Expression, dtype: np.dtype[Any], origin: str) -> Expression:
    if axis == 0:
        return reduce(name, expr, dtype, origin)
    return transpose(reduce(name, transpose(expr), dtype, origin))


def _single(name: str, expr: Expression, dtype: np.dtype[Any], origin: str) -> Expression:
    """Each value is reduced on its own."""
    if name.startswith("arg"):
        return Expression(Full(0), (), expr.shape, dtype, origin)
    return cast(expr, dtype, origin)


def _flat_position(name: str, expr: Expression, origin: str) -> Expression:
    rows, columns = expr.shape
    index = np.dtype(np.intp)
    row = reduce(name, _along(1, name[3:], expr, expr.dtype, origin), index, origin)
    is_row = ufunc(
        "equal", [transpose(Expression(Arange(0, 1), (), (1, rows), index, origin)), row], origin
    )
    only_there = ufunc("where", [is_row, _along(1, name, expr, index, origin), 0], origin)
    column = reduce("sum", only_there, index, origin)
    return ufunc("add", [ufunc("multiply", [row, columns], origin), column], origin)
