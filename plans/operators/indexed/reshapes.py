"""An operator that cuts a matrix's elements, row after row, into rows of another length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term
from cumulon.plans.operators.tilewise import transpose
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Index, Region, Shape
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, from_entries, is_sparse, region_of


@dataclass(frozen=True)
class Reshape(Gather):
    """A row of the result's tiles is made at once, from the operand's rows that hold it."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        ((rows, columns), dtype), (height, width) = result, inputs[0].shape
        return dtype == inputs[0].dtype and rows * columns == height * width > 0

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[0].density

    @property
    def round_share(self) -> float:
        return 0

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.ROWS, Axis.WHOLE)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        columns: defaultdict[int, list[int]] = defaultdict(list)
        for i, j in wanted:
            columns[i].append(j)
        for i, js in sorted(columns.items()):
            overlaps = frame.operands[0].grid.overlaps(_source_of(frame, i))
            yield [Term([(0, each.tile) for each in overlaps], (i, js, overlaps))]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        (grid, dtype, sparse), made = frame.result, {}
        for (_, (i, js, overlaps)), tiles in fed:
            region, width = _source_of(frame, i), grid.shape[1]
            source = assemble(region, dtype, zip(overlaps, tiles, strict=True), sparse)
            skipped = grid.rows[i] * width - region[0].start * source.shape[1]
            band = _recut(source, skipped, (grid.rows[i + 1] - grid.rows[i], width))
            for j in js:
                tile = region_of(band, (slice(0, band.shape[0]), grid.region(i, j)[1]))
                made[i, j] = hold(tile.copy())
        return made

    def describe(self, operands: Sequence[str]) -> str:
        return f"reshape({operands[0]})"


def _source_of(frame: Frame, i: int) -> Region:
    grid, width = frame.result.grid, frame.operands[0].grid.shape[1]
    start, stop = (cut * grid.shape[1] for cut in grid.rows[i : i + 2])
    return slice(start // width, -(-stop // width)), slice(0, width)


def _recut(source: AnyTile, skipped: int, shape: Shape) -> AnyTile:
    size = shape[0] * shape[1]
    if not is_sparse(source):
        return source.reshape(-1)[skipped : skipped + size].reshape(shape)
    found = source.tocoo()
    flat = found.row.astype(np.int64) * source.shape[1] + found.col - skipped
    inside = (flat >= 0) & (flat < size)
    rows, columns = np.divmod(flat[inside], shape[1])
    return from_entries(found.data[inside], rows, columns, shape)


def reshaped(expr: Expression, shape: Shape, origin: str) -> Expression:
    if expr.shape == shape:
        return expr
    # As a column, a vector is cut along its length.
    if shape[0] == 1:
        return transpose(reshaped(expr, shape[::-1], origin))
    if expr.shape[0] == 1:
        return reshaped(transpose(expr), shape, origin)
    if isinstance(expr.op, Reshape):
        return reshaped(expr.inputs[0], shape, origin)
    if 0 in shape:
        return Expression(Full(0), (), shape, expr.dtype, origin)
    return Expression(Reshape(), (expr,), shape, expr.dtype, origin)
