"""Finding the table in a CSV file from its first lines: titles, header, index and columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import could_be_names
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.text.cells import NumberStyle, find_number_style, is_text, looks_numeric
from cumulon.tiles.formats.text.splitting import (
    Row,
    blank_out,
    find_delimiter,
    ragged,
    rows_of,
    usual_width,
)

COMMENT = r"#+ [^\n]*|#"
"""Not every line that starts with "#": "#N/A" and "####" are cells, and "#1" may be a name."""

_INDEX_NAMES = ("", "Unnamed: 0")
_WHOLE = re.compile(r"[+-]?\d+")


@dataclass(frozen=True)
class CsvLayout:
    """What a node needs to parse a block of lines."""

    delimiter: str
    style: NumberStyle
    width: int
    positions: range | tuple[int, ...]
    keep_empty_rows: bool


class Table(NamedTuple):
    layout: CsvLayout
    first_line: int
    names: list[str] | None
    index_position: int | None
    margins: list[int]
    """The columns at the sides that are left out as having no name and no values."""
    warnings: tuple[str, ...]


def find_table(file: object, sample: str, options: Options) -> Table:
    """`sample` is the text after `skip_rows`."""
    top = (options.skip_rows or 0) + 1
    if declared := re.match(r"sep=(.)\n", sample):  # as Excel reads it
        sample, top = sample[declared.end() :], top + 1
    body, _ = blank_out(sample, r"#[^\n]*" if sample.startswith("# ") else COMMENT)
    delimiter = options.delimiter or (declared[1] if declared else find_delimiter(body, options))
    if len(delimiter) > 1:
        raise BadValueError(f"the delimiter of a CSV file is one character, not {delimiter!r}")
    rows = [row for row in rows_of(body, delimiter, top) if any(row.cells)]
    if not rows:
        raise BadValueError(f"the matrix file {file} is empty")
    width = usual_width(rows)
    head = _Head(file, rows, width, options)
    header, first_line = head.header_and_first_line(top)
    data = [row for row in rows if row.line >= first_line and len(row.cells) == width]
    _refuse_if_one_column(file, rows, data, delimiter, options)
    names = header.cells if header else _commented_names(sample, delimiter, width, options)
    names = names and _aligned(names, width, data)
    filled = [n for n in range(width) if (names and names[n]) or any(r.cells[n] for r in data)]
    inner = range(filled[0], filled[-1] + 1) if filled else range(width)
    has_index = names is not None and len(inner) > 1 and names[inner[0]] in _INDEX_NAMES
    if options.columns is None:
        positions: Sequence[int] = inner[has_index:]
        if has_index:
            _check_index(file, data, inner[0])
    else:
        positions = options.chosen_columns(names, width, file)
    cells = ((row.line, row.cells[n]) for row in data for n in positions)
    layout = CsvLayout(
        delimiter,
        find_number_style(file, cells, delimiter, options),
        width,
        positions if isinstance(positions, range) else tuple(positions),
        bool(options.keep_empty_rows),
    )
    margins = [n for n in range(width) if n not in inner and options.columns is None]
    if margins and not names:
        head.warnings.append(
            f"the matrix file {file} has no values in the columns {listed(margins)}, left out; "
            "columns=slice(None) reads them as NaN"
        )
    index_position = inner[0] if has_index else None
    return Table(layout, first_line, names, index_position, margins, tuple(head.warnings))


class _Head:
    """The first rows of a file, among which the data begins."""

    def __init__(self, file: object, rows: list[Row], width: int, options: Options) -> None:
        self.file, self.rows, self.width, self.options = file, rows, width, options
        self.warnings: list[str] = []
        full = [row.cells for row in rows if len(row.cells) == width]
        later = [cells for cells in full if any(map(looks_numeric, cells))][-50:]
        self.text_columns = {
            position
            for position, column in enumerate(zip(*later[len(later) // 2 :], strict=True))
            if sum(map(is_text, column)) > sum(map(looks_numeric, column))
        }

    def header_and_first_line(self, top: int) -> tuple[Row | None, int]:
        start = next((n for n, row in enumerate(self.rows) if self._is_data(row)), len(self.rows))
        above = self.rows[: start if self.options.skip_rows is None else min(start, 1)]
        if header := self._fullest(above):
            return self._judge_text_row(header)
        if above and (self.options.skip_rows is not None or sum(map(bool, above[-1].cells)) > 1):
            last = above[-1]
            is_adjacent = start == len(self.rows) or last.last_line + 1 == self.rows[start].line
            if len(last.cells) == self.width:
                return self._judge_text_row(last)
            if is_adjacent:
                raise ValueError(ragged(last, self.width))
        # A row with a name and no values is no title.
        first = next((row for row in self.rows if self._fits(row)), self.rows[0])
        first = min(first, self.rows[min(start, len(self.rows) - 1)])
        if self._is_header_of_numbers(first):
            if len(first.cells) != self.width:
                raise ValueError(ragged(first, self.width))
            return first, first.last_line + 1
        return None, top if first is self.rows[0] else first.line

    def _fits(self, row: Row) -> bool:
        return len(row.cells) == self.width and not any(map(is_text, self._values(row)))

    def _values(self, row: Row) -> list[str]:
        return [cell for n, cell in enumerate(row.cells) if n not in self.text_columns]

    def _is_data(self, row: Row) -> bool:
        values = self._values(row)
        return any(values) and not any(map(is_text, values))

    def _fullest(self, above: list[Row]) -> Row | None:
        """Of the rows as wide as the table, in the last paragraph that has one."""
        best, best_count, next_line = None, 0, None
        for row in reversed(above):
            if best and next_line != row.last_line + 1:
                break
            next_line, count = row.line, sum(map(bool, row.cells))
            is_series = len(row.cells) == self.width == 2 and not row.cells[0]
            is_as_wide = self.width - 1 <= len(row.cells) and not any(row.cells[self.width :])
            if is_as_wide and count >= best_count and (2 * count > self.width or is_series):
                best, best_count = row, count
        return best

    def _judge_text_row(self, row: Row) -> tuple[Row | None, int]:
        if self.options.header is False:
            return None, row.line
        values = self._values(row)
        has_numbers = any(map(looks_numeric, values)) and not could_be_names(row.cells[1:])
        if self.options.header is None and (
            has_numbers or (self.rows == [row] and self.width == 1)
        ):
            text = next(filter(is_text, values))
            raise BadValueError(
                f"line {row.line} of the matrix file {self.file} may be a header, or data with "
                f"the bad cell {text!r}. If it is a header, pass header=True; if a title, "
                f"skip_rows={row.last_line}"
            )
        if len(row.cells) < self.width - 1 or any(row.cells[self.width :]):
            raise ValueError(ragged(row, self.width))
        return row, row.last_line + 1

    def _is_header_of_numbers(self, row: Row) -> bool:
        """pandas names the columns of an array 0, 1, 2, and tables often name theirs by years."""
        if self.options.header is not None:
            return self.options.header
        below = [other.cells for other in self.rows if other.line > row.line]
        if not below or len(row.cells) != self.width:
            return False
        if not row.cells[0] and all(row.cells[1:]) and all(cells[0] for cells in below):
            counts_rows = [cells[0] for cells in below] == list(map(str, range(len(below))))
            is_named = could_be_names(row.cells[1:]) or row.cells[1:] == ["0"]
            if is_named or 0 in self.text_columns or (counts_rows and len(below) > 2):
                return True
        if not could_be_names(self._values(row)):
            return False
        doubt = (
            f"line {row.line} of the matrix file {self.file} counts up from "
            f"{self._values(row)[0]}, as a header may"
        )
        if any(looks_numeric(cell) and not _WHOLE.fullmatch(cell) for cell in below[0]):
            raise BadValueError(f"{doubt}. Pass header=True or header=False")
        self.warnings.append(f"{doubt}. It is read as data; header=True or False settles it")
        return False


def _refuse_if_one_column(
    file: object, rows: list[Row], data: list[Row], delimiter: str, options: Options
) -> None:
    """ "x", "1,5", "2,5" is two columns under a title, or one column with decimal commas."""
    if delimiter != "," or options.delimiter or options.decimal or not data:
        return
    are_pairs = all(re.fullmatch(r"[+-]?\d+,\d+", ",".join(row.cells)) for row in data)
    above = [row for row in rows if row.line < data[0].line]
    is_titled = bool(above) and len(above[-1].cells) == 1
    has_padding = not above and any(re.match(r"0\d", row.cells[-1]) for row in data)
    if are_pairs and (is_titled or has_padding or str(file).endswith(".tsv")):
        raise BadValueError(
            f"line {data[0].line} of the matrix file {file} is {','.join(data[0].cells)!r}, "
            "which may be one number or two. Pass decimal=',' or delimiter=','"
        )


def _commented_names(sample: str, delimiter: str, width: int, options: Options) -> list[str] | None:
    """numpy.savetxt writes its header as a comment."""
    comments = re.match(r"(?:#[^\n]*\n)*#([^\n]*)\n", sample)
    row = next(rows_of(comments[1], delimiter), None) if comments else None
    if row is None or options.header is False or len(row.cells) != width:
        return None
    return row.cells if all(row.cells) else None


def _aligned(names: list[str], width: int, data: list[Row]) -> list[str]:
    """A header one cell short lacks a last delimiter or, as R writes it, the index's name."""
    if len(names) >= width:
        return names[:width]
    return ["", *names] if any(row.cells[-1] for row in data) else [*names, ""]


def _check_index(file: object, data: list[Row], position: int) -> None:
    for row in data:
        if looks_numeric(cell := row.cells[position]) and not _WHOLE.fullmatch(cell):
            raise BadValueError(
                f"column {position} of the matrix file {file} has no name, as an index, but line "
                f"{row.line} has {cell!r} in it. Pass columns=slice({position + 1}, None) to "
                f"leave it out, or columns=slice({position}, None) to keep it"
            )
