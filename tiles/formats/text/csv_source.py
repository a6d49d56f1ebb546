"""Parses the blocks of a CSV file that has been checked and indexed."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.opened import FileSource
from cumulon.tiles.formats.reading.file_layout import FileLayout, Sizes
from cumulon.tiles.formats.reading.ranges import Bytes, FetchedFile, Span, read_range
from cumulon.tiles.formats.reading.reads import Block, Read, hull, range_fetch, split_span
from cumulon.tiles.formats.text.cells import Cells, Layout
from cumulon.tiles.formats.text.csv_layout import COMMENT
from cumulon.tiles.formats.text.rows import (
    blank_out,
    empty_row_pattern,
    guard_quoted,
    unguarded,
)
from cumulon.tiles.formats.text.streams import BLOCK_CHARS, open_text, read_block
from cumulon.tiles.grid import Region, overlapping
from cumulon.tiles.io.locations import Location

MARKS_PER_FILE = 2048
"""In a larger file they are several blocks apart, since they are sent with each task that reads."""
_BUFFER_BYTES, _ID_RANGE_BYTES = 2**16, 2**23


@dataclass(frozen=True, eq=False)
class CsvSource(FileSource):
    file: Location
    layout: Layout
    marks: tuple[int, ...] = field(repr=False)
    """Where parsing can start, as the text stream's `tell` gave it, and then the end."""
    row_cuts: NDArray[np.int64]
    """The row at each mark."""
    shape: tuple[int, ...]
    encoding: str | None = None
    keep_empty_rows: bool | None = None
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.float64)

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterator[Read]:
        file, wanted = self.file, hull(regions)[0]
        if file.is_gzipped:
            # It cannot seek, so it is unzipped from its start, once.
            runs = [overlapping(self.row_cuts, wanted)]
        else:
            needed = dict.fromkeys(
                at for rows, _ in regions for at in overlapping(self.row_cuts, rows)
            )
            # In a run of consecutive numbers, each is the same distance from its place.
            groups = (list(run) for _, run in groupby(enumerate(needed), lambda at: at[1] - at[0]))
            runs = [range(run[0][1], run[-1][1] + 1) for run in groups]
        for run in runs:
            spans = split_span(*self._span(run), sizes.range_bytes)
            yield Read(
                [range_fetch(file, span) for span in spans],
                partial(self._parse, run, wanted, spans),
            )

    def file_layout(self, sizes: Sizes) -> FileLayout:
        (rows, columns), file = self.shape, self.file
        return FileLayout(
            (rows, columns),
            self.dtype.itemsize,
            file.size_bytes,
            file.is_local,
            sizes.range_bytes,
            np.array([0, rows]) if file.is_gzipped else self.row_cuts,
            np.array([0, columns]),
            stops_anywhere=file.is_gzipped or len(self.marks) > MARKS_PER_FILE / 2,
        )

    def _span(self, run: range) -> Span:
        """Only a forecast: CPython keeps a mark's byte in its low 64 bits, but need not."""
        file = self.file
        if file.is_gzipped:
            return 0, file.size_bytes
        start, stop = (self.marks[at] % 2**64 for at in (run.start, run.stop))
        return min(start, file.size_bytes), min(stop + _BUFFER_BYTES, file.size_bytes)

    def _parse(
        self, run: range, wanted: slice, spans: list[Span], contents: Iterator[Bytes], _: object
    ) -> Iterator[Block]:
        for row, cells in self._cells(run, wanted, spans, contents):
            with self.file.reading():
                values = cells.numbers(self.layout.positions)[0]
            yield Block(row, 0, values.reshape(cells.row_count, -1))

    def cells_of(self, rows: slice) -> Iterator[tuple[int, Cells]]:
        """The blocks that have these rows, each after the number of its first row."""
        run = overlapping(self.row_cuts, rows)
        spans = split_span(*self._span(run), _ID_RANGE_BYTES)
        return self._cells(run, rows, spans, (read_range(self.file, *span) for span in spans))

    def _cells(
        self, run: range, wanted: slice, spans: list[Span], contents: Iterator[Bytes]
    ) -> Iterator[tuple[int, Cells]]:
        layout, (row, stop) = self.layout, self.row_cuts[[run.start, run.stop]].tolist()
        fetched = FetchedFile(self.file, spans, partial(next, contents))
        content = io.BufferedReader(fetched, _BUFFER_BYTES)
        with (
            self.file.reading(),
            open_text(self.file, self.encoding, content=content) as stream,
        ):
            stream.seek(self.marks[run.start])
            while row < min(stop, wanted.stop):
                text = read_block(stream, BLOCK_CHARS)
                cells = split_cells(text, layout, self.keep_empty_rows, 1)
                if not text or row + cells.row_count > stop:
                    raise self.file.changed()
                if cells.row_count and row + cells.row_count > wanted.start:
                    yield row, cells
                row += cells.row_count


def split_cells(text: str, layout: Layout, keep_empty_rows: bool | None, first_line: int) -> Cells:
    """pandas writes a row of NaN just as a spreadsheet writes a gap, so only the user can tell."""
    text = guard_quoted(text, layout.delimiter, keeps_edges=layout.id_column is not None)
    empty_row = r"[ \t]*+"  # In a table of one column, an empty cell is a blank line.
    if layout.width > 1:
        text = blank_out(text, " ++" if layout.delimiter == "\t" else r"[ \t]++")
        empty_row = empty_row_pattern(layout.delimiter)
    if keep_empty_rows is not None:
        kept = layout.delimiter.join(['""'] * layout.width) if keep_empty_rows else ""
        text = blank_out(text, empty_row, kept)
    elif empty := re.search(rf"\n(?:{empty_row})\n", "\n" + text.removesuffix("\n") + "\n"):
        line = first_line + text.count("\n", 0, empty.start())
        raise BadValueError(
            f"line {line:,} of the matrix file {layout.file} is an empty row, which may be missing "
            "values or only padding. Pass keep_empty_rows=True to read such rows as NaN, or "
            "keep_empty_rows=False to leave them out"
        )
    if "#" in text and not layout.starts_with_text:
        text = blank_out(text, COMMENT)
    return Cells(layout, unguarded(text), first_line)
