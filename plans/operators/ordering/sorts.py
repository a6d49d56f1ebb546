"""A sort as it is written, and the stages of one that is carried out in full."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Operator, Sized
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term
from cumulon.tiles.blocks import BLOCK_ELEMENTS, in_row_order
from cumulon.tiles.cores import spans
from cumulon.tiles.grid import Index, Region, Tile, axis_overlaps
from cumulon.tiles.kernels.ordering.sorting import (
    as_keys,
    as_pairs,
    compare_exchange,
    from_pairs,
    pair_dtype,
    sorted_with_positions,
)
from cumulon.tiles.sparse import as_dense, region_of


@dataclass(frozen=True)
class Sorted(Operator):
    """Each column's stable sort with NaN last, or the positions that give it. Never run: a rewrite
    chooses operators for the rows of it that are used."""

    gives_positions: bool
    descending: bool = False

    def of(self, expr: Expression, origin: str) -> Expression:
        dtype = np.dtype(np.intp) if self.gives_positions else expr.dtype
        return Expression(self, (expr,), expr.shape, dtype, origin)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return min(result[0]) > 0 and result == self.of(inputs[0], "").form

    def signature(self) -> str:
        return "arg" * self.gives_positions + "sort" + " descending" * self.descending


@dataclass(frozen=True)
class SortBands(Gather):
    """A stage of a bitonic network, on bands of rows two at a time. Neighbouring bands are sorted
    together. Of any other two, each row of the upper one meets a row of the lower one, and keeps
    the values that come first."""

    band_rows: int
    partner: int
    """The exclusive or of the two bands' numbers."""
    descending: bool
    has_pairs: bool
    """Whether each row of the result's values is followed by a row of their positions."""
    is_first: bool
    """A later stage reads the result of the one before."""

    def signature(self) -> str:
        return "sort"

    @property
    def sorts(self) -> bool:
        return self.partner == 1

    @property
    def round_share(self) -> float:
        return 0

    @property
    def column_bytes(self) -> float:
        # Two rounds of tiles, and the copy that is sorted.
        return 3 * 2 * self.band_rows * 8 * (1 + self.has_pairs)

    @property
    def element_operations(self) -> float:
        """Each of two bands may be made by another task."""
        if self.is_first:
            return 15 * (5 if self.has_pairs else 1.5)
        return (12 if self.sorts else 6) * 1.5

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        rows, columns = operands[0].shape
        return rows * columns * (self.band_rows.bit_length() if self.is_first else 1)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.ROWS, Axis.COLUMNS)] * (1 if self.bands(operands[0]) <= 2 else 2)

    def bands(self, operand: Sized) -> int:
        return -(-operand.shape[0] // self._height(is_read=True))

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        grid, height = frame.result.grid, self._height(is_read=False)
        cuts = [*range(0, grid.shape[0], height), grid.shape[0]]
        targets: defaultdict[Index, list[tuple[Index, slice, slice]]] = defaultdict(list)
        for i, j in wanted:
            for band, take, fill in axis_overlaps(cuts, grid.region(i, j)[0]):
                upper = min(band, band ^ self.partner)
                above = height * (band != upper)
                taken = slice(take.start + above, take.stop + above)
                targets[j, upper].append(((i, j), taken, fill))
        source = frame.operands[0].grid
        for (j, upper), placed in sorted(targets.items()):
            regions = self._regions(frame, upper, j)
            needs = [(0, each.tile) for region in regions for each in source.overlaps(region)]
            yield [Term(needs, (regions, placed))]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        builders, (grid, dtype, _) = frame.builders(wanted, is_covered=True), frame.operands[0]
        for (_, (regions, placed)), tiles in fed:
            overlaps = (overlap for region in regions for overlap in grid.overlaps(region))
            pieces = [
                as_dense(region_of(tile, overlap.of_tile)).astype(dtype, copy=False)
                for overlap, tile in zip(overlaps, tiles, strict=True)
            ]
            for columns, result in self._ordered(pieces, regions[0][0].start):
                for index, take, fill in placed:
                    builders[index].put(fill, columns, result[take])
        return {index: builder.finished() for index, builder in builders.items()}

    def describe(self, operands: Sequence[str]) -> str:
        return f"{'sort' if self.is_first else 'merge'}({operands[0]})"

    def _height(self, is_read: bool) -> int:
        return self.band_rows * (1 + (self.has_pairs and not (is_read and self.is_first)))

    def _regions(self, frame: Frame, upper: int, j: int) -> list[Region]:
        grid, height = frame.operands[0].grid, self._height(is_read=True)
        tops = (band * height for band in (upper, upper ^ self.partner))
        rows = (slice(top, min(top + height, grid.shape[0])) for top in tops if top < grid.shape[0])
        return [(each, grid.region(0, j)[1]) for each in rows]

    def _ordered(self, pieces: list[Tile], start: int) -> Iterator[tuple[slice, Tile]]:
        """Both bands, some columns at a time. The pieces are their rows, from the top down."""
        if not self.sorts:
            both, width = np.concat(pieces), pieces[0].shape[1]
            rows = both.reshape(-1, 1 + self.has_pairs, width)
            is_mirrored = self.partner.bit_count() > 1
            upper = rows[: self.band_rows][:: -1 if is_mirrored else 1]
            compare_exchange(upper, rows[self.band_rows :], self.descending)
            yield slice(0, width), both
            return
        step = max(BLOCK_ELEMENTS // sum(map(len, pieces)), 8)
        for columns in spans(pieces[0].shape[1], step):
            lines = np.concat([in_row_order(piece[:, columns].T) for piece in pieces], axis=1)
            yield columns, self._sorted(lines, start).T

    def _sorted(self, lines: Tile, start: int) -> Tile:
        if not self.has_pairs:
            keys = as_keys(lines, self.descending)
            keys.sort(kind=None if self.is_first else "stable")
            return as_keys(keys, self.descending)
        lines, given = (lines, None) if self.is_first else from_pairs(lines)
        keys = as_keys(lines, self.descending)
        keys, positions = sorted_with_positions(keys, given, has_runs=not self.is_first)
        if self.is_first:
            positions += start
        return as_pairs(as_keys(keys, self.descending), positions)


def sort_in_bands(
    expr: Expression, band_rows: int, descending: bool, has_pairs: bool, origin: str
) -> Expression:
    """Batcher's bitonic network, in which a sort takes the place of the stages within two bands.
    Which tiles a stage reads does not depend on the data, and neither does its memory."""
    rows, columns = expr.shape
    band_rows = min(band_rows, -(-rows // 2))
    partners = [1]
    for level in range(2, ((rows - 1) // band_rows).bit_length() + 1):
        partners += [2**level - 1, *(2**lower for lower in range(level - 2, -1, -1))]
    dtype: np.dtype[Any] = pair_dtype(expr.dtype) if has_pairs else expr.dtype
    for stage, partner in enumerate(partners):
        op = SortBands(band_rows, partner, descending, has_pairs, is_first=not stage)
        expr = Expression(op, (expr,), (rows * (1 + has_pairs), columns), dtype, origin)
    return expr
