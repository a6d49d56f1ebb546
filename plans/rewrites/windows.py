"""Computes only the rows that an iteration's window takes: f(X)[window] = f(X[window])."""

import math
from collections.abc import Sequence
from functools import cache

from cumulon.plans.ir.expression import Expression, all_expressions, transform
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.iterations import Window
from cumulon.plans.operators.products import is_free_product, matmul
from cumulon.plans.operators.tilewise import TileWise, Transpose, transpose
from cumulon.plans.rewrites.common import Rewritten

MAX_STEPS = 32


def compute_only_windows(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    """Where that is less work over all iterations, or the whole is not worth storing."""
    notes = []

    def narrow(_: Expression, expr: Expression) -> Expression:
        if not isinstance(expr.op, Window):
            return expr
        if (narrowed := _narrowed(expr.op, expr, thresholds)) != expr:
            notes.append(f"{expr.origin}: computed only the rows of each batch")
        return narrowed

    if not any(isinstance(expr.op, Window) for expr in all_expressions(roots)):
        return Rewritten(list(roots))
    return Rewritten(transform(roots, narrow), notes)


def _narrowed(window: Window, taken: Expression, thresholds: Thresholds) -> Expression:
    whole = taken.inputs[0]
    oversized = _oversized(whole, thresholds)

    @cache
    def rows_of(expr: Expression, axis: int, steps: int) -> Expression:
        if isinstance(expr.op, Transpose):
            return transpose(rows_of(expr.inputs[0], 1 - axis, steps))
        runs = math.prod(loop.expected_iter for loop in max(window.loops, expr.scope, key=len))
        pays = runs * window.size < expr.runs * whole.shape[0] or expr in oversized
        if pays and steps < MAX_STEPS and isinstance(expr.op, TileWise):
            operands = [
                rows_of(each, axis, steps + 1) if each.shape[axis] == expr.shape[axis] else each
                for each in expr.inputs
            ]
            return expr.op.of(operands, expr.origin)
        if pays and steps < MAX_STEPS and is_free_product(expr):
            operands = list(expr.inputs)
            operands[axis] = rows_of(operands[axis], axis, steps + 1)
            return matmul(operands[0], operands[1], expr.origin, expr.dtype)
        return window.of(expr, taken.origin, axis)

    return rows_of(whole, 0, 0)


def _oversized(root: Expression, thresholds: Thresholds) -> set[Expression]:
    """Those that are far larger than what they are made from, such as a sparse matrix less its
    mean."""
    made_from: dict[Expression, float] = {}
    for expr in all_expressions([root]):
        is_step = isinstance(expr.op, TileWise | Transpose)
        least = thresholds.oversized_bytes if is_step else thresholds.oversized_expensive_bytes
        if (is_step or is_free_product(expr)) and expr.nbytes > least:
            nbytes = sum(made_from.get(operand, operand.nbytes) for operand in expr.inputs)
            if expr.nbytes > thresholds.oversized_ratio * nbytes:
                made_from[expr] = nbytes
    return set(made_from)
