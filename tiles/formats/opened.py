"""What opening a file gives, and how several files become one matrix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError, TooLargeError
from cumulon.tiles.formats.exact import first_rounded, may_round, rounding_error
from cumulon.tiles.formats.limits import MAX_ENTRIES
from cumulon.tiles.formats.reading.file_layout import FileLayout, Sizes
from cumulon.tiles.formats.reading.read_ahead import map_ahead
from cumulon.tiles.formats.reading.reads import Block, RangeSource, Read
from cumulon.tiles.formats.streaming import TileStream
from cumulon.tiles.grid import Region, Tile, axis_overlaps
from cumulon.tiles.ids import IdColumn, JoinedIds
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource, Source, as_matrix
from cumulon.tiles.sparse import as_csr, is_sparse, whole_sparse

_ONE_READ_BYTES = 2**26
STACKING_ADVICE = "It is stacked with files of another dtype; load it on its own"


@dataclass(frozen=True)
class OpenedMatrix:
    source: Source
    row_labels: IdColumn | None = None
    column_labels: NDArray[Any] | IdColumn | None = None
    warnings: tuple[str, ...] = ()

    @property
    def names(self) -> NDArray[Any] | None:
        """Of the columns."""
        labels = self.column_labels
        return labels.array if isinstance(labels, IdColumn) else labels


class FileSource(RangeSource):
    """The base of the dense sources that nodes read themselves."""

    on_driver: ClassVar[bool] = False
    density: ClassVar[None] = None

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...

        @property
        def dtype(self) -> np.dtype[Any]: ...

    def read(self, region: Region) -> Tile:
        """One region alone. For many, a `TileStream` reads much less."""
        with closing(TileStream(self, [region], _ONE_READ_BYTES)) as stream:
            tile: Tile = stream.take(0)
        return tile


@dataclass(frozen=True)
class StackedSource(FileSource):
    """Several files, one below the other."""

    parts: tuple[FileSource, ...]
    row_cuts: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_local: bool

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterator[Read]:
        by_part: dict[int, list[Region]] = {}
        for rows, columns in regions:
            for number, inside, _ in axis_overlaps(self.row_cuts, rows):
                by_part.setdefault(number, []).append((inside, columns))
        # A part may need a request, as for a footer, to know its ranges.
        planned = map_ahead(
            lambda n: self.parts[n].reads(by_part[n], sizes), by_part, self.is_local
        )
        for number, reads in zip(by_part, planned, strict=True):
            yield from (read.then(partial(_lowered, self.row_cuts[number])) for read in reads)

    def file_layout(self, sizes: Sizes) -> FileLayout:
        return FileLayout.stacked([part.file_layout(sizes) for part in self.parts])


def _lowered(rows: int, block: Block) -> Block:
    return block._replace(row=block.row + rows)


@dataclass(frozen=True, eq=False)
class WidenedSource(FileSource):
    """A file of 64-bit integers that is stacked with floats, so each value must be checked."""

    integers: FileSource
    file: Location
    names: NDArray[Any] | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterable[Read]:
        return (read.then(self._checked) for read in self.integers.reads(regions, sizes))

    def file_layout(self, sizes: Sizes) -> FileLayout:
        return self.integers.file_layout(sizes)

    def _checked(self, block: Block) -> Block:
        if (place := first_rounded(values := block.values)) is not None:
            column = block.column + place % values.shape[1]
            name = column if self.names is None else self.names[column]
            raise rounding_error(self.file, name, values.flat[place], STACKING_ADVICE)
        return block


@dataclass(frozen=True)
class ColumnAsVector(FileSource):
    """A vector or a scalar that is stored as one column."""

    column: FileSource
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterable[Read]:
        reads = self.column.reads([region[::-1] for region in regions], sizes)
        return (read.then(Block.transposed) for read in reads)

    def file_layout(self, sizes: Sizes) -> FileLayout:
        layout = self.column.file_layout(sizes)
        return replace(layout, shape=layout.shape[::-1], row_cuts=None, column_cuts=layout.row_cuts)


def check_sparse_shape(file: object, shape: tuple[int, ...], advice: str = "") -> None:
    """Larger ids are unlikely to be positions, and a vector along such an axis would be dense."""
    if max(shape, default=0) > MAX_ENTRIES:
        raise TooLargeError(
            f"the matrix file {file} has shape {shape}; the limit for a sparse file is "
            f"{MAX_ENTRIES:,} rows or columns{advice}"
        )


def stack_files(
    files: Sequence[Location], open_one: Callable[[Location], OpenedMatrix], is_brief: bool = False
) -> OpenedMatrix:
    """Open each file, and stack them by rows. A vector is one row.

    If opening one `is_brief`, and reads only a header, several remote files are opened at once.
    """

    def open_named(file: Location) -> tuple[Location, OpenedMatrix]:
        with file.reading():
            return file, open_one(file)

    opened = list(map_ahead(open_named, files, files[0].is_local or not is_brief))
    # Parts with no rows may not even know their width.
    filled = [pair for pair in opened if as_matrix(pair[1].source.shape)[0]] or opened[:1]
    if len(filled) == 1:
        return filled[0][1]
    _check_alike(filled)
    parts = [part for _, part in filled]
    row_labels = [part.row_labels for part in parts if part.row_labels is not None]
    dtype = np.result_type(*{part.source.dtype for part in parts})
    return OpenedMatrix(
        _stacked([_checked_as(dtype, file, part) for file, part in filled], dtype, files[0]),
        JoinedIds(row_labels) if len(row_labels) == len(parts) else None,
        parts[0].column_labels,
        tuple(warning for part in parts for warning in part.warnings),
    )


def check_width(file: Location, width: int, first_file: Location, first_width: int) -> None:
    if width != first_width:
        raise BadValueError(
            f"cannot stack {file}, of {width:,} columns, under {first_file}, of {first_width:,}"
        )


def _check_alike(parts: Sequence[tuple[Location, OpenedMatrix]]) -> None:
    first_file, first = parts[0]
    width = as_matrix(first.source.shape)[1]
    for file, part in parts[1:]:
        check_width(file, as_matrix(part.source.shape)[1], first_file, width)
        if first.names is None or part.names is None:
            continue
        for expected, found in zip(first.names, part.names, strict=True):
            if expected != found:
                raise BadValueError(
                    f"cannot stack {file} under {first_file}: it has the column {found!r} in the "
                    f"place of {expected!r}. Choose columns by name with columns="
                )


def _checked_as(dtype: np.dtype[Any], file: Location, part: OpenedMatrix) -> Source:
    """Refuses a value that `dtype` would change: at once in memory, and otherwise when read."""
    source = part.source
    if not may_round(source.dtype, dtype):
        return source
    if isinstance(source, FileSource):
        return WidenedSource(source, file, part.names, source.shape, dtype)
    assert isinstance(source, ArraySource)
    entries = source.array.tocoo() if is_sparse(source.array) else None
    values = source.array if entries is None else entries.data
    if (place := first_rounded(values)) is not None:
        column = place % as_matrix(source.shape)[1] if entries is None else int(entries.col[place])
        raise rounding_error(file, column, values.flat[place], STACKING_ADVICE)
    return source


def _stacked(sources: Sequence[Source], dtype: np.dtype[Any], first: Location) -> Source:
    shapes = [as_matrix(source.shape) for source in sources]
    arrays = [source.array for source in sources if isinstance(source, ArraySource)]
    if not arrays:
        cuts = (0, *np.cumsum([rows for rows, _ in shapes]).tolist())
        parts = tuple(source for source in sources if isinstance(source, FileSource))
        return StackedSource(parts, cuts, (cuts[-1], shapes[0][1]), dtype, first.is_local)
    if all(isinstance(array, np.ndarray) for array in arrays):
        return ArraySource(np.vstack(arrays))
    from scipy.sparse import vstack

    tables = (array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True))
    matrices = [table if is_sparse(table) else as_csr(table) for table in tables]
    return ArraySource(whole_sparse(vstack(matrices)))
