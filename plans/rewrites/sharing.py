"""Rewrites that see a matrix and its transpose as one."""

from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression, all_expressions, post_order, transform
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.ordering.summaries import Summary
from cumulon.plans.operators.products import (
    Gram,
    is_free_product,
    is_symmetric_product,
    matmul_with_flags,
)
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.operators.tilewise import TileWise, Transpose, transpose
from cumulon.plans.rewrites.common import Rewritten, signed_ids, transpose_invariant_key


def share_transposed_products(roots: Sequence[Expression]) -> list[Expression]:
    """B.T @ A.T = (A @ B).T, so one of the two is enough."""
    numbers: dict[Expression, int] = {}
    first: dict[object, Expression] = {}

    def share(_: Expression, expr: Expression) -> Expression:
        if not is_free_product(expr):
            return expr
        known = first.setdefault(
            (transpose_invariant_key(signed_ids(expr.inputs, numbers)), expr.dtype, expr.op), expr
        )
        return expr if known == expr else transpose(known)

    return transform(roots, share)


def halve_symmetric_products(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    """X.T @ X equals its transpose, so only one triangle is computed, if it can be stored."""
    notes, streamed = [], _streamed(roots)

    def halve(old: Expression, expr: Expression) -> Expression:
        if not is_symmetric_product(expr):
            return expr
        operand_bytes = thresholds.oversized_ratio * 2 * expr.inputs[0].nbytes
        if old in streamed and expr.nbytes > max(
            thresholds.oversized_expensive_bytes, operand_bytes
        ):
            return expr
        if expr.shape[0] > 1:
            notes.append(f"{expr.origin}: computed one triangle of a symmetric product")
        return Expression(
            Gram(matmul_with_flags(expr.op)), expr.inputs[1:], expr.shape, expr.dtype, expr.origin
        )

    return Rewritten(transform(roots, halve), notes)


def _streamed(roots: Sequence[Expression]) -> set[Expression]:
    """What a top-k or the like takes tile by tile, with only element-wise steps between."""
    readers = (expr for expr in all_expressions(roots) if isinstance(expr.op, Summary | Sparsify))
    ends = [reader.inputs[0] for reader in readers]
    return {*post_order(ends, lambda e: e.inputs if isinstance(e.op, TileWise | Transpose) else ())}
