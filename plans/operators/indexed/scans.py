"""Running sums, products and extremes down each column, in a time that is linear in its length.

The rows fall into segments of a fixed length, whatever the tiles. One job makes each segment's
total, a second runs through those totals, and a third through each segment from its own start.
Integers wrap.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized
from cumulon.plans.operators.gather import Access, Axis, Fed, Frame, Gather, Term, double_if_real
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Index, Region, Tile, overlapping
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, as_dense

MIN_SEGMENT_ROWS = 1024
_SCANS = {"add": "cumsum", "multiply": "cumprod", "minimum": "cummin", "maximum": "cummax"}


@dataclass(frozen=True)
class Segmented(Gather):
    name: str
    """The ufunc: one of `_SCANS`."""
    segment_rows: int

    def signature(self) -> str:
        return f"{type(self).__name__.lower()}_{self.name}"

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return operands[0].shape[0] * operands[0].shape[1]

    @property
    def element_operations(self) -> float:
        return 6

    def totals_form(self, operand: Expression) -> Form | None:
        """A row for each segment but the last. None if it cannot have that operand."""
        if self.name not in _SCANS or not 0 < self.segment_rows < 2**63:
            return None
        rows, columns = operand.shape
        return (max(rows - 1, 0) // self.segment_rows, columns), double_if_real(operand.dtype)

    def pieces(self, rows: slice) -> Iterator[tuple[int, slice]]:
        """Each segment that a tile's rows reach, and its rows within the tile."""
        first, step = rows.start // self.segment_rows, self.segment_rows
        cuts = [rows.start, *range((first + 1) * step, rows.stop, step), rows.stop]
        for segment, (start, stop) in enumerate(pairwise(cuts), first):
            if start < stop:
                yield segment, slice(start - rows.start, stop - rows.start)

    def running(self, tile: AnyTile, rows: slice, carries: dict[int, Tile], j: int) -> Tile:
        """From the start of each segment. `carries` has the last row of the tile above."""
        ufunc, dtype = getattr(np, self.name), double_if_real(tile.dtype)
        result = as_dense(tile).astype(dtype)
        if rows.start % self.segment_rows and j in carries:
            ufunc(carries[j], result[0], out=result[0])
        for _, piece in self.pieces(rows):
            ufunc.accumulate(result[piece], 0, dtype, result[piece])
        if len(result):
            carries[j] = result[-1].copy()
        return result


@dataclass(frozen=True)
class SegmentTotals(Segmented):
    """A part makes the totals of the segments that start in it. So each has the bits of its last
    running total, and a running sum of positive numbers never falls."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        return result == self.totals_form(inputs[0])

    @property
    def merge(self) -> str:
        return self.name

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(0, Axis.INNER, Axis.COLUMNS)]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        cuts, own, step = frame.operands[0].grid.rows, frame.inner(part), self.segment_rows
        first, stop = (-(-cuts[at] // step) for at in (own.start, own.stop))
        segments = range(first, min(stop, frame.result.grid.shape[0]))
        columns = sorted({j for _, j in wanted})
        for k in overlapping(cuts, slice(first * step, segments.stop * step)) if segments else ():
            yield [Term(((0, (k, j)),), (k, j, segments)) for j in columns]

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        (grid, dtype, _), carries = frame.result, dict[int, Tile]()
        identity = self._identity(dtype)
        widths = {j: grid.columns[j + 1] - grid.columns[j] for _, j in wanted}
        totals = {j: hold(np.full((grid.shape[0], n), identity)) for j, n in widths.items()}
        for (_, (k, j, segments)), (tile,) in fed:
            rows = frame.operands[0].grid.region(k, j)[0]
            running = self.running(tile, rows, carries, j)
            for segment, piece in self.pieces(rows):
                if segment in segments:
                    totals[j][segment] = running[piece.stop - 1]
        return {(i, j): totals[j][grid.region(i, j)[0]].copy() for i, j in wanted}

    def _identity(self, dtype: np.dtype[Any]) -> Tile:
        if self.name in ("add", "multiply"):
            return np.array(-0.0 if self.name == "add" else 1).astype(dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return np.array(limits.max if self.name == "minimum" else limits.min, dtype)
        low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
        return np.array(high if self.name == "minimum" else low, dtype)

    def describe(self, operands: Sequence[str]) -> str:
        return f"segment_totals({operands[0]})"


@dataclass(frozen=True)
class Scan(Segmented):
    """With more than one segment, a second operand has the running totals of the segments."""

    operand_counts = (1, 2)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        if not (totals := self.totals_form(inputs[0])) or result != inputs[0].form:
            return False
        return [expr.form for expr in inputs[1:]] == ([totals] if totals[0][0] else [])

    @property
    def round_share(self) -> float:
        return 0

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [Access(operand, Axis.ROWS, Axis.COLUMNS) for operand in range(len(operands))]

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        cuts = frame.result.grid.rows
        terms: defaultdict[int, dict[int, Term]] = defaultdict(dict)
        for i, j in sorted(wanted):
            start, above = cuts[i] - cuts[i] % self.segment_rows, i - 1
            while cuts[above + 1] > start and j not in terms[above]:
                terms[above][j] = Term(((0, (above, j)),), None)
                above -= 1
            needs = [(0, (i, j))]
            if region := self._earlier_totals(frame, (i, j)):
                needs += [(1, each.tile) for each in frame.operands[1].grid.overlaps(region)]
            terms[i][j] = Term(needs, (i, j))
        return (list(terms[i].values()) for i in sorted(terms))

    def _earlier_totals(self, frame: Frame, at: Index) -> Region | None:
        """The part of the second operand that a tile's segments start from."""
        rows, columns = frame.result.grid.region(*at)
        first, last = rows.start // self.segment_rows, (rows.stop - 1) // self.segment_rows
        return (slice(max(first - 1, 0), last), columns) if last > 0 else None

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        (grid, dtype, _), carries = frame.result, dict[int, Tile]()
        made: dict[Index, Any] = {}
        for (needs, at), (tile, *totals) in fed:
            k, j = needs[0][1]
            rows = grid.region(k, j)[0]
            running = self.running(tile, rows, carries, j)
            if at is None:
                continue
            if region := self._earlier_totals(frame, at):
                overlaps = frame.operands[1].grid.overlaps(region)
                earlier = assemble(region, running.dtype, zip(overlaps, totals, strict=True))
                for segment, piece in self.pieces(rows):
                    if segment:
                        start = earlier[segment - 1 - region[0].start]
                        getattr(np, self.name)(start, running[piece], out=running[piece])
            made[at] = hold(running.astype(dtype, copy=False))
        return made

    def describe(self, operands: Sequence[str]) -> str:
        return f"{_SCANS[self.name]}({', '.join(operands)})"


def scan(name: str, expr: Expression, origin: str) -> Expression:
    segment_rows = max(MIN_SEGMENT_ROWS, math.isqrt(expr.shape[0]))
    op, operands = SegmentTotals(name, segment_rows), [expr]
    if (form := op.totals_form(expr)) and (count := form[0][0]):
        totals = Expression(op, (expr,), *form, origin)
        operands.append(Expression(Scan(name, count), (totals,), *form, origin))
    return Expression(Scan(name, segment_rows), tuple(operands), *expr.form, origin)
