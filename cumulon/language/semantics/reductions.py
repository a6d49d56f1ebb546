"""NumPy's reductions, on a node and the shape that its user sees."""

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
    node, shape = matrix
    axes = reduced_axes(axis, len(shape), origin)
    try:
        # NumPy, run on one element or none, gives its own dtype and its own complaints.
        sample = np.zeros([min(length, 1) for length in shape], node.dtype)
        dtype = getattr(np, name)(sample, axis=axis, **options).dtype
    except (ValueError, TypeError) as error:
        raise from_numpy(error, origin) from None
    own = [at + 2 - len(shape) for at in axes]
    if name.startswith("arg") and len(own) == 2 and 1 not in node.shape:
        node = _flat_position(name, node, origin)
    else:
        # The short axis first, so that both fit into one job.
        own = sorted((at for at in own if node.shape[at] != 1), key=lambda at: node.shape[at])
        for at in own:
            node = _along(at, name, node, dtype, origin)
        if not own:
            node = _single(name, node, dtype, origin)
    kept = [1 if at in axes else n for at, n in enumerate(shape) if keepdims or at not in axes]
    return reshape(node, shape, tuple(kept), origin)


def _along(axis: int, name: str, node: Expression, dtype: np.dtype[Any], origin: str) -> Expression:
    if axis == 0:
        return reduce(name, node, dtype, origin)
    return transpose(reduce(name, transpose(node), dtype, origin))


def _single(name: str, node: Expression, dtype: np.dtype[Any], origin: str) -> Expression:
    """Each value is reduced on its own."""
    if name.startswith("arg"):
        return Expression(Full(0), (), node.shape, dtype, origin)
    return cast(node, dtype, origin)


def _flat_position(name: str, node: Expression, origin: str) -> Expression:
    rows, columns = node.shape
    index = np.dtype(np.intp)
    row = reduce(name, _along(1, name[3:], node, node.dtype, origin), index, origin)
    is_row = ufunc(
        "equal", [transpose(Expression(Arange(0, 1), (), (1, rows), index, origin)), row], origin
    )
    only_there = ufunc("where", [is_row, _along(1, name, node, index, origin), 0], origin)
    column = reduce("sum", only_there, index, origin)
    return ufunc("add", [ufunc("multiply", [row, columns], origin), column], origin)
