"""Operators that take from a matrix at positions that another matrix holds.

No plan knows the positions, so a task passes once over all that they could mean, and copies what
they do mean. A position outside the matrix gives zero.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Contraction, Fed, Frame, Gather, Term
from cumulon.plans.operators.indexed.checks import POSITION
from cumulon.plans.operators.indexed.places import Places
from cumulon.tiles.grid import Index, Mask, Tile, even_cuts, region_shape
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, as_dense, is_sparse

_SOURCE, _POSITIONS = range(2)
_ALL = slice(0, None)
_NOTHING = np.array(-0.0)
"""Adding it changes no number, not even the sign of a zero."""


@dataclass(frozen=True)
class Pick(Gather, ABC):
    """Its operands are the matrix and the positions."""

    operand_counts = (2,)

    @abstractmethod
    def result_shape(self, source: Sized, positions: Sized) -> tuple[int, int] | None:
        """None if they do not go together."""

    def of(self, source: Expression, positions: Expression, origin: str) -> Expression:
        shape = self.result_shape(source, positions)
        assert shape
        return Expression(self, (source, positions), shape, source.dtype, origin)

    def admits(self, inputs: Sequence[Expression], result: Form) -> bool:
        source, positions = inputs
        form = self.result_shape(source, positions), source.dtype
        return positions.dtype == POSITION and result == form

    @property
    def merge(self) -> str:
        return "add"

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return entries(result)

    def position_tiles(self, wanted: Sequence[Index]) -> Sequence[Index]:
        return wanted

    def source_columns(self, frame: Frame, wanted: Sequence[Index]) -> Sequence[int]:
        return sorted({j for _, j in wanted})

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        if wanted:
            yield from ([Term(((_POSITIONS, at),), None)] for at in self.position_tiles(wanted))
            yield from self.source_rounds(frame.inner(part), self.source_columns(frame, wanted))

    def source_rounds(self, bands: range, columns: Sequence[int]) -> Iterator[list[Term]]:
        return ([Term(((_SOURCE, (k, j)),), None) for j in columns] for k in bands)


@dataclass(frozen=True)
class PickRows(Pick, Contraction):
    """Whole rows, by a column of positions."""

    def result_shape(self, source: Sized, positions: Sized) -> tuple[int, int] | None:
        return (positions.shape[0], source.shape[1]) if positions.shape[1] == 1 else None

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[_SOURCE].density

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [
            Access(_SOURCE, Axis.INNER, Axis.COLUMNS),
            Access(_POSITIONS, Axis.ROWS, Axis.WHOLE),
        ]

    def position_tiles(self, wanted: Sequence[Index]) -> Sequence[Index]:
        return sorted({(i, 0) for i, _ in wanted})

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        places, builders = Places(frame.operands[_SOURCE].grid), frame.builders(wanted)
        if frame.parts > 1 and not frame.result.sparse:
            for builder in builders.values():
                builder.put(_ALL, _ALL, _NOTHING)
        requests: defaultdict[int, list[tuple[int, Tile, Tile]]] = defaultdict(list)
        for (((operand, (k, j)),), _), (tile,) in fed:
            if operand == _POSITIONS:
                for band, fill, take in places.of_rows(as_dense(tile)[:, 0]):
                    requests[band].append((k, fill, take))
            elif k in requests:
                source = _for_looking_up(tile)
                for i, fill, take in requests[k]:
                    if (i, j) in builders:
                        builders[i, j].put(fill, _ALL, source[take])
        return {index: builder.finished() for index, builder in builders.items()}

    def describe(self, operands: Sequence[str]) -> str:
        return f"{operands[0]}[{operands[1]}]"


@dataclass(frozen=True)
class _PickEach(Pick, ABC):
    """One element for each position."""

    @abstractmethod
    def locate(
        self, places: Places, at: Index, positions: Tile
    ) -> Iterator[tuple[Index, Tile, Tile, Tile]]:
        """As `Places.of_elements`, for that tile of the positions."""

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        places, (grid, dtype, _) = Places(frame.operands[_SOURCE].grid), frame.result
        shapes = {at: region_shape(grid.region(*at)) for at in wanted}
        made = {at: hold(np.full(shape, _NOTHING.astype(dtype))) for at, shape in shapes.items()}
        requests: defaultdict[Index, list[tuple[Index, Tile, Tile, Tile]]] = defaultdict(list)
        for (((operand, at),), _), (tile,) in fed:
            if operand == _POSITIONS:
                for index, fill, rows, columns in self.locate(places, at, as_dense(tile)):
                    requests[index].append((at, fill, rows, columns))
            elif at in requests:
                source = _for_looking_up(tile)
                for index, fill, rows, columns in requests.pop(at):
                    made[index].reshape(-1)[fill] = as_dense(source[rows, columns])
        return made


@dataclass(frozen=True)
class PickAlong(_PickEach, Contraction):
    """From each column, the rows that the same column of the positions names."""

    def result_shape(self, source: Sized, positions: Sized) -> tuple[int, int] | None:
        return positions.shape if positions.shape[1] == source.shape[1] else None

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [
            Access(_SOURCE, Axis.INNER, Axis.COLUMNS),
            Access(_POSITIONS, Axis.ROWS, Axis.COLUMNS),
        ]

    def locate(
        self, places: Places, at: Index, positions: Tile
    ) -> Iterator[tuple[Index, Tile, Tile, Tile]]:
        for k, fill, rows in places.of_rows(positions.reshape(-1)):
            yield (k, at[1]), fill, rows, fill % positions.shape[1]

    def describe(self, operands: Sequence[str]) -> str:
        return f"take_along_axis({', '.join(operands)})"


@dataclass(frozen=True)
class PickElements(_PickEach):
    """By positions that are counted row after row."""

    def result_shape(self, source: Sized, positions: Sized) -> tuple[int, int] | None:
        return positions.shape

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        # The matrix comes a tile at a time, along both of its axes.
        return [
            Access(_SOURCE, Axis.INNER, Axis.INNER),
            Access(_POSITIONS, Axis.ROWS, Axis.COLUMNS),
        ]

    def source_columns(self, frame: Frame, wanted: Sequence[Index]) -> Sequence[int]:
        return range(frame.operands[_SOURCE].grid.counts[1])

    def source_rounds(self, bands: range, columns: Sequence[int]) -> Iterator[list[Term]]:
        return ([term] for terms in super().source_rounds(bands, columns) for term in terms)

    def lineage(self, frame: Frame, operands: Sequence[Sized], wanted: Mask) -> list[Mask]:
        tiles_per_part = np.diff(even_cuts(frame.inner_tiles, frame.parts))
        source = np.zeros(frame.operands[_SOURCE].grid.counts, bool)
        source[np.repeat(wanted.any(axis=(1, 2)), tiles_per_part)] = True
        return [source, np.asarray(wanted.any(axis=0))]

    def locate(
        self, places: Places, at: Index, positions: Tile
    ) -> Iterator[tuple[Index, Tile, Tile, Tile]]:
        return places.of_elements(positions.reshape(-1))

    def describe(self, operands: Sequence[str]) -> str:
        return f"take({', '.join(operands)})"


def _for_looking_up(tile: AnyTile) -> AnyTile:
    return tile.tocsr() if is_sparse(tile) else tile
