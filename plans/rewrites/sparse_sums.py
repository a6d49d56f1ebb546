"""The rewrite that sums a function of a sparse matrix without visiting its absent entries.

Down one column of (X - mean) ** 2, every absent entry of X gives the same value. So the sum is
that over X's entries, plus that value times the count of the others. Nothing cancels.
"""

from collections.abc import Sequence

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, transform
from cumulon.plans.ir.leaves import Full
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.reductions import is_sum, reduce
from cumulon.plans.operators.tilewise import (
    TileWise,
    Transpose,
    Ufunc,
    cast,
    transpose,
    ufunc,
    untransposed,
)
from cumulon.plans.rewrites.common import Rewritten, is_mostly_zeros
from cumulon.tiles.kernels.integers import DIVISIONS

MAX_DEPTH = 6


def count_absent_entries(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    notes, min_elements = [], thresholds.min_sparse_sum_elements

    def count(_: Expression, expr: Expression) -> Expression:
        if not is_sum(expr) or expr.dtype.kind == "b":
            return expr
        found = _sum_by_counting(expr.inputs[0], expr, min_elements)
        inner = untransposed(expr.inputs[0])
        if not found and expr.shape == (1, 1) and is_sum(inner) and inner.dtype == expr.dtype:
            # A sum of everything may take the other axis first.
            found = _sum_by_counting(transpose(inner.inputs[0]), expr, min_elements)
            found = found and reduce("sum", transpose(found), expr.dtype, expr.origin)
        if found:
            notes.append(f"{expr.origin}: counted a sparse matrix's absent entries into a sum")
        return found or expr

    return Rewritten(transform(roots, count), notes)


def _sum_by_counting(summand: Expression, like: Expression, min_elements: int) -> Expression | None:
    rows, columns = summand.shape
    if summand.is_sparse or rows < 2 or rows * columns < min_elements:
        return None
    found: set[Expression] = set()
    at_zero = _at_zero(summand, summand.shape, found, 0)
    if at_zero is None or len(found) != 1:
        return None
    (matrix,), dtype, origin = found, like.dtype, like.origin
    if _may_fail_at_zero(at_zero):
        # A full column has no zero, so one of its entries stands in.
        is_full = reduce("all", matrix, np.dtype(bool), origin)
        entry = reduce("max", matrix, matrix.dtype, origin)
        row = ufunc("where", [is_full, entry, matrix.dtype.type(0)], origin)
        (at_zero,) = transform([at_zero], lambda old, new: row if old == _zeros(matrix) else new)
    at_entries = ufunc("where", [matrix, summand, summand.dtype.type(0)], origin)
    present = reduce("sum", ufunc("not_equal", [matrix, 0], origin), np.dtype(int), origin)
    absent = ufunc("subtract", [rows, present], origin)
    rest = ufunc("multiply", [cast(part, dtype, origin) for part in (absent, at_zero)], origin)
    # A full column has no absent entry, whose value might be infinite.
    rest = ufunc("where", [absent, rest, dtype.type(0)], origin)
    return ufunc("add", [reduce("sum", at_entries, dtype, origin), rest], origin)


def _zeros(matrix: Expression) -> Expression:
    return Expression(Full(0), (), (1, matrix.shape[1]), matrix.dtype, matrix.origin)


def _may_fail_at_zero(row: Expression) -> bool:
    """As 10 // S or an unsigned S - 1 does. Other arithmetic has room in int64."""
    changed: set[Expression] = set()
    for expr in all_expressions([row]):
        if expr.op == Full(0) or not changed.isdisjoint(expr.inputs):
            changed.add(expr)
    return any(
        expr.dtype != np.int64 or not isinstance(expr.op, Ufunc) or expr.op.name in DIVISIONS
        for expr in changed
        if expr.dtype.kind in "iu" and isinstance(expr.op, TileWise)
    )


def _at_zero(
    expr: Expression, shape: tuple[int, int], found: set[Expression], depth: int
) -> Expression | None:
    """One row of `expr` if its sparse operands, which go into `found`, were zero."""
    if expr.shape[0] == 1:
        return expr
    if expr.shape == shape and is_mostly_zeros(expr):
        found.add(expr)
        return _zeros(expr)
    base = untransposed(expr)
    if depth == MAX_DEPTH or expr.is_sparse or not isinstance(base.op, TileWise):
        return None
    operands = []
    for operand in map(transpose, base.inputs) if isinstance(expr.op, Transpose) else base.inputs:
        if (row := _at_zero(operand, shape, found, depth + 1)) is None:
            return None
        operands.append(row)
    return base.op.of(operands, base.origin)
