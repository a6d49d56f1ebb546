"""Rewrites that compute only the part of a matrix that is used: some rows or columns, its
diagonal, or the entries of a sparse mask.

A restriction passes down through element-wise steps and transposes, and ends in a product or at a
matrix that is needed whole.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cumulon.plans.ir.expression import Expression, all_expressions, fill, post_order, transform
from cumulon.plans.operators.products import MaskedProduct, is_free_product, matmul
from cumulon.plans.operators.quotients import AtEntriesOrNan, MaskedDivisor
from cumulon.plans.operators.reductions import reduce
from cumulon.plans.operators.selections import Diagonal, Take, diagonal
from cumulon.plans.operators.tilewise import (
    AtEntries,
    TileWise,
    Transpose,
    Ufunc,
    cast,
    transpose,
    ufunc,
    untransposed,
)
from cumulon.plans.rewrites.common import Rewritten, is_mostly_zeros

_ONLY_MASKS = Ufunc("where", (None, None, 0))
_QUOTIENT = Ufunc("divide", (None, None))
MIN_QUOTIENT_ELEMENTS = 10**6
MAX_PARTS = 8
"""A matrix that is used in more ways than this is computed whole."""


class _Part(NamedTuple):
    of: Take | Diagonal | Expression
    """A node is a mask."""
    flipped: bool = False
    """For a `Take`: it picks columns."""

    def share(self, node: Expression) -> float:
        if isinstance(self.of, Expression):
            return fill(self.of)
        length = max(node.shape[self.flipped], 1)
        return len(self.of.rows) / length if isinstance(self.of, Take) else 1 / length

    def transposed(self) -> "_Part":
        return self if isinstance(self.of, Diagonal) else _Part(self.of, not self.flipped)


_Item = tuple[Expression, _Part | None]
"""A part of a node of the original graph, or all of it."""


def select_before_computing(roots: Sequence[Expression]) -> Rewritten:
    """(A @ B)[rows] = A[rows] @ B, and diag(A @ B) = (A * B.T).sum(axis=1)."""

    def wanted(node: Expression) -> list[_Part | None]:
        if isinstance(node.op, Take | Diagonal):
            return [_Part(node.op)]
        return [None] * len(node.inputs)

    # Rows and columns are two selections, which get to the product one at a time.
    once = _Restricting(roots, wanted, needs_product=True).result()
    if not once.notes:
        return once
    twice = _Restricting(once.roots, wanted, needs_product=True).result()
    return Rewritten(twice.roots, [*once.notes, *twice.notes])


def compute_at_masks(roots: Sequence[Expression]) -> Rewritten:
    """M * f(W @ H) needs f(W @ H) only where the sparse M has entries."""

    def wanted(node: Expression) -> list[_Part | None]:
        groups = node.op.exact_zero_sets(node.inputs) if isinstance(node.op, Ufunc) else ()
        if _divides_by_low_rank(node):
            groups = ((0,),)
        masks = [node.inputs[group[0]] for group in groups if len(group) == 1]
        masks = [m for m in masks if m.shape == node.shape and is_mostly_zeros(m)]
        part = _Part(min(masks, key=fill)) if masks else None
        return [part if _is_dense_like(operand, node) else None for operand in node.inputs]

    masked = _Restricting(transform(roots, _pattern_as_mask), wanted, needs_product=False).result()
    return Rewritten(transform(masked.roots, _with_undefined_entries), masked.notes)


def _divides_by_low_rank(node: Expression) -> bool:
    """M / (W @ H), as in PLSA, in real numbers."""
    if node.op != _QUOTIENT or not node.is_sparse:
        return False
    divisor = untransposed(node.inputs[1])
    while (
        isinstance(divisor.op, TileWise) and len(divisor.inputs) == 1 and divisor.dtype.kind == "f"
    ):
        divisor = untransposed(divisor.inputs[0])
    is_large = divisor.shape[0] * divisor.shape[1] >= MIN_QUOTIENT_ELEMENTS
    return is_free_product(divisor) and divisor.dtype.kind == "f" and is_large


def _with_undefined_entries(_: Expression, node: Expression) -> Expression:
    """Gives a masked quotient its NaN: where an absent entry is divided by zero or NaN."""
    is_quotient = isinstance(node.op, AtEntries) and node.op.inner == _QUOTIENT
    if not is_quotient or node.inputs[0] != node.inputs[1]:
        return node
    chain = [node]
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


def _pattern_as_mask(_: Expression, node: Expression) -> Expression:
    """(M != 0) * X = where(M == 0, 0, X) = where(M, X, 0), which needs no booleans."""
    if node.op == Ufunc("where", (None, 0, None)) and node.dtype == node.inputs[1].dtype:
        flags, values = node.inputs
        if flags.op == Ufunc("equal", (None, 0)) and flags.inputs[0].is_sparse:
            return ufunc("where", [flags.inputs[0], values, node.dtype.type(0)], node.origin)
    if node.op == Ufunc("multiply", (None, None)) and node.is_sparse:
        for flags, values in (node.inputs, node.inputs[::-1]):
            is_pattern = flags.op == Ufunc("not_equal", (None, 0)) and flags.inputs[0].is_sparse
            if is_pattern and values.dtype == node.dtype:
                return ufunc("where", [flags.inputs[0], values, node.dtype.type(0)], node.origin)
    return node


def _is_dense_like(operand: Expression, node: Expression) -> bool:
    return operand.shape == node.shape and not operand.is_sparse


class _Restricting:
    def __init__(
        self,
        roots: Sequence[Expression],
        wanted: Callable[[Expression], list[_Part | None]],
        needs_product: bool,
    ) -> None:
        """`wanted` gives the part of each operand that a whole node needs."""
        self._roots = roots
        self._notes: list[str] = []
        nodes = all_expressions(roots)
        self._wanted = {node: wanted(node) for node in nodes}
        self._passing: set[Expression] = set()
        if any(any(parts) for parts in self._wanted.values()):
            self._find_passing(nodes, needs_product)

    def result(self) -> Rewritten:
        if not self._passing:
            return Rewritten(list(self._roots))
        new: dict[_Item, Expression] = {}
        wholes: list[_Item] = [(root, None) for root in self._roots]
        for item in post_order(wholes, self._needs):
            new[item] = self._build(*item, [new[need] for need in self._needs(item)])
        return Rewritten([new[root, None] for root in self._roots], self._notes)

    def _find_passing(self, nodes: list[Expression], needs_product: bool) -> None:
        """The nodes that are computed in parts."""
        able: set[Expression] = set()
        for node in nodes:
            if is_free_product(node):
                if needs_product or not any(operand.is_sparse for operand in node.inputs):
                    able.add(node)
            elif isinstance(node.op, TileWise | Transpose):
                own = isinstance(node.op, TileWise) and not needs_product
                if own or any(operand in able for operand in node.inputs):
                    able.add(node)
        demands: defaultdict[Expression, set[_Part | None]] = defaultdict(set)
        for root in self._roots:
            demands[root].add(None)
        for node in reversed(nodes):
            parts = demands.pop(node)
            if (
                node in able
                and len(parts) <= MAX_PARTS
                and sum(part.share(node) if part else 1 for part in parts) < 1
            ):
                self._passing.add(node)
            else:
                parts = {None}
            for part in parts:
                for operand, need in zip(node.inputs, self._operand_parts(node, part), strict=True):
                    demands[operand].add(need)

    def _operand_parts(self, node: Expression, part: _Part | None) -> list[_Part | None]:
        if part is None:
            return self._wanted[node]
        if isinstance(node.op, Transpose):
            return [part.transposed()]
        if isinstance(part.of, Take):
            if is_free_product(node):
                return [None, part] if part.flipped else [part, None]
            axis = int(part.flipped)
            return [part if o.shape[axis] == node.shape[axis] else None for o in node.inputs]
        if is_free_product(node):
            return [None, None]
        if isinstance(part.of, Diagonal):
            return [part if operand.shape == node.shape else None for operand in node.inputs]
        return [part if _is_dense_like(operand, node) else None for operand in node.inputs]

    def _needs(self, item: _Item) -> list[_Item]:
        node, part = item
        if part and node not in self._passing:
            return [(node, None)]
        needs = list(zip(node.inputs, self._operand_parts(node, part), strict=True))
        return [(part.of, None), *needs] if part and isinstance(part.of, Expression) else needs

    def _build(
        self, node: Expression, part: _Part | None, operands: list[Expression]
    ) -> Expression:
        if part is None:
            return self._whole(node, operands)
        passes = node in self._passing
        if isinstance(part.of, Expression):
            return self._at_mask(node, part.flipped, *operands) if passes else operands[0]
        if isinstance(part.of, Diagonal):
            return (
                self._on_diagonal(node, operands) if passes else diagonal(operands[0], node.origin)
            )
        if passes:
            return self._on_rows(node, operands)
        if part.flipped:
            return transpose(part.of.of(transpose(operands[0]), node.origin))
        return part.of.of(operands[0], node.origin)

    def _whole(self, node: Expression, operands: list[Expression]) -> Expression:
        for operand, part in zip(node.inputs, self._wanted[node], strict=True):
            if part is None:
                continue
            if not isinstance(part.of, Expression):
                return operands[0]
            if {operand, untransposed(operand)} <= self._passing:
                only_masks = node.op == _ONLY_MASKS and part.of == node.inputs[0]
                if only_masks and operand.dtype == node.dtype:
                    return operands[1]
                return self._at_mask(node, False, operands[node.inputs.index(part.of)], *operands)
        return node.with_inputs(operands)

    def _on_rows(self, node: Expression, operands: list[Expression]) -> Expression:
        if isinstance(node.op, TileWise):
            return node.op.of(operands, node.origin)
        if isinstance(node.op, Transpose):
            return transpose(operands[0])
        self._notes.append(f"{node.origin}: computed only the rows or columns of a product in use")
        return matmul(operands[0], operands[1], node.origin, node.dtype)

    def _on_diagonal(self, node: Expression, operands: list[Expression]) -> Expression:
        if isinstance(node.op, TileWise):
            rows = [transpose(operand) if operand.shape[0] > 1 else operand for operand in operands]
            return node.op.of(rows, node.origin)
        if isinstance(node.op, Transpose):
            return operands[0]
        self._notes.append(f"{node.origin}: computed only the diagonal of a product")
        left, right = (cast(operand, node.dtype, node.origin) for operand in operands)
        terms = ufunc("multiply", [transpose(left), right], node.origin)
        return reduce("sum", terms, node.dtype, node.origin)

    def _at_mask(
        self, node: Expression, flipped: bool, mask: Expression, *operands: Expression
    ) -> Expression:
        if isinstance(node.op, Transpose):
            return transpose(operands[0])
        inputs = (transpose(mask) if flipped else mask, *operands)
        if isinstance(node.op, TileWise):
            op = AtEntries(node.op, tuple(operand.is_sparse for operand in node.inputs))
            return Expression(op, inputs, node.shape, node.dtype, node.origin)
        self._notes.append(f"{node.origin}: computed a product only at a sparse mask's entries")
        return Expression(MaskedProduct(), inputs, node.shape, node.dtype, node.origin)
