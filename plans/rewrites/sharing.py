"""Rewrites that see a matrix and its transpose as one."""

from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression, transform
from cumulon.plans.operators.products import Gram, is_free_product, is_symmetric_product, moved
from cumulon.plans.operators.tilewise import transpose
from cumulon.plans.rewrites.common import Rewritten, either_way, signed_numbers


def share_transposed_products(roots: Sequence[Expression]) -> list[Expression]:
    """B.T @ A.T = (A @ B).T, so one of the two is enough."""
    numbers: dict[Expression, int] = {}
    first: dict[object, Expression] = {}

    def share(_: Expression, node: Expression) -> Expression:
        if not is_free_product(node):
            return node
        known = first.setdefault(
            (either_way(signed_numbers(node.inputs, numbers)), node.dtype, node.op), node
        )
        return node if known == node else transpose(known)

    return transform(roots, share)


def halve_symmetric_products(roots: Sequence[Expression]) -> Rewritten:
    """X.T @ X equals its transpose, so only one triangle is computed."""
    notes = []

    def halve(_: Expression, node: Expression) -> Expression:
        if not is_symmetric_product(node):
            return node
        if node.shape[0] > 1:
            notes.append(f"{node.origin}: computed one triangle of a symmetric product")
        return Expression(
            Gram(moved(node.op)), node.inputs[1:], node.shape, node.dtype, node.origin
        )

    return Rewritten(transform(roots, halve), notes)
