"""Operators whose value follows from which iteration of their loops is under way.

The driver and the nodes all know that, so they know which tiles such an operator reads.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Operator, Scope, Sized
from cumulon.plans.ir.leaves import Full, Generated, Random
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame
from cumulon.plans.operators.loops import COUNT, is_within_limits
from cumulon.plans.operators.selections import Selection
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.block_builder import BlockBuilder
from cumulon.tiles.grid import Index, Mask, Region, Shape, Tile, axis_overlaps
from cumulon.tiles.sparse import AnyTile, rows_of

Formula = tuple[int | str, ...]
"""Integer arithmetic in postfix order. "i0" is the counter of the outermost loop, and so on."""

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": min,
    "maximum": max,
}
MAX_FORMULA_LENGTH = 64


@dataclass(frozen=True)
class PerIteration(Operator):
    """Its job is told the iteration of each loop around it, counted from 1."""


@dataclass(frozen=True)
class GeneratedInLoop(PerIteration, Generated, ABC):
    @abstractmethod
    def in_iteration(self, iterations: Sequence[int]) -> Generated:
        """The matrix of one iteration. The counts of any inner loops make no difference."""


@dataclass(frozen=True)
class RandomInLoop(Random, GeneratedInLoop):
    """New in each iteration of the loops that it was made in."""

    loops: Scope

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return super().admits(inputs, result) and is_within_limits(self.loops)

    def recipe(self) -> str:
        return f"{self.distribution} {self.seed} {self.offset} {self.scale} {len(self.loops)}"

    def scope(self, expr: Expression) -> Scope:
        return self.loops

    def in_iteration(self, iterations: Sequence[int]) -> Random:
        sequence = np.random.SeedSequence(self.seed, spawn_key=iterations[: len(self.loops)])
        seed = int(sequence.generate_state(1, np.uint64)[0])
        return Random(self.distribution, seed, self.offset, self.scale)


@dataclass(frozen=True)
class LoopCounter(GeneratedInLoop):
    """How many iterations the innermost of its loops has finished."""

    loops: Scope

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return is_within_limits(self.loops) and result == COUNT

    def signature(self) -> str:
        return self.describe()

    def recipe(self) -> str:
        return self.describe()

    def scope(self, expr: Expression) -> Scope:
        return self.loops

    def in_iteration(self, iterations: Sequence[int]) -> Full:
        return Full(iterations[len(self.loops) - 1] - 1)

    def generate(self, shape: Shape, dtype: np.dtype[Any], region: Region) -> Tile:
        raise NotImplementedError("only an iteration has a count")

    def describe(self) -> str:
        return f"i{len(self.loops) - 1}"


@dataclass(frozen=True)
class Window(Selection, PerIteration):
    """So many consecutive rows, from one that the loops' counters give, going round at the end.

    It always has a job to itself, which reads a stored matrix.
    """

    loops: Scope
    start: Formula
    size: int
    allowed_starts: tuple[int, int] | None = None
    """The lowest and the highest, if it stands for one of NumPy's indices and may not go round."""

    def of(self, expr: Expression, origin: str, axis: int = 0) -> Expression:
        if axis:
            return transpose(self.of(transpose(expr), origin))
        return Expression(self, (expr,), (self.size, expr.shape[1]), expr.dtype, origin)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (length, columns), dtype = inputs[0].form
        is_sound = is_within_limits(self.loops) and is_formula(self.start, len(self.loops))
        return is_sound and 0 < self.size <= length and result == ((self.size, columns), dtype)

    def signature(self) -> str:
        return f"window in {len(self.loops)} loops"

    def recipe(self) -> str:
        return f"{self.signature()} from {self.start} within {self.allowed_starts}"

    def scope(self, expr: Expression) -> Scope:
        return max(self.loops, expr.inputs[0].scope, key=len)

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[0].density

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.ROWS, Axis.COLUMNS, self.size / operands[0].shape[0])]

    def first_row(self, iterations: Sequence[int]) -> int:
        """Before going round."""
        stack: list[int] = []
        for item in self.start:
            if isinstance(item, int):
                stack.append(item)
            elif item in ARITHMETIC:
                stack[-2:] = [ARITHMETIC[item](*stack[-2:])]
            else:
                stack.append(iterations[int(item[1:])] - 1)
        return stack[0]

    def require_allowed(self, iterations: Sequence[int], length: int) -> None:
        if self.allowed_starts is None:
            return
        (lowest, highest), first = self.allowed_starts, self.first_row(iterations)
        if not lowest <= first <= highest:
            index = first if self.size == 1 else f"{first}:{first + self.size}"
            raise IndexError(
                f"the index comes to {index}, on an axis of length {length}. In a loop a slice "
                "cannot be cut short, so use cm.batch, which goes round at the end"
            )

    def moves(self, frame: Frame, rows: slice) -> Iterator[tuple[int, int, Any, Any]]:
        cuts = frame.operands[0].grid.rows
        first, count = (self.first_row(frame.iterations) + rows.start) % cuts[-1], _length(rows)
        for start, offset in ((first, 0), (0, cuts[-1] - first)):
            span = slice(start, min(start + count - offset, cuts[-1]))
            for k, take, fill in axis_overlaps(cuts, span) if offset < count else ():
                yield 0, k, slice(offset + fill.start, offset + fill.stop), take

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        self.require_allowed(frame.iterations, frame.operands[0].grid.shape[0])
        cuts, builders, tiles = frame.result.grid.rows, dict[Index, BlockBuilder](), {}
        for (_, (index, fill, take)), (tile,) in fed:
            # Most windows lie within one tile, which spares a sparse one the sorting.
            if _length(fill) == cuts[index[0] + 1] - cuts[index[0]]:
                tiles[index] = rows_of(tile, take).copy()
                continue
            if index not in builders:
                builders |= frame.builders([index], is_covered=True)
            builders[index].put(fill, slice(0, None), rows_of(tile, take))
        return tiles | {index: builder.finished() for index, builder in builders.items()}

    def lineage(self, frame: Frame, operands: Sequence[Sized], wanted: Mask) -> list[Mask]:
        if frame.iterations:
            return super().lineage(frame, operands, wanted)
        # What some iteration may read.
        return [np.broadcast_to(wanted.any(axis=(0, 1)), frame.operands[0].grid.counts)]

    def describe(self, operands: Sequence[str]) -> str:
        return f"batch({operands[0]}, {self.size})"


def is_formula(formula: Formula, depth: int) -> bool:
    """Whether it has a value in every iteration of so many loops."""
    counters, held = [f"i{loop}" for loop in range(depth)], 0
    for before, item in zip((None, *formula), formula, strict=False):
        is_value = abs(item) < 2**63 if isinstance(item, int) else item in counters
        if not (is_value or (item in ARITHMETIC and held > 1)):
            return False
        if item in ("floor_divide", "remainder") and not (isinstance(before, int) and before):
            return False
        held += 1 if is_value else -1
    return held == 1 and len(formula) <= MAX_FORMULA_LENGTH


def _length(rows: slice) -> int:
    return int(rows.stop - rows.start)
