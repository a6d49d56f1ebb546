"""M * (A @ B), all sparse, needs the product only where M has entries."""

import math
from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression, Operator, count_uses, entries, transform
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.graphs.semirings import MaskedSemiringProduct, SemiringProduct
from cumulon.plans.operators.products import MaskedSparseProduct, is_divisible
from cumulon.plans.operators.tilewise import Ufunc
from cumulon.plans.rewrites.common import Rewritten, is_mostly_zeros

_PLACES = {Ufunc("multiply", (None, None)): (0, 1), Ufunc("where", (None, None, 0)): (1,)}
"""The operands that count only where the other one has entries."""


def mask_sparse_products(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    uses, notes = count_uses(roots), []

    def masked(written: Expression, expr: Expression) -> Expression:
        for at in _PLACES.get(expr.op, ()) if isinstance(expr.op, Ufunc) else ():
            mask, product = expr.inputs[1 - at], expr.inputs[at]
            if uses[written.inputs[at]] == 1 and _pays(mask, product, thresholds):
                notes.append(
                    f"{product.origin}: computed a product only at a sparse mask's entries"
                )
                operands = mask, *product.inputs
                op: Operator = MaskedSparseProduct()
                if isinstance(product.op, SemiringProduct):
                    op = MaskedSemiringProduct(ring=product.op.ring)
                part = Expression(op, operands, *product.form, product.origin)
                return expr.with_inputs((mask, part) if at else (part, mask))
        return expr

    return Rewritten(transform(roots, masked), notes)


def _pays(mask: Expression, product: Expression, thresholds: Thresholds) -> bool:
    """A product's expected entries cannot show a hub, which fills it. So it is enough that the mask
    is no larger than what the whole product reads and writes."""
    if not (is_divisible(product) and all(map(is_mostly_zeros, (mask, *product.inputs)))):
        return False
    return (
        product.dtype.kind != "b"
        and mask.shape == product.shape
        and mask.runs <= product.runs
        and math.prod(mask.shape) >= thresholds.min_masked_sparse_elements
        and entries(mask) <= sum(map(entries, (product, *product.inputs)))
    )
