"""Rewrites of the expression graph. None changes a shape or a dtype, or an integer's value."""

from collections.abc import Callable, Sequence
from functools import partial

from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.rewrites.common import Rewritten
from cumulon.plans.rewrites.distributing import distribute_products
from cumulon.plans.rewrites.ordering import expand_powers, order_products
from cumulon.plans.rewrites.panels import cut_into_panels
from cumulon.plans.rewrites.parts import in_order_of_parts
from cumulon.plans.rewrites.pushdown import compute_at_masks, select_before_computing
from cumulon.plans.rewrites.rolling import roll_up_repeats
from cumulon.plans.rewrites.semirings import reduce_along_edges, store_edges_by_source
from cumulon.plans.rewrites.sharing import halve_symmetric_products, share_transposed_products
from cumulon.plans.rewrites.sorts import lower_sorts
from cumulon.plans.rewrites.sparse_masks import mask_sparse_products
from cumulon.plans.rewrites.sparse_sums import count_absent_entries
from cumulon.plans.rewrites.traces import cut_diagonal_chains
from cumulon.plans.rewrites.triangles import use_triangles
from cumulon.plans.rewrites.windows import compute_only_windows

Step = Callable[[list[Expression]], Rewritten]


def rewrite(written: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    optimise = partial(_optimise, thresholds=thresholds)
    return _in_turn(
        written,
        *_first_steps(thresholds),
        partial(use_triangles, thresholds=thresholds),
        partial(roll_up_repeats, thresholds=thresholds, optimise=optimise),
        optimise,
        partial(store_edges_by_source, thresholds=thresholds),
        partial(cut_into_panels, thresholds=thresholds),
    )


def expand(written: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    """Only what it takes to run a program as it is written."""
    return _in_turn(
        written,
        *_first_steps(thresholds),
        lambda roots: Rewritten(cut_into_panels(expand_powers(roots), thresholds).roots),
    )


def _first_steps(thresholds: Thresholds) -> list[Step]:
    """No program can run without these."""
    return [in_order_of_parts, partial(lower_sorts, thresholds=thresholds)]


def _optimise(written: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    ordered, first_notes = _in_turn(
        written,
        partial(compute_only_windows, thresholds=thresholds),
        lambda narrowed: order_products(share_transposed_products(narrowed)),
    )
    roots, notes = _in_turn(
        ordered,
        cut_diagonal_chains,
        select_before_computing,
        partial(distribute_products, thresholds=thresholds),
        # The steps above leave new chains.
        lambda changed: Rewritten(ordered) if changed == ordered else order_products(changed),
        partial(reduce_along_edges, thresholds=thresholds),
        partial(count_absent_entries, thresholds=thresholds),
        partial(compute_at_masks, thresholds=thresholds),
        partial(mask_sparse_products, thresholds=thresholds),
        partial(halve_symmetric_products, thresholds=thresholds),
    )
    return Rewritten(roots, [*first_notes, *notes])


def _in_turn(written: Sequence[Expression], *steps: Step) -> Rewritten:
    roots, notes = list(written), list[str]()
    for step in steps:
        roots, more = step(roots)
        notes += more
    return Rewritten(roots, dict.fromkeys(notes))
