"""Rewrites that compute only the part of a matrix that is used: some rows or columns, its
diagonal, or the entries of a sparse mask.

A restriction passes down through element-wise steps and transposes, and ends in a product or at a
matrix that is needed whole.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, all_expressions, fill, post_order, transform
from cumulon.plans.ir.thresholds import Thresholds
from cumulon.plans.operators.graphs.semirings import MaskedSemiringProduct, SemiringProduct
from cumulon.plans.operators.indexed.checks import Position
from cumulon.plans.operators.indexed.picks import PickRows
from cumulon.plans.operators.products import MaskedProduct, is_divisible, is_free_product, matmul
from cumulon.plans.operators.quotients import AtEntriesOrNan, MaskedDivisor
from cumulon.plans.operators.reductions import reduce
from cumulon.plans.operators.selections import Diagonal, Take, diagonal
from cumulon.plans.operators.tilewise import (
    AtEntries,
    Cast,
    TileWise,
    Transpose,
    Ufunc,
    ZeroSets,
    cast,
    transpose,
    ufunc,
    untransposed,
)
from cumulon.plans.rewrites.common import Rewritten, is_mostly_zeros

_ONLY_MASKS = Ufunc("where", (None, None, 0))
_QUOTIENT = Ufunc("divide", (None, None))
MAX_PARTS = 8
"""A matrix that is used in more ways than this is computed whole."""


class _Picked(NamedTuple):
    """The rows that a column of positions names."""

    positions: Expression


class _Part(NamedTuple):
    of: Take | _Picked | Diagonal | Expression
    """Some rows, the diagonal, or the entries of a sparse mask."""
    flipped: bool = False
    """For some rows: it picks columns."""

    def share(self, expr: Expression) -> float:
        if isinstance(self.of, Expression):
            return fill(self.of)
        length = max(expr.shape[self.flipped], 1)
        if isinstance(self.of, _Picked):
            # In a loop, each iteration picks anew from what might be computed once.
            positions = self.of.positions
            return positions.shape[0] / length * max(positions.runs / expr.runs, 1)
        return len(self.of.rows) / length if isinstance(self.of, Take) else 1 / length

    def transposed(self) -> "_Part":
        return self if isinstance(self.of, Diagonal) else _Part(self.of, not self.flipped)


_Item = tuple[Expression, _Part | None]
"""A part of an expression of the original graph, or all of it."""


def select_before_computing(roots: Sequence[Expression]) -> Rewritten:
    """(A @ B)[rows] = A[rows] @ B, and diag(A @ B) = (A * B.T).sum(axis=1)."""

    def wanted(expr: Expression) -> list[_Part | None]:
        if isinstance(expr.op, Take | Diagonal):
            return [_Part(expr.op)]
        # An unchecked position may name no row.
        if isinstance(expr.op, PickRows) and isinstance(untransposed(expr.inputs[1]).op, Position):
            return [_Part(_Picked(expr.inputs[1])), None]
        return [None] * len(expr.inputs)

    # Rows and columns are two selections, which get to the product one at a time.
    once = _Pushdown(roots, wanted, needs_product=True).result()
    if not once.notes:
        return once
    twice = _Pushdown(once.roots, wanted, needs_product=True).result()
    return Rewritten(twice.roots, [*once.notes, *twice.notes])


def compute_at_masks(roots: Sequence[Expression], thresholds: Thresholds) -> Rewritten:
    """M * f(W @ H) needs f(W @ H) only where the sparse M has entries."""

    def wanted(expr: Expression) -> list[_Part | None]:
        groups: ZeroSets = ()
        if isinstance(expr.op, Ufunc) and not expr.op.zeros_may_turn_nan:
            groups = expr.op.zero_sets(expr.inputs)
        if _divides_by_low_rank(expr, thresholds.min_masked_quotient_elements):
            groups = ((0,),)
        places = (group[0] for group in groups if len(group) == 1)
        masks = [expr.inputs[at] for at in places if not _may_discard_fault(expr, at)]
        masks = [m for m in masks if m.shape == expr.shape and is_mostly_zeros(m)]
        part = _Part(min(masks, key=fill)) if masks else None
        return [part if _is_dense_like(operand, expr) else None for operand in expr.inputs]

    masked = _Pushdown(transform(roots, _pattern_as_mask), wanted, needs_product=False).result()
    return Rewritten(transform(masked.roots, _with_undefined_entries), masked.notes)


def _may_discard_fault(expr: Expression, position: int) -> bool:
    """As where(S >= T, S - T, 0) does. Such a branch cannot be a mask, which is needed whole."""
    operand = expr.inputs[position]
    is_branch = isinstance(expr.op, TileWise) and position in expr.op.branches
    is_integer_step = isinstance(operand.op, TileWise) and operand.dtype.kind in "iu"
    has_room = operand.dtype == np.int64 and not isinstance(operand.op, Cast)
    return is_branch and is_integer_step and not has_room


def _divides_by_low_rank(expr: Expression, min_elements: int) -> bool:
    """M / (W @ H), as in PLSA, in real numbers."""
    if expr.op != _QUOTIENT or not expr.is_sparse:
        return False
    divisor = untransposed(expr.inputs[1])
    while (
        isinstance(divisor.op, TileWise) and len(divisor.inputs) == 1 and divisor.dtype.kind == "f"
    ):
        divisor = untransposed(divisor.inputs[0])
    is_large = divisor.shape[0] * divisor.shape[1] >= min_elements
    return is_free_product(divisor) and divisor.dtype.kind == "f" and is_large


def _with_undefined_entries(_: Expression, expr: Expression) -> Expression:
    """Gives a masked quotient its NaN: where an absent entry is divided by zero or NaN."""
    is_quotient = isinstance(expr.op, AtEntries) and expr.op.inner == _QUOTIENT
    if not is_quotient or expr.inputs[0] != expr.inputs[1]:
        return expr
    chain = [expr]
    while isinstance(chain[-1].op, AtEntries | Transpose):
        chain.append(chain[-1].inputs[-1])
    below = chain.pop()
    is_masked = isinstance(below.op, MaskedProduct)
    if is_masked:
        steps = tuple(step.op.inner for step in chain[:0:-1] if isinstance(step.op, AtEntries))
        below = dataclasses.replace(below, op=MaskedDivisor(steps))
    for step in reversed(chain):
        if not isinstance(step.op, AtEntries):
            below = transpose(below)
        elif is_masked:
            op = AtEntriesOrNan(step.op.inner, step.op.sparse)
            below = dataclasses.replace(step, op=op, inputs=(*step.inputs[:-1], below))
        else:
            # The product is there in whole, so the steps can be as well.
            below = step.op.inner.of([*step.inputs[1:-1], below], step.origin)
    return below


def _pattern_as_mask(_: Expression, expr: Expression) -> Expression:
    """(M != 0) * X = where(M == 0, 0, X) = where(M, X, 0), which needs no booleans."""
    if expr.op == Ufunc("where", (None, 0, None)) and expr.dtype == expr.inputs[1].dtype:
        flags, values = expr.inputs
        if flags.op == Ufunc("equal", (None, 0)) and flags.inputs[0].is_sparse:
            return ufunc("where", [flags.inputs[0], values, expr.dtype.type(0)], expr.origin)
    if expr.op == Ufunc("multiply", (None, None)) and expr.is_sparse:
        for flags, values in (expr.inputs, expr.inputs[::-1]):
            is_pattern = flags.op == Ufunc("not_equal", (None, 0)) and flags.inputs[0].is_sparse
            if is_pattern and values.dtype == expr.dtype:
                return ufunc("where", [flags.inputs[0], values, expr.dtype.type(0)], expr.origin)
    return expr


def _is_dense_like(operand: Expression, expr: Expression) -> bool:
    return operand.shape == expr.shape and not operand.is_sparse


class _Pushdown:
    def __init__(
        self,
        roots: Sequence[Expression],
        wanted: Callable[[Expression], list[_Part | None]],
        needs_product: bool,
    ) -> None:
        """`wanted` gives the part of each operand that a whole expression needs."""
        self._roots = roots
        self._notes: list[str] = []
        exprs = all_expressions(roots)
        self._wanted = {expr: wanted(expr) for expr in exprs}
        self._pushable: set[Expression] = set()
        if any(any(parts) for parts in self._wanted.values()):
            self._find_pushable(exprs, needs_product)

    def result(self) -> Rewritten:
        if not self._pushable:
            return Rewritten(list(self._roots))
        new: dict[_Item, Expression] = {}
        wholes: list[_Item] = [(root, None) for root in self._roots]
        for item in post_order(wholes, self._needs):
            new[item] = self._build(*item, [new[need] for need in self._needs(item)])
        return Rewritten([new[root, None] for root in self._roots], self._notes)

    def _find_pushable(self, exprs: list[Expression], needs_product: bool) -> None:
        """The expressions that are computed in parts."""
        able: set[Expression] = set()
        for expr in exprs:
            if is_divisible(expr):
                if needs_product or not any(operand.is_sparse for operand in expr.inputs):
                    able.add(expr)
            elif isinstance(expr.op, TileWise | Transpose):
                own = isinstance(expr.op, TileWise) and not needs_product
                if own or any(operand in able for operand in expr.inputs):
                    able.add(expr)
        demands: defaultdict[Expression, set[_Part | None]] = defaultdict(set)
        for root in self._roots:
            demands[root].add(None)
        for expr in reversed(exprs):
            parts = demands.pop(expr)
            if (
                expr in able
                and len(parts) <= MAX_PARTS
                and sum(part.share(expr) if part else 1 for part in parts) < 1
            ):
                self._pushable.add(expr)
            else:
                parts = {None}
            for part in parts:
                for operand, need in zip(expr.inputs, self._operand_parts(expr, part), strict=True):
                    demands[operand].add(need)

    def _operand_parts(self, expr: Expression, part: _Part | None) -> list[_Part | None]:
        if part is None:
            return self._wanted[expr]
        if isinstance(expr.op, Transpose):
            return [part.transposed()]
        if isinstance(part.of, Take | _Picked):
            if is_divisible(expr):
                return [None, part] if part.flipped else [part, None]
            axis = int(part.flipped)
            return [part if o.shape[axis] == expr.shape[axis] else None for o in expr.inputs]
        if is_divisible(expr):
            return [None, None]
        if isinstance(part.of, Diagonal):
            return [part if operand.shape == expr.shape else None for operand in expr.inputs]
        return [part if _is_dense_like(operand, expr) else None for operand in expr.inputs]

    def _needs(self, item: _Item) -> list[_Item]:
        expr, part = item
        if part and expr not in self._pushable:
            more = [part.of.positions] if isinstance(part.of, _Picked) else []
            return [(each, None) for each in (expr, *more)]
        needs = list(zip(expr.inputs, self._operand_parts(expr, part), strict=True))
        return [(part.of, None), *needs] if part and isinstance(part.of, Expression) else needs

    def _build(
        self, expr: Expression, part: _Part | None, operands: list[Expression]
    ) -> Expression:
        if part is None:
            return self._whole(expr, operands)
        passes = expr in self._pushable
        if isinstance(part.of, Expression):
            return self._at_mask(expr, part.flipped, *operands) if passes else operands[0]
        if isinstance(part.of, Diagonal):
            return (
                self._on_diagonal(expr, operands) if passes else diagonal(operands[0], expr.origin)
            )
        if passes:
            return self._on_rows(expr, operands)
        whole = transpose(operands[0]) if part.flipped else operands[0]
        if isinstance(part.of, _Picked):
            rows = PickRows().of(whole, operands[1], expr.origin)
        else:
            rows = part.of.of(whole, expr.origin)
        return transpose(rows) if part.flipped else rows

    def _whole(self, expr: Expression, operands: list[Expression]) -> Expression:
        for operand, part in zip(expr.inputs, self._wanted[expr], strict=True):
            if part is None:
                continue
            if not isinstance(part.of, Expression):
                return operands[0]
            if {operand, untransposed(operand)} <= self._pushable:
                only_masks = expr.op == _ONLY_MASKS and part.of == expr.inputs[0]
                is_semiring = isinstance(untransposed(operand).op, SemiringProduct)
                # A semiring's product stores its zeros, which `where` does not.
                if only_masks and operand.dtype == expr.dtype and not is_semiring:
                    return operands[1]
                return self._at_mask(expr, False, operands[expr.inputs.index(part.of)], *operands)
        return expr.with_inputs(operands)

    def _on_rows(self, expr: Expression, operands: list[Expression]) -> Expression:
        if isinstance(expr.op, TileWise):
            return expr.op.of(operands, expr.origin)
        if isinstance(expr.op, Transpose):
            return transpose(operands[0])
        self._notes.append(f"{expr.origin}: computed only the rows or columns of a product in use")
        if isinstance(expr.op, SemiringProduct):
            return expr.op.of(operands[0], operands[1], expr.origin)
        return matmul(operands[0], operands[1], expr.origin, expr.dtype)

    def _on_diagonal(self, expr: Expression, operands: list[Expression]) -> Expression:
        if isinstance(expr.op, TileWise):
            rows = [transpose(operand) if operand.shape[0] > 1 else operand for operand in operands]
            return expr.op.of(rows, expr.origin)
        if isinstance(expr.op, Transpose):
            return operands[0]
        if isinstance(expr.op, SemiringProduct):
            return diagonal(expr.with_inputs(operands), expr.origin)
        self._notes.append(f"{expr.origin}: computed only the diagonal of a product")
        left, right = (cast(operand, expr.dtype, expr.origin) for operand in operands)
        terms = ufunc("multiply", [transpose(left), right], expr.origin)
        return reduce("sum", terms, expr.dtype, expr.origin)

    def _at_mask(
        self, expr: Expression, flipped: bool, mask: Expression, *operands: Expression
    ) -> Expression:
        if isinstance(expr.op, Transpose):
            return transpose(operands[0])
        inputs = (transpose(mask) if flipped else mask, *operands)
        if isinstance(expr.op, TileWise):
            op = AtEntries(expr.op, tuple(operand.is_sparse for operand in expr.inputs))
            return Expression(op, inputs, expr.shape, expr.dtype, expr.origin)
        self._notes.append(f"{expr.origin}: computed a product only at a sparse mask's entries")
        if isinstance(expr.op, SemiringProduct):
            masked = MaskedSemiringProduct(ring=expr.op.ring)
            return Expression(masked, inputs, expr.shape, expr.dtype, expr.origin)
        return Expression(MaskedProduct(), inputs, expr.shape, expr.dtype, expr.origin)
