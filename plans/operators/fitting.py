"""Operators for steps of the algorithms that NumPy's operations cannot express cheaply."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gather import Access, Axis, Tiled
from cumulon.plans.operators.tilewise import TileWise, ZeroSets
from cumulon.tiles.grid import Region, Tile


@dataclass(frozen=True)
class Shift(TileWise):
    """Subtracts a row that is zero in each column that has a zero, so sparse stays sparse."""

    operand_counts = (2,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return result == inputs[0].form == self.of(inputs, "").form

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        shifted: Tile = np.subtract(arrays[0], arrays[1], out=spare)
        return shifted

    def zero_sets(self, operands: Sequence[Expression]) -> ZeroSets:
        return ((0,),) if operands[0].is_sparse else ()

    def describe(self, operands: Sequence[str]) -> str:
        return f"({operands[0]} - {operands[1]})"


@dataclass(frozen=True)
class Sort(Banded):
    """Sorts each row in ascending order."""

    name = "sort"

    def apply(self, *arrays: Tile) -> Tile:
        return np.sort(arrays[0])


@dataclass(frozen=True)
class PairDistances(Banded):
    """The squared distances between rows, from their differences."""

    name = "pair_distances"

    def apply(self, *arrays: Tile) -> Tile:
        from scipy.spatial.distance import cdist

        return cdist(arrays[0], arrays[0], "sqeuclidean")

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 3 * result.shape[0] ** 2 * operands[0].shape[1]


@dataclass(frozen=True)
class CoordinateSweep(Banded):
    """A pass of coordinate search towards the non-negative W that minimises
    trace(W @ gram @ W.T) / 2 - trace(W @ target.T). The operands are W, target and gram."""

    name = "coordinate_sweep"
    operand_counts = (3,)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [*super().accesses(operands[:2]), Access(2, Axis.WHOLE, Axis.WHOLE)]

    def apply(self, *arrays: Tile) -> Tile:
        factor, target, gram = arrays[0].T.copy(), arrays[1].T, arrays[2]
        for k in np.flatnonzero(gram.diagonal()):
            step = (target[k] - gram[k] @ factor) / gram[k, k]
            np.maximum(factor[k] + step, 0, out=factor[k])
        return factor.T

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * result.shape[0] * result.shape[1] ** 2

    def _region(self, operand: Tiled, band: int) -> Region:
        rows, columns = operand.grid.shape
        # Only the Gram matrix can be square if there are several bands.
        if rows == columns:
            return slice(0, rows), slice(0, columns)
        return super()._region(operand, band)


@dataclass(frozen=True)
class Guard(Banded):
    """Passes on its first operand, and fails the run unless all of its second is true."""

    complaint: str
    name = "guard"
    operand_counts = (2,)

    def apply(self, *arrays: Tile) -> Tile:
        value, condition = arrays
        if not condition.all():
            raise ValueError(self.complaint)
        return value
