"""Matrix products over semirings whose sum is a minimum or a maximum."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.gather import Fed, Frame
from cumulon.plans.operators.products import MaskedProduct, MatMul, TwoSided, matmul
from cumulon.tiles.grid import Index, Tile, region_shape
from cumulon.tiles.kernels.graphs.semirings import (
    COMBINERS,
    REDUCERS,
    JoinedEntries,
    Semiring,
    SparseTotal,
    join_product,
    product_at_entries,
)
from cumulon.tiles.kernels.merge import Merge
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, transposed

SEMIRINGS = {
    "min_plus": ("minimum", "add"),
    "max_plus": ("maximum", "add"),
    "max_times": ("maximum", "multiply"),
    "min_second": ("minimum", "second"),
    "or_and": ("maximum", "logical_and"),
}


@dataclass(frozen=True)
class SemiringProduct(TwoSided):
    """Its other fields are those of a `Semiring`."""

    reduce: str = "minimum"
    combine_name: str = "add"
    skips_identity: bool = True
    is_sparse: bool = False
    """Whether the result is, which decides how partial results are joined."""

    @property
    def ring(self) -> Semiring:
        return Semiring(self.reduce, self.combine_name, self.skips_identity)

    def of(self, left: Expression, right: Expression, origin: str) -> Expression:
        dtype = self._dtype(left.dtype, right.dtype)
        is_sparse = left.is_sparse and right.is_sparse
        if 0 in (*left.shape, *right.shape) and not is_sparse:
            fill, shape = Full(self.ring.identity(dtype).item()), (left.shape[0], right.shape[1])
            return Expression(fill, (), shape, dtype, origin)
        op = SemiringProduct(self.split, *self.ring, is_sparse)
        return matmul(left, right, origin, dtype, op)

    def rebuilt(self, expr: Expression, inputs: tuple[Expression, ...]) -> Expression:
        return self.of(inputs[0], inputs[1], expr.origin)

    def _dtype(self, left: np.dtype[Any], right: np.dtype[Any]) -> np.dtype[Any]:
        ring = self.ring
        if not ring.is_arithmetic:
            return right if ring.ignores_left else left if ring.ignores_right else np.dtype(bool)
        dtype = np.result_type(left, right)
        # Integers have no infinity for an element without terms.
        return dtype if dtype.kind == "f" or not ring.skips_identity else np.dtype(float)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        is_known = self.reduce in REDUCERS and self.combine_name in COMBINERS
        if not (is_known and super().admits(inputs, result)):
            return False
        made = self.of(inputs[0], inputs[1], "")
        return (made.op, made.form) == (self, result)

    def signature(self) -> str:
        name = f"{self.reduce}_{self.combine_name}"
        return f"{name} {self.split}" if self.split else name

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    @property
    def merge(self) -> Merge:
        return JoinedEntries(self.reduce) if self.is_sparse else self.reduce

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        if self.is_sparse:
            totals = _sparse_totals(self.reduce, frame, wanted)
            for (_, index), (left, right) in fed:
                totals[index].join_product(self.ring, left, right)
            return {at: hold(totals.pop(at).finished()) for at in list(totals)}
        # The kernel takes its dense operand on the left, so the other case is made transposed.
        flipped, (grid, dtype, _) = frame.operands[0].sparse, frame.result
        ring = self.ring.swapped() if flipped else self.ring
        has_sparse = any(operand.sparse for operand in frame.operands)
        shapes = {at: region_shape(grid.region(*at))[:: -1 if flipped else 1] for at in wanted}
        made: dict[Index, Tile] = {
            at: hold(np.full(shape, ring.identity(dtype))) for at, shape in shapes.items()
        }
        for (_, index), (left, right) in fed:
            if flipped:
                left, right = right.T, transposed(left)
            join_product(ring, made[index], left, right, has_sparse)
        return {at: frame.finished(made.pop(at), flipped) for at in list(made)}

    def describe(self, operands: Sequence[str]) -> str:
        return f"{_name(self.ring)}({', '.join(operands)})"


@dataclass(frozen=True)
class MaskedSemiringProduct(MaskedProduct):
    """Of two dense matrices or two sparse ones, at a sparse mask's entries."""

    ring: Semiring = field(kw_only=True)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        # A mask spares sparse operands the memory and the sorting, but not the terms.
        if operands[1].density is None:
            return super().flops(operands, result)
        return MatMul().flops(operands[1:], result)

    def signature(self) -> str:
        return f"{self.ring.reduce}_{self.ring.combine} masked"

    @property
    def keeps_stored_zeros(self) -> bool:
        """A part's zero may be beaten by another part, or beat it."""
        return True

    @property
    def merge(self) -> Merge:
        return JoinedEntries(self.ring.reduce)

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        totals = _sparse_totals(self.ring.reduce, frame, wanted)
        for (_, index), (mask, left, right) in fed:
            if frame.operands[1].sparse:
                totals[index].join_product(self.ring, left, right, mask)
            else:
                found = product_at_entries(self.ring, mask, left, right, frame.result.dtype)
                totals[index].join(*found)
        return {at: hold(totals.pop(at).finished()) for at in list(totals)}

    def describe(self, operands: Sequence[str]) -> str:
        return f"({_name(self.ring)}({operands[1]}, {operands[2]}) at {operands[0]})"


def _sparse_totals(reduce: str, frame: Frame, wanted: Sequence[Index]) -> dict[Index, SparseTotal]:
    grid, dtype, _ = frame.result
    return {at: SparseTotal(reduce, region_shape(grid.region(*at)), dtype) for at in wanted}


def _name(ring: Semiring) -> str:
    names = {parts: name for name, parts in SEMIRINGS.items()}
    return names.get((ring.reduce, ring.combine), f"{ring.reduce[:3]}_{ring.combine}")
