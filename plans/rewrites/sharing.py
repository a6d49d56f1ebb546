"""Rewrites that see a matrix and its transpose as one."""

from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression, transform
from cumulon.plans.operators.products import (
    Gram,
    is_free_product,
    is_symmetric_product,
    matmul_with_flags,
)
from cumulon.plans.operators.tilewise import transpose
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


def halve_symmetric_products(roots: Sequence[Expression]) -> Rewritten:
    """X.T @ X equals its transpose, so only one triangle is computed."""
    notes = []

    def halve(_: Expression, expr: Expression) -> Expression:
        if not is_symmetric_product(expr):
            return expr
        if expr.shape[0] > 1:
            notes.append(f"{expr.origin}: computed one triangle of a symmetric product")
        return Expression(
            Gram(matmul_with_flags(expr.op)), expr.inputs[1:], expr.shape, expr.dtype, expr.origin
        )

    return Rewritten(transform(roots, halve), notes)
