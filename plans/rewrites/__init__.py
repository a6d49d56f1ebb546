"""Rewrites of the expression graph. None changes a shape or a dtype, or an integer's value."""

from collections.abc import Sequence

from cumulon.plans.ir.expression import Expression
from cumulon.plans.rewrites.common import Rewritten
from cumulon.plans.rewrites.counting import count_absent_entries
from cumulon.plans.rewrites.distributing import distribute_products
from cumulon.plans.rewrites.ordering import order_products
from cumulon.plans.rewrites.restricting import compute_at_masks, select_before_computing
from cumulon.plans.rewrites.sharing import halve_symmetric_products, share_transposed_products
from cumulon.plans.rewrites.traces import cut_diagonal_chains


def rewrite(written: Sequence[Expression]) -> Rewritten:
    ordered, first_notes = order_products(share_transposed_products(written))
    roots, notes = ordered, list(first_notes)
    for step in (
        cut_diagonal_chains,
        select_before_computing,
        distribute_products,
        # The steps above leave new chains.
        lambda changed: Rewritten(ordered) if changed == ordered else order_products(changed),
        count_absent_entries,
        compute_at_masks,
        halve_symmetric_products,
    ):
        roots, more = step(roots)
        notes += more
    return Rewritten(roots, dict.fromkeys(notes))
