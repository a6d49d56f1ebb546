"""CSV and TSV files. Opening streams through one to check and index it; nodes parse blocks."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import EMPTY_CSV_PATTERN
from cumulon.tiles.formats.decoded_rows import read_decoded
from cumulon.tiles.formats.locations import Location
from cumulon.tiles.formats.opened import FileSource, Opened, as_labels, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.cells import BadCell, NumberStyle, trimmed
from cumulon.tiles.formats.text.csv_layout import COMMENT, CsvLayout, Table, find_table
from cumulon.tiles.formats.text.splitting import (
    SAMPLE_CHARS,
    blank_out,
    empty_row_pattern,
    line_of_row,
    split_cells,
    take_columns,
)
from cumulon.tiles.formats.text.streams import (
    BLOCK_CHARS,
    open_text,
    read_block,
    skip_lines,
)
from cumulon.tiles.formats.text.text_blocks import TextBlock, TextBlocks
from cumulon.tiles.grid import Region, Tile
from cumulon.tiles.units import format_count

MAX_ROW_LABELS = 1_000_000
_BLOCKS_PER_FILE = 2048
"""Larger files get larger blocks, since the index of blocks goes out with each load."""


@dataclass(frozen=True, eq=False)
class CsvSource(FileSource):
    text: TextBlocks = field(repr=False)
    layout: CsvLayout
    row_cuts: NDArray[np.int64]
    shape: tuple[int, ...]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.float64)

    def read(self, region: Region) -> Tile:
        return read_decoded(self, region)

    def decode(self, blocks: range) -> Iterator[Tile]:
        layout = self.layout
        with self.text.file.reading():
            for text in self.text.read(self.token, blocks):
                cells = split_cells(_tidied(text, layout)[0], layout.delimiter, layout.width, 1)
                yield layout.style.parse(take_columns(cells, layout.width, layout.positions))[0]


def open_files(location: Location, files: list[Location], options: Options) -> Opened:
    return stack_files(files, lambda file: _open_csv(file, options))


def _open_csv(file: Location, options: Options) -> Opened:
    with open_text(file, options.encoding) as stream:
        skip_lines(stream, options.skip_rows or 0)
        sample = read_block(stream, SAMPLE_CHARS)
        # However wide the rows are, a few of them.
        sample += "".join(read_block(stream, 0) for _ in range(8 - sample.count("\n")))
    if (empty := EMPTY_CSV_PATTERN.fullmatch(sample)) and "0" in empty.groups():
        rows, columns = map(int, empty.groups())
        layout = CsvLayout(",", NumberStyle(), columns, range(columns), False)
        cuts = np.array([0, rows])
        return Opened(CsvSource(TextBlocks(file, None, ()), layout, cuts, (rows, columns)))
    scan = _Scan(file, find_table(file, sample, options))
    with open_text(file, options.encoding) as stream:
        return scan.run(stream, options.encoding)


def _tidied(text: str, layout: CsvLayout) -> tuple[str, int]:
    """Without comments and, unless they are kept, empty rows. Also how many of those it had."""
    if layout.width == 1:
        # pandas writes a lone missing value as "", and spreadsheets as a blank line.
        if layout.keep_empty_rows:
            text, _ = blank_out(text, r"[ \t]*+", '""')
        empty_rows = blank_out(text.rstrip(), r"[ \t]*+")[1]
        text, _ = blank_out(text, r"[ \t]++")
    else:
        text, _ = blank_out(text, " ++" if layout.delimiter == "\t" else r"[ \t]++")
        kept = layout.delimiter.join(['""'] * layout.width) if layout.keep_empty_rows else ""
        text, empty_rows = blank_out(text, empty_row_pattern(layout.delimiter), kept)
    # Where rows start with names, one may be "# of rooms".
    if "#" in text and 0 in layout.positions:
        text, _ = blank_out(text, COMMENT)
    return text, 0 if layout.keep_empty_rows else empty_rows


class _Scan:
    """One pass over a file, so that a bad cell is found before a run pays for machines."""

    def __init__(self, file: Location, table: Table) -> None:
        self.file, self.table, self.layout = file, table, table.layout
        self.line = table.first_line
        self.row_cuts = [0]
        self.missing_cells = self.empty_rows = 0
        self.index: list[Any] = []

    def run(self, stream: IO[str], encoding: str | None) -> Opened:
        skip_lines(stream, self.line - 1)
        blocks = []
        block_chars = max(BLOCK_CHARS, self.file.size_bytes // _BLOCKS_PER_FILE)
        position = stream.tell()
        while text := read_block(stream, block_chars):
            blocks.append(TextBlock.of(position, text))
            self._check(text)
            self.line += text.count("\n")
            position = stream.tell()
        source = CsvSource(
            TextBlocks(self.file, encoding, tuple(blocks)),
            self.layout,
            np.array(self.row_cuts),
            (self.row_cuts[-1], len(self.layout.positions)),
        )
        names = self.table.names
        labels = as_labels([names[n] for n in self.layout.positions]) if names else None
        return Opened(source, self._row_labels(), labels, self._warnings())

    def _check(self, text: str) -> None:
        layout, table = self.layout, self.table
        text, empty_rows = _tidied(text, layout)
        cells = split_cells(text, layout.delimiter, layout.width, self.line)
        try:
            _, missing_cells = layout.style.parse(
                take_columns(cells, layout.width, layout.positions)
            )
        except BadCell as bad:
            advice = layout.style.advice(bad.text) or (
                "Choose the columns of numbers with columns=, by name or position; or pass over "
                "the lines above the numbers with skip_rows="
            )
            problem = f"{bad.text[:60]!r} is not a number. {advice}"
            raise self._error(text, layout.positions, bad.index, problem) from None
        if table.margins:
            filled = pc.not_equal(trimmed(take_columns(cells, layout.width, table.margins)), "")
            if filled.true_count:
                problem = "a value in a column that starts empty. Choose the columns with columns="
                raise self._error(text, table.margins, pc.index(filled, True).as_py(), problem)
        self.row_cuts.append(self.row_cuts[-1] + len(cells) // layout.width)
        self.missing_cells += missing_cells
        self.empty_rows += empty_rows
        if table.index_position is not None and self.row_cuts[-1] <= MAX_ROW_LABELS:
            self.index.append(trimmed(take_columns(cells, layout.width, [table.index_position])))

    def _error(self, text: str, positions: Any, cell: int, problem: str) -> BadValueError:
        row, place = divmod(cell, len(positions))
        line = line_of_row(text, self.layout.delimiter, self.line, row)
        name = self.table.names[positions[place]] if self.table.names else ""
        column = repr(name) if name else positions[place]
        return BadValueError(
            f"the matrix file {self.file}, line {line}, column {column}: {problem}"
        )

    def _row_labels(self) -> NDArray[Any] | None:
        if not self.index or self.row_cuts[-1] > MAX_ROW_LABELS:
            return None
        labels = pa.concat_arrays(self.index)
        if not pc.match_substring_regex(labels, r"^(0|-?[1-9]\d{0,17})$").false_count:
            labels = labels.cast(pa.int64())
        return np.array(labels.to_numpy(zero_copy_only=False))

    def _warnings(self) -> tuple[str, ...]:
        warnings = list(self.table.warnings)
        if self.missing_cells:
            cells = format_count(self.missing_cells, "empty cell")
            warnings.append(f"the matrix file {self.file} has {cells}, read as NaN")
        if self.empty_rows:
            warnings.append(
                f"the matrix file {self.file} has {format_count(self.empty_rows, 'empty row')}, "
                "left out; keep_empty_rows=True reads such rows as NaN"
            )
        return tuple(warnings)
