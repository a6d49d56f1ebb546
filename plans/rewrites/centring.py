"""Makes a centred sparse matrix safe to distribute on both sides of a product.

(X - mean).T @ (X - mean) opens into X.T @ X less terms that are as large. For a column of
timestamps they cancel to nothing but rounding error. Yet a column can lie far from zero, against
its spread, only if it has no absent entry, and such a column can be centred in place.
"""

import numpy as np

from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.products import is_free_product
from cumulon.plans.operators.reductions import reduce
from cumulon.plans.operators.tilewise import Transpose, Ufunc, transpose, ufunc, untransposed
from cumulon.plans.rewrites.common import is_mostly_zeros

MAX_DEPTH = 6


def with_full_lines_centred(expr: Expression, depth: int = 0) -> Expression | None:
    """The same matrix, with the offset of each full column or row moved into the sparse term.
    None if it takes from a sparse matrix something that cannot be moved so."""
    if depth == MAX_DEPTH or expr.is_sparse or not isinstance(expr.op, Ufunc | Transpose):
        return expr
    if isinstance(expr.op, Ufunc) and expr.op.name in ("add", "subtract") and expr.inputs[1:]:
        for order in (1, -1):
            matrix, other = expr.inputs[::order]
            if matrix.shape == expr.shape and is_mostly_zeros(matrix):
                offset = _as_broadcast(other)
                return offset and _split(expr, expr.op.name, matrix, offset, order)
    operands = []
    for operand in expr.inputs:
        safe = operand if 1 in operand.shape else with_full_lines_centred(operand, depth + 1)
        if safe is None:
            return None
        operands.append(safe)
    return expr.with_inputs(operands)


def _as_broadcast(expr: Expression) -> Expression | None:
    """The row or column that a matrix repeats, as ones((n, 1)) @ row does."""
    if 1 in expr.shape:
        return expr
    if isinstance(expr.op, Transpose):
        found = _as_broadcast(expr.inputs[0])
        return found and transpose(found)
    if is_free_product(expr) or expr.op == Ufunc("multiply", (None, None)):
        for ones, vector in (expr.inputs, expr.inputs[::-1]):
            if (
                untransposed(ones).op == Full(1)
                and 1 in vector.shape
                and vector.dtype == expr.dtype
            ):
                is_outer = expr.inputs[0].shape[1] == 1 or not is_free_product(expr)
                return vector if is_outer else None
    return None


def _split(
    expr: Expression, name: str, matrix: Expression, offset: Expression, order: int
) -> Expression:
    origin, zero = expr.origin, offset.dtype.type(0)
    if offset.shape[0] == 1:
        is_full = reduce("all", matrix, np.dtype(bool), origin)
    else:
        is_full = transpose(reduce("all", transpose(matrix), np.dtype(bool), origin))
    inside = ufunc("where", [is_full, offset, zero], origin)
    outside = ufunc("where", [is_full, zero, offset], origin)
    shifted = ufunc(name, [matrix, inside][::order], origin)
    centred = ufunc("where", [matrix, shifted, expr.dtype.type(0)], origin)
    return ufunc("add" if order == -1 else name, [centred, outside], origin)
