"""Operators that do all of a step's work on a row while it is in the cache.

Their first operands are *tall*: they have equally many rows, and arrive a band at a time. The
others are small, and each task takes them whole. Tall operands may be sparse and of any dtype.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Operator, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Contraction, Fed, Frame, Term
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Grid, Index, Region, Shape, Tile
from cumulon.tiles.kernels.bands import SPARSE_STRIP_ELEMENTS, Band, bands_of


@dataclass(frozen=True)
class Shaped(Operator, ABC):
    """An operator in float64, whose operands' shapes fix the result's."""

    @abstractmethod
    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        """What each operand's shape must be, given the others; and then the result's."""

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        given = [expr.shape for expr in inputs]
        is_filled = all(min(shape) > 0 for shape in given)
        is_double = result[1] == np.float64
        return is_filled and is_double and [*self.shapes(*given)] == [*given, result[0]]


class RowWork(NamedTuple):
    """What a pass does in the cache, beside its products."""

    per_entry: float
    """Sweeps over each entry of the first operand."""
    per_row: float
    """Scalar operations."""


@dataclass(frozen=True)
class RowPass(Shaped, Contraction, ABC):
    name: ClassVar[str]
    tall: ClassVar[int] = 1
    """How many operands are tall."""
    rows_follow: ClassVar[Axis]

    @abstractmethod
    def row_work(self, operands: Sequence[Sized]) -> RowWork: ...

    def other_operations(self, operands: Sequence[Sized]) -> float:
        """Its scalar operations, beside the `flops` of its products."""
        per_entry, per_row = self.row_work(operands)
        return 0.4 * per_entry * entries(operands[0]) + per_row * operands[0].shape[0]

    def workspace_bytes(self, operands: Sequence[Sized], result: Sized) -> float:
        """Strips and their temporaries, and copies of what is small."""
        small = sum(map(entries, operands[self.tall :]))
        total = entries(result) if self.rows_follow is Axis.INNER else 0
        return 8 * (min(entries(operands[0]), 4 * SPARSE_STRIP_ELEMENTS) + small + 3 * total)

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [
            Access(operand, self.rows_follow if operand < self.tall else Axis.WHOLE, Axis.WHOLE)
            for operand in range(len(operands))
        ]

    def describe(self, operands: Sequence[str]) -> str:
        return f"{self.name}({', '.join(operands)})"

    def _rounds(self, frame: Frame, tile_rows: Iterable[int]) -> Iterator[list[Term]]:
        """The small operands, and then each row of tiles."""
        grids = [operand.grid for operand in frame.operands]
        small = range(self.tall, len(grids))
        yield [Term([(n, at) for n in small for at in np.ndindex(grids[n].counts)], None)]
        for i in tile_rows:
            needs = [(n, (i, j)) for n in range(self.tall) for j in range(grids[n].counts[1])]
            yield [Term(needs, i)]

    def _calls(self, frame: Frame, fed: Fed) -> Iterator[tuple[int, Sequence[Band], list[Tile]]]:
        """For each band: its row of tiles, the tall operands and the small ones."""
        grids, small = [operand.grid for operand in frame.operands], []
        for (_, i), tiles in fed:
            remaining = iter(tiles)
            if i is None:
                for grid in grids[self.tall :]:
                    pieces = zip(grid.overlaps(_whole(grid)), remaining, strict=False)
                    small.append(assemble(_whole(grid), np.dtype(float), pieces))
                continue
            rows = [
                bands_of([*islice(remaining, grid.counts[1])], grid.rows[i])
                for grid in grids[: self.tall]
            ]
            for bands in zip(*rows, strict=True):
                yield i, bands, small


@dataclass(frozen=True)
class RowSum(RowPass, ABC):
    """A small result, to which each band adds. A task computes all of it, for its own rows."""

    rows_follow = Axis.INNER

    @abstractmethod
    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None: ...

    @property
    def merge(self) -> str | None:
        return "add"

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        return self._rounds(frame, frame.inner(part)) if wanted else iter(())

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        total = np.zeros(frame.result.grid.shape)
        for _, bands, small in self._calls(frame, fed):
            self.add(total, bands, small)
        return {at: total[frame.result.grid.region(*at)].copy() for at in wanted}


@dataclass(frozen=True)
class RowMap(RowPass, ABC):
    """A few numbers for each row."""

    rows_follow = Axis.ROWS

    @abstractmethod
    def apply(self, bands: Sequence[Band], small: Sequence[Tile]) -> Tile: ...

    @property
    def round_share(self) -> float:
        return 0

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        return self._rounds(frame, dict.fromkeys(i for i, _ in wanted)) if wanted else iter(())

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, Tile]:
        results: dict[int, list[Tile]] = {i: [] for i, _ in wanted}
        for i, bands, small in self._calls(frame, fed):
            results[i].append(self.apply(bands, small))
        grid = frame.result.grid
        return {
            (i, j): np.concat([rows[:, grid.region(i, j)[1]] for rows in results[i]])
            for i, j in wanted
        }


def _whole(grid: Grid) -> Region:
    return slice(0, grid.shape[0]), slice(0, grid.shape[1])
