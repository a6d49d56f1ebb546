"""Element-wise steps that stop a run whose positions, totals or solutions are out of range."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form
from cumulon.plans.operators.tilewise import TileWise, ZeroSets
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.integers import overflow

POSITION = np.dtype(np.int64)


@dataclass(frozen=True)
class Position(TileWise):
    """An index along an axis of that length, counted from its start."""

    length: int

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        is_index = inputs[0].dtype.kind in "iu" and 0 <= self.length < 2**63
        return is_index and result == (inputs[0].shape, POSITION)

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        (indices,) = arrays
        if not indices.size:
            return indices.astype(POSITION)
        low, high = int(indices.min()), int(indices.max())
        self.require_inside(low, high)
        positions = indices.astype(POSITION)
        return np.where(positions < 0, positions + self.length, positions) if low < 0 else positions

    def require_inside(self, low: int, high: int) -> None:
        for index in (low, high):
            if not -self.length <= index < self.length:
                raise IndexError(f"index {index} is out of bounds for a length of {self.length}")

    def zero_sets(self, operands: Sequence[Expression]) -> ZeroSets:
        return ()

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.signature()}({operands[0]})"


@dataclass(frozen=True)
class Bin(Position):
    """A value that `bincount` counts."""

    def require_inside(self, low: int, high: int) -> None:
        if low < 0:
            raise ValueError(f"bincount takes no negative value, such as {low}")
        if high >= self.length:
            raise ValueError(
                f"bincount met {high}, and has only the {self.length} bins of minlength, because "
                "the values were not at hand when the program was built. Raise minlength"
            )


@dataclass(frozen=True)
class Unwrapped(TileWise):
    """From a sum or a product of integers that may have wrapped, and the same in real numbers: the
    first, if it has not. So only a total must fit, in whatever order it is made."""

    operand_counts = (2,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        shape, dtype = result
        forms = [expr.form for expr in inputs]
        return dtype.kind in "iu" and forms == [result, (shape, np.dtype(float))]

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        totals, reals = arrays
        # Rounding cannot explain a multiple of 2**bits. NaN comes from a factor of zero.
        if (np.abs(reals - totals) >= 2.0 ** (8 * totals.itemsize - 1)).any():
            raise overflow("a sum or a product", totals.dtype)
        return totals.copy()

    def describe(self, operands: Sequence[str]) -> str:
        return f"checked({', '.join(operands)})"


@dataclass(frozen=True)
class Finite(TileWise):
    """Its first operand, unless that or a second one has NaN or infinity."""

    operand_counts = (1, 2)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        is_within = np.broadcast_shapes(*(expr.shape for expr in inputs)) == inputs[0].shape
        return is_within and result == inputs[0].form

    def apply(
        self, arrays: Sequence[Tile], sparse: Sequence[bool] = (), spare: Tile | None = None
    ) -> Tile:
        if not all(np.isfinite(array).all() for array in arrays):
            raise ValueError(
                "the system has NaN or infinity, or its solution overflows. To let them spread, "
                "pass check_finite=False"
            )
        return arrays[0] if arrays[0] is spare else arrays[0].copy()

    def describe(self, operands: Sequence[str]) -> str:
        return f"finite({', '.join(operands)})"
