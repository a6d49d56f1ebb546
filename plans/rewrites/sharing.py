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
from cumulon.plans.rewrites.common import (
    Rewritten,
    expression_flops,
    signed_ids,
    transpose_invariant_key,
)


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
    notes, streamed = [], streamed_expressions(roots)

    def halve(old: Expression, expr: Expression) -> Expression:
        if not is_symmetric_product(expr) or (old in streamed and _is_oversized(expr, thresholds)):
            return expr
        if expr.shape[0] > 1:
            notes.append(f"{expr.origin}: computed one triangle of a symmetric product")
        return Expression(
            Gram(matmul_with_flags(expr.op)), expr.inputs[1:], expr.shape, expr.dtype, expr.origin
        )

    return Rewritten(transform(roots, halve), notes)


def streamed_expressions(roots: Sequence[Expression]) -> set[Expression]:
    """What a top-k or the like takes tile by tile, with only element-wise steps between."""
    readers = (expr for expr in all_expressions(roots) if isinstance(expr.op, Summary | Sparsify))
    return _fused_into([reader.inputs[0] for reader in readers])


def second_triangle_flops(streamed: Expression, thresholds: Thresholds) -> float:
    """What `expression_flops` leaves out for the symmetric products that will not be halved."""
    return sum(
        expr.op.flops(expr.inputs, expr) * expr.runs - expression_flops(expr)
        for expr in _fused_into([streamed])
        if is_symmetric_product(expr) and _is_oversized(expr, thresholds)
    )


def _fused_into(ends: Sequence[Expression]) -> set[Expression]:
    return {*post_order(ends, lambda e: e.inputs if isinstance(e.op, TileWise | Transpose) else ())}


def _is_oversized(product: Expression, thresholds: Thresholds) -> bool:
    operand_bytes = thresholds.oversized_ratio * 2 * product.inputs[0].nbytes
    return product.nbytes > max(thresholds.oversized_expensive_bytes, operand_bytes)
