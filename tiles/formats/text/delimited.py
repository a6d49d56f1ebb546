"""CSV and TSV files. Opening streams through one to check and index it; nodes parse blocks."""

import re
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
from cumulon.tiles.formats.opened import FileSource, OpenedMatrix, as_labels, stack_files
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.text.cells import BadCell, NumberStyle, as_ids, trimmed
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
from cumulon.tiles.io.locations import Location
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
                cells = split_cells(_tidied(text, layout), layout.delimiter, layout.width, 1)
                yield layout.style.parse(take_columns(cells, layout.width, layout.positions))[0]


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, lambda file: _open_csv(file, options, file is files[-1]))


def _open_csv(file: Location, options: Options, is_last: bool) -> OpenedMatrix:
    with open_text(file, options.encoding) as stream:
        skip_lines(stream, options.skip_rows or 0)
        sample = read_block(stream, SAMPLE_CHARS)
        # However wide the rows are, a few of them.
        sample += "".join(read_block(stream, 0) for _ in range(8 - sample.count("\n")))
    if (empty := EMPTY_CSV_PATTERN.fullmatch(sample)) and "0" in empty.groups():
        rows, columns = map(int, empty.groups())
        layout = CsvLayout(",", NumberStyle(), columns, range(columns), False)
        cuts = np.array([0, rows])
        return OpenedMatrix(CsvSource(TextBlocks(file, None, ()), layout, cuts, (rows, columns)))
    scan = _Scan(file, find_table(file, sample, options), options)
    with open_text(file, options.encoding) as stream:
        opened = scan.run(stream, options.encoding)
    if not is_last:
        scan.refuse_empty_rows()
    return opened


def _tidied(text: str, layout: CsvLayout) -> str:
    """Without comments and, unless they are kept, empty rows."""
    if layout.width > 1:
        text, _ = blank_out(text, " ++" if layout.delimiter == "\t" else r"[ \t]++")
    kept = layout.delimiter.join(['""'] * layout.width) if layout.keep_empty_rows else ""
    text, _ = blank_out(text, _empty_row(layout), kept)
    return blank_out(text, COMMENT)[0] if "#" in text and layout.has_comments else text


def _empty_row(layout: CsvLayout) -> str:
    """A pattern. In a table of one column, spreadsheets write an empty cell as a blank line."""
    if layout.width == 1:
        return r"[ \t]*+"
    blank = " " if layout.delimiter == "\t" else r"[ \t]"
    return rf"(?!{blank}++\n){empty_row_pattern(layout.delimiter)}"


class _Scan:
    """One pass over a file, so that a bad cell is found before a run pays for machines."""

    def __init__(self, file: Location, table: Table, options: Options) -> None:
        self.file, self.table, self.layout = file, table, table.layout
        self.line = table.first_line
        self.row_cuts = [0]
        self.missing_cells = 0
        self.asks_about_empty_rows = options.keep_empty_rows is None
        self.first_empty_line: int | None = None
        self.index: list[Any] = []

    def refuse_empty_rows(self) -> None:
        """For when rows follow them: pandas writes a row of NaN as a spreadsheet does a gap."""
        if self.first_empty_line is not None:
            raise BadValueError(
                f"line {self.first_empty_line:,} of the matrix file {self.file} is an empty row, "
                "which may be missing values or only a gap. Pass keep_empty_rows=True to read "
                "such rows as NaN, or keep_empty_rows=False to leave them out"
            )

    def run(self, stream: IO[str], encoding: str | None) -> OpenedMatrix:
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
        return OpenedMatrix(source, self._row_labels(), labels, self._warnings())

    def _check(self, text: str) -> None:
        layout, table = self.layout, self.table
        written, text = text, _tidied(text, layout)
        if self.asks_about_empty_rows:
            self._check_empty_rows(written, text)
        cells = split_cells(text, layout.delimiter, layout.width, self.line)
        try:
            chosen = take_columns(cells, layout.width, layout.positions)
            values, missing_cells = layout.style.parse(chosen)
            layout.style.check_exact(chosen, values)
        except BadCell as bad:
            advice = layout.style.advice(bad.text) or (
                "Choose the columns of numbers with columns=, by name or position; or pass over "
                "the lines above the numbers with skip_rows="
            )
            problem = f"{bad.problem}. {advice}"
            raise self._error(text, layout.positions, bad.index, problem) from None
        if table.margins:
            filled = pc.not_equal(trimmed(take_columns(cells, layout.width, table.margins)), "")
            if filled.true_count:
                problem = "a value in a column that starts empty. Choose the columns with columns="
                raise self._error(text, table.margins, pc.index(filled, True).as_py(), problem)
        if table.index_position is not None and table.names:
            self._refuse_repeated_header(text, cells, table.index_position)
        self.row_cuts.append(self.row_cuts[-1] + len(cells) // layout.width)
        self.missing_cells += missing_cells
        if table.index_position is not None and self.row_cuts[-1] <= MAX_ROW_LABELS:
            self.index.append(as_ids(take_columns(cells, layout.width, [table.index_position])))

    def _refuse_repeated_header(self, text: str, cells: Any, index_position: int) -> None:
        """Files that pandas saved and `cat` joined repeat a header that reads as numbers."""
        width, names = self.layout.width, list(self.table.names or ())
        labels = trimmed(take_columns(cells, width, [index_position]))
        for row in pc.indices_nonzero(pc.equal(labels, names[index_position])).to_pylist():
            if trimmed(cells.slice(row * width, width)).to_pylist() == names:
                problem = "the header is there again. Remove it, or load the parts as a folder"
                raise self._error(text, [index_position], row, problem)

    def _check_empty_rows(self, written: str, tidied: str) -> None:
        rest = tidied
        if self.first_empty_line is None:
            # Tidying only blanks lines, and in one column an empty row is blank already.
            if self.layout.width > 1 and len(written) == len(tidied) and written.endswith("\n"):
                return
            ended = "\n" + written.removesuffix("\n") + "\n"
            if not (empty := re.search(rf"\n(?:{_empty_row(self.layout)})\n", ended)):
                return
            lines_above = ended.count("\n", 0, empty.start())
            self.first_empty_line = self.line + lines_above
            rest = tidied.split("\n", lines_above)[-1]
        if rest.strip():
            self.refuse_empty_rows()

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
        warnings = []
        if self.table.margins and not self.table.names:
            warnings.append(
                f"the matrix file {self.file} has no values in the columns "
                f"{listed(self.table.margins)}, left out; columns=slice(None) reads them as NaN"
            )
        if self.missing_cells:
            cells = format_count(self.missing_cells, "empty cell")
            warnings.append(f"the matrix file {self.file} has {cells}, read as NaN")
        if self.first_empty_line is not None and self.layout.width > 1:
            warnings.append(
                f"the matrix file {self.file} ends in empty rows from line "
                f"{self.first_empty_line:,}, left out; keep_empty_rows=True reads them as NaN"
            )
        return tuple(warnings)
