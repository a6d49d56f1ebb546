"""The two steps of a triangular solve or a Cholesky factorisation that all nodes share.

Both work in float64, on rows: a right side is a row, as is each line of a factor's panel.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term
from cumulon.tiles.blocks import in_row_order, is_column_major
from cumulon.tiles.grid import Index, Tile, even_cuts, region_shape
from cumulon.tiles.kernels import lapack
from cumulon.tiles.kernels.blocked_factors import solve_triangular
from cumulon.tiles.sparse import AnyTile, as_dense


@dataclass(frozen=True)
class Substitute(Gather):
    """Of (T, B): each row x of the result solves `T @ x = b` for that row of B. It reads one
    triangle of T, a column of tiles at a time."""

    lower: bool
    unit_diagonal: bool = False
    operand_counts = (2,)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        (shape, dtype), (triangle, rows) = result, inputs
        return (triangle.shape, rows.shape) == ((shape[1],) * 2, shape) and dtype.kind == "f"

    def signature(self) -> str:
        return f"substitute {'lower' if self.lower else 'upper'}"

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return result.shape[0] * result.shape[1] ** 2

    def passing(self, operands: Sequence[Sized]) -> Container[int]:
        return (1,)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.WHOLE, Axis.INNER, 0.5), Access(1, Axis.ROWS, Axis.WHOLE)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        order = range(frame.result.grid.counts[1])[:: 1 if self.lower else -1]
        for i in dict.fromkeys(i for i, _ in wanted):
            yield from ([Term(((1, (i, j)),), None)] for j in order)
        for at, k in enumerate(order):
            yield [Term(((0, (j, k)),), None) for j in order[at:]]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        rows, tiles = {i for i, _ in wanted}, dict[Index, Tile]()
        with lapack.one_thread_a_call():
            for (((operand, (j, k)),), _), (tile,) in fed:
                if operand:
                    tiles[j, k] = _working_copy(tile)
                    continue
                block = as_dense(tile).astype(float, copy=False)
                if j == k and not self.unit_diagonal and not block.diagonal().all():
                    raise np.linalg.LinAlgError("Singular matrix: its diagonal has a zero")
                for i in rows:
                    if j == k:
                        solve_triangular(block, tiles[i, k].T, self.lower, self.unit_diagonal)
                    else:
                        lapack.add_product(tiles[i, j], tiles[i, k], block.T, -1)
        return {at: tiles.pop(at).astype(frame.result.dtype, copy=False) for at in wanted}

    def describe(self, operands: Sequence[str]) -> str:
        return f"solve_rows({'tril' if self.lower else 'triu'}({operands[0]}), {operands[1]})"


@dataclass(frozen=True)
class Residual(Gather):
    """Of (B, X1, Y1, X2, Y2, ...): `B - X1 @ Y1.T - X2 @ Y2.T - ...`. A part takes its share of
    each product's inner axis."""

    is_symmetric: bool = False
    """Each Y is the top of its X, and nothing reads the result above its diagonal."""

    @property
    def merge(self) -> str:
        return "add"

    def inner(self, operands: Sequence[Sized]) -> int:
        return max(operand.shape[1] for operand in operands[1:])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        (rows, columns), depth = result.shape, sum(each.shape[1] for each in operands[1::2])
        return (2 * rows - self.is_symmetric * columns) * columns * depth

    def passing(self, operands: Sequence[Sized]) -> Container[int]:
        return range(len(operands) - 2)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        factors = (
            Access(at, Axis.ROWS if at % 2 else Axis.COLUMNS, Axis.INNER)
            for at in range(1, len(operands))
        )
        return [Access(0, Axis.ROWS, Axis.COLUMNS), *factors]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        rows, columns = frame.result.grid
        used = [(i, j) for i, j in wanted if not self.is_symmetric or rows[i + 1] > columns[j]]
        if part == 0:
            yield from ([Term(((0, index),), index)] for index in used)
        for x in range(1, len(frame.operands), 2):
            cuts = even_cuts(frame.operands[x].grid.counts[1], frame.parts)
            for k in range(cuts[part], cuts[part + 1]):
                yield [Term(((x, (i, k)), (x + 1, (j, k))), (i, j)) for i, j in used]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        grid = frame.result.grid
        # The system gives these no memory before they are written to.
        totals = {index: np.zeros(region_shape(grid.region(*index))) for index in wanted}
        with lapack.one_thread_a_call():
            for (_, index), (first, *second) in fed:
                rows, columns = grid.region(*index)
                if not second:
                    totals[index] = _working_copy(first)
                elif self.is_symmetric and rows == columns:
                    lapack.subtract_gram(totals[index].T, first.T)
                else:
                    lapack.add_product(totals[index], first, second[0].T, -1)
        return totals

    def describe(self, operands: Sequence[str]) -> str:
        return f"minus_products({', '.join(operands)})"


Elimination = Substitute | Residual


def _working_copy(tile: AnyTile) -> Tile:
    dense = as_dense(tile)
    if is_column_major(dense):
        return in_row_order(dense).astype(float, copy=False)
    return np.array(dense, float, order="C")
