"""Stores a dense matrix sparse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cumulon.plans.ir.expression import Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Contraction, Fed, Frame, Term
from cumulon.tiles.grid import Index
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, compact

PIECE_EDGE = 4096
"""A longer tile of a dense operand is made in pieces, so only the sparse result has to fit."""


@dataclass(frozen=True)
class Sparsify(Contraction):
    """A gather, so that a product below it is made one tile at a time."""

    expected_density: float

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return result == inputs[0].form and 0 <= self.expected_density <= 1

    def density(self, expr: Expression) -> float | None:
        return self.expected_density

    @property
    def round_share(self) -> float:
        return 0

    @property
    def element_operations(self) -> float:
        return 0.7

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(operands[0])

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.ROWS, Axis.COLUMNS)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        rows: dict[int, list[Term]] = {}
        for index in wanted:
            rows.setdefault(index[0], []).append(Term(((0, index),), index))
        return iter(rows.values())

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        return {index: hold(compact(tiles.pop())) for (_, index), tiles in fed}

    def describe(self, operands: Sequence[str]) -> str:
        return f"sparse({operands[0]})"
