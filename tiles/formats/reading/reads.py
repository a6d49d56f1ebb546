"""What a format tells a stream: which ranges to fetch, and how they become blocks of the matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

from cumulon.tiles.formats.reading.file_layout import FileLayout, Sizes
from cumulon.tiles.formats.reading.ranges import Span, read_range
from cumulon.tiles.formats.reading.read_ahead import Fetch
from cumulon.tiles.formats.reading.spool import Spool
from cumulon.tiles.grid import Region, Tile, even_cuts, overlapping
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sparse import AnyTile


class Block(NamedTuple):
    """Cells of the matrix, from this row and column on. The blocks of a stream do not overlap."""

    row: int
    column: int
    values: Tile

    def transposed(self) -> "Block":
        return Block(self.column, self.row, self.values.T)


class Read(NamedTuple):
    fetches: Sequence[Fetch]
    """They run ahead, in other threads."""
    decode: Callable[[Iterator[Any], Spool], Iterable[Block]]
    """Takes their results in order. It runs in the stream's thread, only as far as is needed."""

    def then(self, change: Callable[[Block], Block]) -> "Read":
        return Read(self.fetches, lambda *given: map(change, self.decode(*given)))


class RangeSource(ABC):
    @abstractmethod
    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterable[Read]:
        """Those that cover the regions, which are not empty, in the order of first need."""

    @abstractmethod
    def file_layout(self, sizes: Sizes) -> FileLayout: ...


class TileSource(ABC):
    """A sparse matrix whose file is cut into tiles already. It is loaded, and never streamed."""

    @abstractmethod
    def tiles(self, regions: Sequence[Region], sizes: Sizes) -> Generator[AnyTile, None, None]:
        """Those of the regions, in order."""

    @abstractmethod
    def file_layout(self, sizes: Sizes) -> FileLayout: ...


def range_fetch(file: Location, span: Span) -> Fetch:
    return Fetch(partial(read_range, file, *span), span[1] - span[0], file.is_local)


def split_span(start: int, stop: int, most_bytes: int) -> list[Span]:
    cuts = even_cuts(stop - start, max(-(-(stop - start) // most_bytes), 1))
    return [(start + first, start + last) for first, last in pairwise(cuts)]


def hull(regions: Sequence[Region]) -> Region:
    rows, columns = (
        slice(min(axis.start for axis in axes), max(axis.stop for axis in axes))
        for axes in zip(*regions, strict=True)
    )
    return rows, columns


def cuts_within(axis: slice, step: int, unit: int = 1) -> list[int]:
    """From end to end, with a cut every `step` units. The file's units start at 0."""
    first = axis.start // unit * unit
    return [axis.start, *range(first + step * unit, axis.stop, step * unit), axis.stop]


def cells_in_order(
    row_cuts: Sequence[int], column_cuts: Sequence[int], regions: Iterable[Region]
) -> Iterator[Region]:
    """The cells of a grid that the regions reach, each once, in the order of first need."""
    seen: set[tuple[int, int]] = set()
    for rows, columns in regions:
        for i, j in product(overlapping(row_cuts, rows), overlapping(column_cuts, columns)):
            if (i, j) not in seen:
                seen.add((i, j))
                yield slice(*row_cuts[i : i + 2]), slice(*column_cuts[j : j + 2])
