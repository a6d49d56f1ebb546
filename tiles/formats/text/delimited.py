"""CSV and TSV files. Opening streams through one to check and index it; nodes parse blocks."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import EMPTY_CSV_PATTERN
from cumulon.tiles.formats.opened import FileSource, OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.row_cache import read_cached
from cumulon.tiles.formats.text.cells import Cells, Layout
from cumulon.tiles.formats.text.csv_layout import COMMENT, find_csv_layout
from cumulon.tiles.formats.text.number_style import NumberStyle, missing_cells_warning, trimmed
from cumulon.tiles.formats.text.rows import SAMPLE_CHARS, blank_out, empty_row_pattern
from cumulon.tiles.formats.text.streams import BLOCK_CHARS, open_text, read_block
from cumulon.tiles.formats.text.text_blocks import TextBlock, TextBlocks
from cumulon.tiles.grid import Region, Tile
from cumulon.tiles.io.locations import Location

MAX_ROW_LABELS = 1_000_000
_BLOCKS_PER_FILE = 2048
"""Larger files get larger blocks, since the index of blocks is sent with each task that loads."""


@dataclass(frozen=True, eq=False)
class CsvSource(FileSource):
    text: TextBlocks = field(repr=False)
    layout: Layout
    row_cuts: NDArray[np.int64]
    shape: tuple[int, ...]
    keep_empty_rows: bool | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.float64)

    def read(self, region: Region) -> Tile:
        return read_cached(self, region)

    def decode(self, blocks: range) -> Iterator[Tile]:
        with self.text.file.reading():
            for text in self.text.read(self.token, blocks):
                cells = _split(text, self.layout, self.keep_empty_rows, 1)
                yield cells.numbers(self.layout.positions)[0]


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, lambda file: _open_csv(file, options))


def _open_csv(file: Location, options: Options) -> OpenedMatrix:
    with open_text(file, options.encoding, options.skip_rows or 0) as stream:
        sample = read_block(stream, SAMPLE_CHARS)
        # However wide the rows are, the sample needs a few of them.
        sample += "".join(read_block(stream, 0) for _ in range(8 - sample.count("\n")))
    if (empty := EMPTY_CSV_PATTERN.fullmatch(sample)) and "0" in empty.groups():
        rows, columns = map(int, empty.groups())
        layout = Layout(file, ",", NumberStyle(), columns, range(columns))
        cuts = np.array([0, rows])
        return OpenedMatrix(CsvSource(TextBlocks(file, None, ()), layout, cuts, (rows, columns)))
    return _scan(file, sample, options)


def _scan(file: Location, sample: str, options: Options) -> OpenedMatrix:
    """One pass over a file, so that a bad cell is found before a run pays for machines."""
    layout, index_column, empty_columns = find_csv_layout(file, sample, options)
    line, blocks, row_cuts, index, missing_cells = layout.first_line, [], [0], [], 0
    block_chars = max(BLOCK_CHARS, file.size_bytes // _BLOCKS_PER_FILE)
    with open_text(file, options.encoding, line - 1) as stream:
        position = stream.tell()
        while text := read_block(stream, block_chars):
            cells = _split(text, layout, options.keep_empty_rows, line)
            missing_cells += cells.numbers(layout.positions)[1]
            row_cuts.append(row_cuts[-1] + cells.row_count)
            if empty_columns:
                filled = pc.not_equal(trimmed(cells.take(empty_columns)), "")
                if (cell := pc.index(filled, True).as_py()) >= 0:
                    raise cells.error(empty_columns, cell, "a value in a column that starts empty")
            if index_column is not None:
                cells.refuse_repeated_header(range(index_column, layout.width))
                if row_cuts[-1] <= MAX_ROW_LABELS:
                    index.append(cells.ids(index_column))
            blocks.append(TextBlock.of(position, text))
            line, position = line + text.count("\n"), stream.tell()
    source = CsvSource(
        TextBlocks(file, options.encoding, tuple(blocks)),
        layout._replace(names=None),  # Nodes do not need them, and they may be many.
        np.array(row_cuts),
        (row_cuts[-1], len(layout.positions)),
        options.keep_empty_rows,
    )
    warnings = [missing_cells_warning(file, missing_cells)] if missing_cells else []
    if empty_columns and not layout.names:
        warnings.append(
            f"the matrix file {file} has no values in the columns {listed(empty_columns)}, left "
            "out; columns=slice(None) reads them as NaN"
        )
    row_labels = _as_labels(index) if index and row_cuts[-1] <= MAX_ROW_LABELS else None
    names = np.array(layout.names, object)[list(layout.positions)] if layout.names else None
    return OpenedMatrix(source, row_labels, names, tuple(warnings))


def _split(text: str, layout: Layout, keep_empty_rows: bool | None, first_line: int) -> Cells:
    """pandas writes a row of NaN just as a spreadsheet writes a gap, so only the user can tell."""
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
    return Cells(layout, text, first_line)


def _as_labels(blocks: list[Any]) -> NDArray[Any]:
    labels = pa.concat_arrays(blocks)
    are_whole = not pc.match_substring_regex(labels, r"^(0|-?[1-9]\d{0,17})$").false_count
    return np.array(labels.cast(pa.int64()) if are_whole else labels)
