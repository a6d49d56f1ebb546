"""Splits a block of lines into cells with Arrow, for CSV files, edge lists and triplets."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.text.number_style import NumberStyle, trimmed
from cumulon.tiles.formats.text.rows import open_quote_error, single_spaced, split_rows, width_error
from cumulon.tiles.grid import Floats


class Layout(NamedTuple):
    """How to read the rows of one file."""

    file: object
    delimiter: str
    style: NumberStyle
    width: int
    positions: Sequence[int]
    """The columns to read."""
    first_line: int = 1
    names: list[str] | None = None
    starts_with_text: bool = False
    """Whether rows start with a name, which may then look like a comment: "# of rooms"."""
    id_column: int | None = None
    id_advice: str = ""
    """For a bad cell, if its column may be one of ids."""


class Cells:
    """The cells of a block of lines, as one Arrow array of strings, row after row."""

    def __init__(self, layout: Layout, text: str, first_line: int) -> None:
        self.layout, self._text, self._first_line = layout, text, first_line
        delimiter, width = layout.delimiter, layout.width
        split = _split_quoted if '"' in text else _split_unquoted
        try:
            self._cells = cells = split(single_spaced(text, delimiter), delimiter, width)
        except pa.ArrowInvalid:
            for row in split_rows(text, delimiter, first_line):
                if len(row.cells) != width:
                    raise width_error(row, width) from None
            raise
        self.row_count = len(cells) // width
        # Arrow lets a quote that is never closed take in all the lines after it.
        if len(cells) and cells[-1].as_py().endswith("\n") and not text.rstrip().endswith('"'):
            raise open_quote_error(self._line_of(self.row_count - 1))

    def take(self, positions: Sequence[int]) -> Any:
        """The cells of these columns, row after row."""
        if positions == range(self.layout.width):
            return self._cells
        row_starts = np.arange(0, len(self._cells), self.layout.width)
        return self._cells.take(np.add.outer(row_starts, positions).ravel())

    def numbers(self, positions: Sequence[int]) -> tuple[Floats, int]:
        """As `NumberStyle.parse`, with errors that name the line and the column."""
        return self.layout.style.parse(self.take(positions), partial(self.error, positions))

    def ids(self, position: int) -> Any:
        """A column without the spaces and the pairs of quotes around its cells, as in `a, "b"`."""
        ids = self._without_spaces(position)
        if pc.starts_with(ids, '"').true_count:
            return pc.replace_substring_regex(ids, r'(?s)^"(.*)"$', r"\1")
        return ids

    def first_blank(self, position: int) -> int | None:
        """The first row that has nothing in that column, not even a pair of quotes."""
        row: int = pc.index(self._without_spaces(position), "").as_py()
        return row if row >= 0 else None

    def _without_spaces(self, position: int) -> Any:
        return pc.utf8_trim(self.take([position]), " \t\N{NO-BREAK SPACE}")

    def refuse_repeated_header(self, positions: Sequence[int]) -> None:
        """Files that were joined with `cat` repeat their header, which may read as data."""
        names, rows = self.layout.names or [], np.arange(self.row_count)
        for position in positions:
            cells = trimmed(self._cells.take(rows * self.layout.width + position))
            rows = rows[np.asarray(pc.equal(cells, names[position]))]
            if not rows.size:
                return
        advice = "Remove it, or load the parts as a folder"
        raise BadValueError(f"{self.place(rows[0])}: the header is repeated. {advice}")

    def place(self, row: int) -> str:
        return f"the matrix file {self.layout.file}, line {self._line_of(row)}"

    def error(self, positions: Sequence[int], index: int, problem: str) -> BadValueError:
        """About the cell `index` of `take(positions)`."""
        row, column = index // len(positions), positions[index % len(positions)]
        name = self.layout.names and self.layout.names[column]
        return BadValueError(
            f"{self.place(row)}, column {name or column!r}: {problem}. Choose the columns to read "
            "with columns=, or skip lines above the table with skip_rows=" + self.layout.id_advice
        )

    def _line_of(self, row: int) -> int:
        rows = split_rows(self._text, self.layout.delimiter, self._first_line)
        return next(islice(rows, row, None)).line


def _split_unquoted(text: str, delimiter: str, width: int) -> Any:
    """Arrow's CSV reader has a cost for each column, which makes it far slower on wide files."""
    lines = pc.split_pattern(pa.array([text]), "\n").flatten()
    rows = pc.split_pattern(lines.filter(pc.not_equal(lines, "")), delimiter)
    if pc.not_equal(rows.value_lengths(), width).true_count:
        raise pa.ArrowInvalid("its rows differ in length")
    return rows.flatten()


def _split_quoted(text: str, delimiter: str, width: int) -> Any:
    names, content = list(map(str, range(width))), text.encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    by_column = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    return by_column.take(np.arange(len(by_column)).reshape(width, -1).T.ravel())
