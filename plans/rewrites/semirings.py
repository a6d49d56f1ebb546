"""Rewrites that make semiring products, and that lay their graphs out for small frontiers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, transform
from cumulon.plans.ir.leaves import Full
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.graphs.frontiers import NextFrontier
from cumulon.plans.operators.graphs.semirings import SemiringProduct
from cumulon.plans.operators.reductions import REDUCTIONS, Fold, reduce
from cumulon.plans.operators.tilewise import (
    Cast,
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
from cumulon.tiles.kernels.reductions import identity_of
from cumulon.tiles.sparse import can_be_sparse

MAX_DEPTH = 4
_NEGATIONS = Ufunc("equal", (None, 0)), Ufunc("logical_not", (None,))


def reduce_along_edges(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    """where(A > 0, A + d, c).min(axis=1) is a min-plus product, joined with c in the rows that
    have a gap. Likewise for a maximum, and for A * d, d or A in place of A + d."""
    notes = []

    def rewritten(_: Expression, expr: Expression) -> Expression:
        if expr.op not in (Fold("min"), Fold("max")) or not can_be_sparse(expr.dtype):
            return expr
        found = _as_product(expr, thresholds)
        inner = untransposed(expr.inputs[0])
        if not found and expr.shape == (1, 1) and inner.op == expr.op:
            # The extreme of everything may take the other axis first.
            other = reduce(
                expr.op.signature(), transpose(inner.inputs[0]), inner.dtype, inner.origin
            )
            found = _as_product(other, thresholds)
            found = found and expr.with_inputs([transpose(found)])
        if found:
            notes.append(f"{expr.origin}: reduced over a sparse mask's entries, as a product")
        return found or expr

    return Rewritten(transform(roots, rewritten), notes)


def _as_product(fold: Expression, thresholds: Thresholds) -> Expression | None:
    """Every matrix here is turned as the fold's operand is: the fold goes down the columns."""
    assert isinstance(fold.op, Fold)
    (choice,), dtype, origin = fold.inputs, fold.dtype, fold.origin
    if min(choice.shape) < 2 or math.prod(choice.shape) < thresholds.min_semiring_elements:
        return None
    if _name(choice) != "where" or not isinstance(_arguments(choice)[0], Expression):
        return None
    mask, values, fill = _arguments(choice)
    op = untransposed(mask).op
    if op in _NEGATIONS or (op == Ufunc("invert", (None,)) and mask.dtype.kind == "b"):
        (mask,), values, fill = _operands(mask), fill, values
    is_masked = mask.shape == choice.shape and is_mostly_zeros(mask)
    if not is_masked or (isinstance(fill, Expression) and fill.shape[0] > 1):
        return None
    if not isinstance(values, Expression) or not (terms := _terms(values, mask, dtype)):
        return None
    combine, vector, weights = terms
    name = REDUCTIONS[fold.op.name].__name__
    edges = _pattern(mask) if weights is None else cast(_at_mask(mask, weights), dtype, origin)
    # NumPy makes NaN of infinity times zero, and of opposite infinities.
    may_skip = combine in ("first", "second") or (
        (name, combine, dtype.kind) == ("minimum", "add", "f") and _is_positive(mask, weights)
    )
    op = SemiringProduct(None, name, combine, may_skip)
    product = op.of(transpose(cast(vector, dtype, origin)), edges, origin)
    if not isinstance(fill, Expression) and fill == identity_of(name, dtype):
        return product
    counts = reduce("sum", _pattern(mask), np.dtype(int), origin)
    has_gap = ufunc("less", [counts, mask.shape[0]], origin)
    return ufunc("where", [has_gap, ufunc(name, [product, fill], origin), product], origin)


def _terms(
    values: Expression, mask: Expression, dtype: np.dtype[Any]
) -> tuple[str, Expression, Expression | None] | None:
    """How the values combine a column with a sparse matrix, and these two."""
    column_shape = mask.shape[0], 1

    def is_column(expr: Any) -> bool:
        if not isinstance(expr, Expression) or expr.shape != column_shape or expr.is_sparse:
            return False
        # `where` ignores a division by zero in an element that it does not take.
        return expr.dtype.kind == "f" or _name(expr) not in DIVISIONS

    if is_column(values):
        return "first", values, None
    if _lies_within(mask, values):
        return "second", Expression(Full(0), (), column_shape, dtype, values.origin), values
    if _name(values) in ("add", "multiply") and values.dtype == dtype and dtype.kind != "b":
        for column, weights in (_arguments(values), _arguments(values)[::-1]):
            if is_column(column) and _lies_within(mask, weights):
                return _name(values), column, weights
    return None


def _lies_within(mask: Expression, matrix: Any, depth: int = 0) -> bool:
    """Whether the mask is sure to be zero wherever the matrix is."""
    if mask == matrix:
        return True
    base = untransposed(mask)
    if depth == MAX_DEPTH or not isinstance(base.op, TileWise) or base.op.zeros_may_turn_nan:
        return False
    inside = [o.shape == mask.shape and _lies_within(o, matrix, depth + 1) for o in _operands(mask)]
    return any(all(inside[at] for at in group) for group in base.op.zero_sets(base.inputs))


def _is_positive(mask: Expression, weights: Expression | None) -> bool:
    """Whether the mask is `weights > 0`."""
    return untransposed(mask).op == Ufunc("greater", (None, 0)) and _operands(mask) == [weights]


def _pattern(mask: Expression) -> Expression:
    """Without stored zeros."""
    if isinstance(mask.op, Transpose):
        return transpose(_pattern(mask.inputs[0]))
    is_test = isinstance(mask.op, Ufunc) and mask.dtype.kind == "b"
    return mask if is_test else ufunc("not_equal", [mask, 0], mask.origin)


def _at_mask(mask: Expression, weights: Expression) -> Expression:
    if isinstance(mask.op, Transpose):
        return transpose(_at_mask(transpose(mask), transpose(weights)))
    return ufunc("where", [mask, weights, weights.dtype.type(0)], mask.origin)


def _name(expr: Expression) -> str:
    op = untransposed(expr).op
    return op.name if type(op) is Ufunc else ""


def _operands(step: Expression) -> list[Expression]:
    """Of an element-wise step, or turned if it is the transpose of one."""
    is_turned = isinstance(step.op, Transpose)
    return [transpose(each) if is_turned else each for each in untransposed(step).inputs]


def _arguments(step: Expression) -> list[Any]:
    op = untransposed(step).op
    assert isinstance(op, Ufunc)
    return op.arguments(_operands(step))


def store_edges_by_source(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    """A tile is stored by rows, so `d @ A` can visit just the rows of a frontier, and `A @ d`
    cannot. For a long loop it pays to store the transpose of A once."""
    notes = []

    def rewritten(_: Expression, expr: Expression) -> Expression:
        op = expr.op
        is_of_vector = isinstance(op, SemiringProduct) and not op.is_sparse and op.skips_identity
        if not (is_of_vector or isinstance(op, NextFrontier)):
            return expr
        *others, last = expr.inputs
        is_left = is_of_vector and others[0].is_sparse
        by_source = transpose(others[0]) if is_left else last
        is_long = expr.runs >= thresholds.min_frontier_iterations * by_source.runs
        if not (by_source.is_sparse and isinstance(by_source.op, Transpose) and is_long):
            return expr
        notes.append(f"{expr.origin}: stored a graph's transpose, for work on the frontier alone")
        # A step that does not change in the loop is stored before it.
        stored = Cast(by_source.dtype.name).of([by_source], expr.origin)
        return expr.with_inputs((transpose(stored), last) if is_left else (*others, stored))

    return Rewritten(transform(roots, rewritten), notes)
