"""Operators that cut a rectangle out of a matrix, and that put rectangles together."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from cumulon.plans.ir.expression import Expression, Sized
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term
from cumulon.plans.operators.tilewise import Transpose, transpose
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Index, Region, region_shape
from cumulon.tiles.sparse import AnyTile, as_dense, region_of

_DOUBLE = np.dtype(float)


@dataclass(frozen=True)
class Mosaic(Gather):
    """A dense matrix with each operand at its own place, and zeros elsewhere."""

    corners: tuple[Index, ...]
    """Where each operand's first element lies. What falls outside the result is cut off."""

    @property
    def round_share(self) -> float:
        return 0

    def passing(self, operands: Sequence[Sized]) -> Container[int]:
        sizes = [operand.shape[0] * operand.shape[1] for operand in operands]
        return set(range(len(sizes))) - {sizes.index(max(sizes))}

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(operand, Axis.ROWS, Axis.COLUMNS) for operand in range(len(operands))]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        for index in wanted:
            rows, columns = frame.result.grid.region(*index)
            terms = []
            for operand, (top, left) in enumerate(self.corners):
                region = _shifted(rows, -top), _shifted(columns, -left)
                for overlap in frame.operands[operand].grid.overlaps(region):
                    terms.append(Term(((operand, overlap.tile),), (index, overlap)))
            yield terms

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        builders = frame.builders(wanted)
        for (_, (index, (_, taken, (rows, columns)))), (tile,) in fed:
            builders[index].put(rows, columns, region_of(tile, taken))
        return {index: builder.finished() for index, builder in builders.items()}

    def describe(self, operands: Sequence[str]) -> str:
        return f"blocks({', '.join(operands)})"


@dataclass(frozen=True)
class Submatrix(Mosaic):
    """A rectangle of one operand, in float64. It is never stored. Its tiles may be views of the
    operand's, so only a gather may read it."""

    panel_width: int
    """Its edges lie at multiples of this from the operand's end. Tiles that do so too need no
    copying."""

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        tiles = {}
        for index, terms in groupby(fed, lambda each: each[0].target[0]):
            pieces = [(term.target[1], tile) for term, (tile,) in terms]
            if len(pieces) == 1:
                piece = as_dense(region_of(pieces[0][1], pieces[0][0].of_tile))
                tiles[index] = piece.astype(_DOUBLE, copy=False)
            else:
                tiles[index] = assemble(frame.result.grid.region(*index), _DOUBLE, pieces)
        return tiles

    def describe(self, operands: Sequence[str]) -> str:
        top, left = self.corners[0]
        return f"{operands[0]}[from {-top}, {-left}]"


def submatrix(expr: Expression, region: Region, panel_width: int) -> Expression:
    """`expr[region]`. A part of a mosaic is taken from its own operand, if it lies in one."""
    if isinstance(expr.op, Transpose):
        return transpose(submatrix(expr.inputs[0], region[::-1], panel_width))
    if isinstance(expr.op, Mosaic):
        for operand, (top, left) in zip(expr.inputs, expr.op.corners, strict=True):
            inside = _shifted(region[0], -top), _shifted(region[1], -left)
            ends = zip(inside, operand.shape, strict=True)
            if all(span.start >= 0 and span.stop <= length for span, length in ends):
                return submatrix(operand, inside, panel_width)
    if (region_shape(region), _DOUBLE, None) == (expr.shape, expr.dtype, expr.density):
        return expr
    op = Submatrix(((-region[0].start, -region[1].start),), panel_width)
    return Expression(op, (expr,), region_shape(region), _DOUBLE, expr.origin)


def mosaic(pieces: dict[Index, Expression], like: Expression) -> Expression:
    """The pieces are by their corners."""
    return Expression(Mosaic(tuple(pieces)), tuple(pieces.values()), *like.form, like.origin)


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)
