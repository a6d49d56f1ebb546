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
_ADVICE = (
    "Choose the columns of numbers with columns=, by name or position; or skip the lines "
    "above the numbers with skip_rows="
)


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
        layout = self.layout
        with self.text.file.reading():
            for text in self.text.read(self.token, blocks):
                cells = Cells(layout, _data_lines(text, layout, self.keep_empty_rows), 1)
                yield layout.style.parse(cells.take(layout.positions))[0]


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, lambda file: _open_csv(file, options, file is files[-1]))


def _open_csv(file: Location, options: Options, is_last: bool) -> OpenedMatrix:
    with open_text(file, options.encoding, options.skip_rows or 0) as stream:
        sample = read_block(stream, SAMPLE_CHARS)
        # However wide the rows are, the sample needs a few of them.
        sample += "".join(read_block(stream, 0) for _ in range(8 - sample.count("\n")))
    if (empty := EMPTY_CSV_PATTERN.fullmatch(sample)) and "0" in empty.groups():
        rows, columns = map(int, empty.groups())
        layout = Layout(file, ",", NumberStyle(), columns, range(columns))
        cuts = np.array([0, rows])
        return OpenedMatrix(CsvSource(TextBlocks(file, None, ()), layout, cuts, (rows, columns)))
    scan = _Scan(file, sample, options)
    opened = scan.run()
    if not is_last:
        scan.refuse_empty_rows()
    return opened


def _data_lines(text: str, layout: Layout, keep_empty_rows: bool | None) -> str:
    """The text with its comments blanked out, and its empty rows too unless they are kept."""
    if layout.width > 1:
        text = blank_out(text, " ++" if layout.delimiter == "\t" else r"[ \t]++")
    kept = layout.delimiter.join(['""'] * layout.width) if keep_empty_rows else ""
    text = blank_out(text, _empty_row(layout), kept)
    return blank_out(text, COMMENT) if "#" in text and not layout.starts_with_text else text


def _empty_row(layout: Layout) -> str:
    """A pattern. In a table of one column, spreadsheets write an empty cell as a blank line."""
    if layout.width == 1:
        return r"[ \t]*+"
    blank = " " if layout.delimiter == "\t" else r"[ \t]"
    return rf"(?!{blank}++\n){empty_row_pattern(layout.delimiter)}"


class _Scan:
    """One pass over a file, so that a bad cell is found before a run pays for machines."""

    def __init__(self, file: Location, sample: str, options: Options) -> None:
        self.file, self.options = file, options
        self.layout, self.index_column, self.empty_columns = find_csv_layout(file, sample, options)
        self.line = self.layout.first_line
        self.row_cuts = [0]
        self.missing_cells = 0
        self.first_empty_line: int | None = None
        self.index: list[Any] = []

    def refuse_empty_rows(self) -> None:
        """Called when rows follow them: pandas writes a row of NaN as a spreadsheet does a gap."""
        if self.first_empty_line is not None:
            raise BadValueError(
                f"line {self.first_empty_line:,} of the matrix file {self.file} is an empty row, "
                "which may be missing values or only a gap. Pass keep_empty_rows=True to read "
                "such rows as NaN, or keep_empty_rows=False to leave them out"
            )

    def run(self) -> OpenedMatrix:
        layout, blocks = self.layout, []
        block_chars = max(BLOCK_CHARS, self.file.size_bytes // _BLOCKS_PER_FILE)
        with open_text(self.file, self.options.encoding, self.line - 1) as stream:
            position = stream.tell()
            while text := read_block(stream, block_chars):
                blocks.append(TextBlock.of(position, text))
                self._check(text)
                self.line += text.count("\n")
                position = stream.tell()
        source = CsvSource(
            TextBlocks(self.file, self.options.encoding, tuple(blocks)),
            layout._replace(names=None),  # Nodes do not need them, and they may be many.
            np.array(self.row_cuts),
            (self.row_cuts[-1], len(layout.positions)),
            self.options.keep_empty_rows,
        )
        labels = np.array(layout.names, object)[list(layout.positions)] if layout.names else None
        return OpenedMatrix(source, self._row_labels(), labels, tuple(self._warnings()))

    def _check(self, written: str) -> None:
        text = _data_lines(written, self.layout, self.options.keep_empty_rows)
        if self.options.keep_empty_rows is None:
            self._check_empty_rows(written, text)
        cells = Cells(self.layout, text, self.line)
        self.missing_cells += cells.numbers(self.layout.positions, _ADVICE)[1]
        self.row_cuts.append(self.row_cuts[-1] + cells.row_count)
        if self.empty_columns:
            filled = pc.not_equal(trimmed(cells.take(self.empty_columns)), "")
            if filled.true_count:
                problem = "a value in a column that starts empty. Choose the columns with columns="
                raise cells.error(self.empty_columns, pc.index(filled, True).as_py(), problem)
        if self.index_column is not None:
            cells.refuse_repeated_header(range(self.index_column, self.layout.width))
            if self.row_cuts[-1] <= MAX_ROW_LABELS:
                self.index.append(cells.ids(self.index_column))

    def _check_empty_rows(self, written: str, data: str) -> None:
        if self.first_empty_line is None:
            # No line was blanked out. That tells nothing of one column, whose empty rows are blank.
            if self.layout.width > 1 and len(written) == len(data) and written.endswith("\n"):
                return
            ended = "\n" + written.removesuffix("\n") + "\n"
            if not (empty := re.search(rf"\n(?:{_empty_row(self.layout)})\n", ended)):
                return
            lines_above = ended.count("\n", 0, empty.start())
            self.first_empty_line = self.line + lines_above
            data = data.split("\n", lines_above)[-1]
        if data.strip():
            self.refuse_empty_rows()

    def _row_labels(self) -> NDArray[Any] | None:
        if not self.index or self.row_cuts[-1] > MAX_ROW_LABELS:
            return None
        labels = pa.concat_arrays(self.index)
        if not pc.match_substring_regex(labels, r"^(0|-?[1-9]\d{0,17})$").false_count:
            labels = labels.cast(pa.int64())
        return np.array(labels)

    def _warnings(self) -> Iterator[str]:
        if self.empty_columns and not self.layout.names:
            yield (
                f"the matrix file {self.file} has no values in the columns "
                f"{listed(self.empty_columns)}, left out; columns=slice(None) reads them as NaN"
            )
        if self.missing_cells:
            yield missing_cells_warning(self.file, self.missing_cells)
        if self.first_empty_line is not None and self.layout.width > 1:
            yield (
                f"the matrix file {self.file} ends in empty rows from line "
                f"{self.first_empty_line:,}, left out; keep_empty_rows=True reads them as NaN"
            )
