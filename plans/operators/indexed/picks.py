"""Operators that take from a matrix at positions that another matrix holds.

No plan knows the positions, so a task passes once over all that they could mean, and copies what
they do mean. A position outside the matrix gives zero.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from cumulon.plans.ir.expression import Expression, Form, Sized, entries
from cumulon.plans.operators.gather import Access, Axis, Contraction, Fed, Frame, Gather, Term
from cumulon.plans.operators.indexed.checks import POSITION
from cumulon.plans.operators.indexed.places import (
    MAX_JOINED_LENGTH,
    POSITION_OPERATIONS,
    Blocks,
    Places,
)
from cumulon.tiles.block_builder import BlockBuilder
from cumulon.tiles.grid import Index, Mask, Tile, even_cuts
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, as_dense, is_sparse

_SOURCE, _POSITIONS = range(2)
_Tiles = Iterator[tuple[Index, AnyTile]]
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

    def scalar_operations(self, operands: Sequence[Sized], result: Sized) -> float:
        return POSITION_OPERATIONS * entries(operands[_POSITIONS]) + 0.5 * entries(result)

    def position_tiles(self, wanted: Sequence[Index]) -> Sequence[Index]:
        return wanted

    def source_rounds(self, frame: Frame, part: int, columns: set[int]) -> Iterator[list[Index]]:
        return ([(k, j) for j in sorted(columns)] for k in frame.inner(part))

    def rounds(self, frame: Frame, part: int, wanted: Sequence[Index]) -> Iterator[list[Term]]:
        yield from ([Term(((_POSITIONS, at),), None)] for at in self.position_tiles(wanted))
        for tiles in self.source_rounds(frame, part, {j for _, j in wanted}):
            yield [Term(((_SOURCE, at),), None) for at in tiles]

    @abstractmethod
    def picked(
        self, frame: Frame, blocks: Blocks, positions: dict[Index, Tile], source: _Tiles
    ) -> _Tiles:
        """The blocks of the result, from those of the positions, which it may drop."""

    def combine(self, frame: Frame, wanted: Sequence[Index], fed: Fed) -> dict[Index, AnyTile]:
        blocks = Blocks(frame.result.grid, wanted)
        tiles = ((term.needs[0][1], tile) for term, (tile,) in fed)
        positions: dict[Index, Tile] = {}
        for (i, j), tile in islice(tiles, len(self.position_tiles(wanted))):
            number, rows = blocks.place(i)
            if (number, j) not in positions:
                positions[number, j] = np.full((blocks.shape((number, j))[0], tile.shape[1]), -1)
            positions[number, j][rows] = as_dense(tile)
        made = self.picked(frame, blocks, positions, tiles)
        return dict(cut for at, block in made for cut in blocks.cut(at, block))


@dataclass(frozen=True)
class PickRows(Pick, Contraction):
    """Whole rows, by a column of positions."""

    def result_shape(self, source: Sized, positions: Sized) -> tuple[int, int] | None:
        return (positions.shape[0], source.shape[1]) if positions.shape[1] == 1 else None

    def density(self, expr: Expression) -> float | None:
        return expr.inputs[_SOURCE].density

    @property
    def keeps_stored_zeros(self) -> bool:
        return True

    def accesses(self, operands: Sequence[Sized]) -> list[Access]:
        return [
            Access(_SOURCE, Axis.INNER, Axis.COLUMNS),
            Access(_POSITIONS, Axis.ROWS, Axis.WHOLE),
        ]

    def position_tiles(self, wanted: Sequence[Index]) -> Sequence[Index]:
        return sorted({(i, 0) for i, _ in wanted})

    def picked(
        self, frame: Frame, blocks: Blocks, positions: dict[Index, Tile], source: _Tiles
    ) -> _Tiles:
        grid, (_, dtype, sparse) = frame.operands[_SOURCE].grid, frame.result
        if not sparse and grid.shape[1] == 1 and grid.shape[0] <= MAX_JOINED_LENGTH * frame.parts:
            return _from_joined_vector(frame, positions, source)
        places = Places(grid)
        requests: defaultdict[int, list[tuple[int, Tile, Tile]]] = defaultdict(list)
        for number, j in list(positions):
            for k, fill, take in places.of_rows(positions.pop((number, j))[:, 0]):
                requests[k].append((number, fill, take))
        builders = {at: BlockBuilder(blocks.shape(at), dtype, sparse) for at in blocks.tiles}
        for at in builders if frame.parts > 1 and not sparse else ():
            builders[at].put(_ALL, _ALL, _NOTHING)
        for (k, j), tile in source:
            rows = _for_looking_up(tile) if k in requests else tile
            for number, fill, take in requests.get(k, ()):
                if (number, j) in builders:
                    builders[number, j].put(fill, _ALL, rows[take])
        return ((at, builders.pop(at).finished()) for at in blocks.tiles)

    def describe(self, operands: Sequence[str]) -> str:
        return f"{operands[0]}[{operands[1]}]"


@dataclass(frozen=True)
class _PickEach(Pick, ABC):
    """One element for each position."""

    @abstractmethod
    def locate(
        self, places: Places, at: Index, positions: Tile
    ) -> Iterator[tuple[Index, Tile, Tile, Tile]]:
        """As `Places.of_elements`, for that block of the positions."""

    def picked(
        self, frame: Frame, blocks: Blocks, positions: dict[Index, Tile], source: _Tiles
    ) -> _Tiles:
        places = Places(frame.operands[_SOURCE].grid)
        requests: defaultdict[Index, list[tuple[Index, Tile, Tile, Tile]]] = defaultdict(list)
        for at in blocks.tiles:
            for index, fill, rows, columns in self.locate(places, at, positions.pop(at)):
                requests[index].append((at, fill, rows, columns))
        nothing = _NOTHING.astype(frame.result.dtype)
        made = {at: np.full(blocks.shape(at), nothing) for at in blocks.tiles}
        for index, tile in source:
            elements = _for_looking_up(tile) if index in requests else tile
            for at, fill, rows, columns in requests.pop(index, ()):
                made[at].reshape(-1)[fill] = as_dense(elements[rows, columns])
        return ((at, made.pop(at)) for at in blocks.tiles)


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

    def source_rounds(self, frame: Frame, part: int, columns: set[int]) -> Iterator[list[Index]]:
        across = range(frame.operands[_SOURCE].grid.counts[1])
        return ([at] for at in product(frame.inner(part), across))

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


def _from_joined_vector(frame: Frame, positions: dict[Index, Tile], source: _Tiles) -> _Tiles:
    tiles = dict(source)
    nothing = np.full((1, 1), _NOTHING if frame.parts > 1 else 0).astype(frame.result.dtype)
    start = frame.operands[_SOURCE].grid.rows[min(tiles)[0]] if tiles else 0
    joined = hold(np.concat([*map(tiles.pop, sorted(tiles)), nothing])[:, 0])
    for at in list(positions):
        # As an unsigned number, a position before the start lies past the end too.
        places = (positions.pop(at) - start).view(np.uint64)
        yield at, joined.take(np.minimum(places, len(joined) - 1, out=places).view(np.int64))


def _for_looking_up(tile: AnyTile) -> AnyTile:
    return tile.tocsr() if is_sparse(tile) else tile
