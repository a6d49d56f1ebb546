"""Cutting the lines of a text table into cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.text.cells import looks_numeric
from cumulon.tiles.units import format_count

WHITESPACE = " "
"""As a delimiter, any run of spaces and tabs."""

INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?")
"""pandas writes no name above an index, and makes one up when it reads that file."""

SAMPLE_CHARS = 2**15
_DELIMITERS = (";", "\t", "|", ",")


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


def rows_of(text: str, delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """Every row but blank lines. This is the slow way, for samples and for placing errors."""
    reader = csv.reader(
        io.StringIO(_spaced(text, delimiter)), delimiter=delimiter, skipinitialspace=True
    )
    line = first_line
    try:
        for cells in reader:
            if cells:
                yield Row(line, first_line + reader.line_num - 1, [cell.strip() for cell in cells])
            line = first_line + reader.line_num
    except csv.Error:
        raise _open_quote(line) from None


def line_of_row(text: str, delimiter: str, first_line: int, row: int) -> int:
    return next(islice(rows_of(text, delimiter, first_line), row, None)).line


def find_delimiter(sample: str, options: Options) -> str:
    """The one that splits the later lines, which are past any title, into the most numbers."""
    if options.delimiter:
        return options.delimiter
    lines = [line[:2000] for line in sample.split("\n") if re.search(r"\w", line)]
    later = "\n".join(lines[len(lines) // 2 :][:50])
    scores: dict[str, int] = {}
    for delimiter in (*_DELIMITERS, WHITESPACE):
        is_taken = delimiter in (options.decimal, options.thousands) and '"' not in later
        if is_taken or (scores and delimiter == WHITESPACE):
            continue
        rows = [row.cells for row in rows_of(later, delimiter)]
        if rows and 2 * sum(len(cells) > 1 for cells in rows) >= len(rows):
            scores[delimiter] = sum(looks_numeric(cell) for cells in rows for cell in cells)
    one_column = "\t" if "," in (options.decimal, options.thousands) else ","
    return max(scores, key=scores.__getitem__, default=one_column)


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells, first among the rows that have a number."""
    every = Counter(len(row.cells) for row in rows)
    numeric = Counter(len(row.cells) for row in rows if any(map(looks_numeric, row.cells)))
    return max(every, key=lambda width: (numeric[width], every[width], width), default=0)


def blank_out(text: str, pattern: str, replacement: str = "") -> tuple[str, int]:
    """Replace and count the lines that match. The other lines keep their numbers."""
    ended = text if text.endswith("\n") or not text else f"{text}\n"
    # A pattern that starts with a literal is searched for much faster than one with "^".
    result, count = re.subn(rf"\n(?:{pattern})(?=\n)", lambda _: f"\n{replacement}", f"\n{ended}")
    return result[1:], count


def empty_row_pattern(delimiter: str) -> str:
    return rf'(?:[ \t{re.escape(delimiter)}]|"")++'


def split_cells(text: str, delimiter: str, width: int, first_line: int) -> Any:
    """An Arrow array of the cells, row after row. Blank lines are passed over."""
    spaced = _spaced(text, delimiter)
    try:
        cells = (_split_quoted if '"' in text else _split_plain)(spaced, delimiter, width)
    except pa.ArrowInvalid:
        for row in rows_of(text, delimiter, first_line):
            if len(row.cells) != width:
                raise ValueError(ragged(row, width)) from None
        raise
    # PyArrow lets a quote that is never closed take in all the lines after it.
    if len(cells) and cells[-1].as_py().endswith("\n") and not text.rstrip().endswith('"'):
        raise _open_quote(line_of_row(text, delimiter, first_line, len(cells) // width - 1))
    return cells


def _open_quote(line: int) -> ValueError:
    return ValueError(f"line {line:,} has a cell that does not end; is a quote left open?")


def ragged(row: Row, width: int) -> str:
    return (
        f"line {row.line:,} has {format_count(len(row.cells), 'cell')} where other rows have "
        f"{width:,}: {row.cells[0][:40]!r}{', ...' * (len(row.cells) > 1)}. If the table was "
        "misjudged, pass delimiter= or skip_rows="
    )


def header_or_data(file: object, row: Row) -> BadValueError:
    return BadValueError(
        f"line {row.line:,} of the matrix file {file} may be a header or data: "
        f"{listed([cell[:40] for cell in row.cells])}. Pass header=True or header=False; if it is "
        f"a title, skip_rows={row.last_line}"
    )


def take_columns(cells: Any, width: int, positions: Sequence[int]) -> Any:
    if positions == range(width):
        return cells
    return cells.take(np.add.outer(np.arange(0, len(cells), width), positions).ravel())


def lines_of(text: str) -> Any:
    """An Arrow array of the lines that are not blank."""
    lines = pc.split_pattern(pa.array([text]), "\n").flatten()
    return lines.filter(pc.not_equal(lines, ""))


def _split_plain(text: str, delimiter: str, width: int) -> Any:
    rows = pc.split_pattern(lines_of(text), delimiter)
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


def _spaced(text: str, delimiter: str) -> str:
    """With whitespace as the delimiter, exactly one space between cells and none around them."""
    if delimiter != WHITESPACE:
        return text
    text = re.sub("  +", " ", text.replace("\t", " "))
    return text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")
