"""Finds where the table starts in the first lines of a CSV file, an edge list or triplets.

A row that may be a header or data is an error, since a wrong guess gains or loses a row unnoticed.
"""

import re
from collections.abc import Sequence

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import could_be_names
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.text.cells import Layout
from cumulon.tiles.formats.text.number_style import find_number_style
from cumulon.tiles.formats.text.rows import Row, is_text, looks_numeric, usual_width, width_error

_NO_VALUE = re.compile(r"[\W_]*|#[A-Z/0]+[!?]|Err:\d+|(?i:n[./][ad]\.?|missing)")
"""What people and spreadsheets put in the place of a number: "?", "#DIV/0!", "n.a."."""
_ID_NAME = re.compile(r"([a-z]+[_ ])?id|index|name", re.IGNORECASE)


class Head:
    """`rows` has no comments and no empty rows. With `has_ids`, a row needs two cells."""

    def __init__(
        self, file: object, rows: list[Row], delimiter: str, options: Options, has_ids: bool
    ) -> None:
        self.file, self.delimiter, self.options, self._has_ids = file, delimiter, options, has_ids
        self.width = usual_width(rows)
        full = [row for row in rows if len(row.cells) == self.width]
        later = [row.cells for row in full if has_ids or any(map(looks_numeric, row.cells))][-50:]
        # Columns of names or dates cannot tell a header from data.
        self.text_columns = {
            position
            for position, column in enumerate(zip(*later[len(later) // 2 :], strict=True))
            if sum(map(is_text, column)) > sum(map(looks_numeric, column))
        }
        # R writes no cell above the names of the rows, which are distinct. Others write a last
        # delimiter in each row, but not in the header.
        are_distinct = len({row.cells[0] for row in full}) == len(full)
        self._least_names = self.width - (are_distinct or not any(r.cells[-1] for r in full))
        self.first = rows[0] if options.skip_rows is not None else self._below_titles(rows)
        self.titles = rows[: rows.index(self.first)]
        self.below = [row for row in full if row.line > self.first.line]
        self.data = self.below
        self.names: list[str] | None = None

    def has_names(self, row: Row) -> bool:
        """Whether a row has names above the numbers. One amount such as "12 kg" may be a bad cell,
        and one word in every column may stand for missing values."""
        names = list(filter(_is_name, self._values(row)))
        if any(map(looks_numeric, self._values(row))):
            return False
        return len(set(names)) > 1 or (len(names) == 1 and not re.match(r"\W*\d", names[0]))

    def read_header(self, are_words_a_header: bool | None) -> None:
        """Sets `names` and `data`. The format judges a first row of words, with None for doubt."""
        row, is_header = self.first, self.options.header
        if is_header is None:
            is_named = self.options.picks_by_name_from(row.cells)
            is_header = is_named or self.seems_header(are_words_a_header)
        if is_header is None:
            raise BadValueError(
                f"line {row.line:,} of the matrix file {self.file} may be a header or data: "
                f"{listed([cell[:40] for cell in row.cells])}. Pass header=True or header=False; "
                f"if it is a title, skip_rows={row.last_line}"
            )
        least = self._least_names if is_header and any(map(is_text, row.cells)) else self.width
        if len(row.cells) < least or any(row.cells[self.width :]):
            raise width_error(row, self.width)
        if not is_header:
            self.data = [row, *self.below]
        elif len(row.cells) < self.width and any(other.cells[-1] for other in self.below):
            self.names = ["", *row.cells]
        else:
            self.names = [*row.cells, ""][: self.width]

    def seems_header(self, are_words_a_header: bool | None) -> bool | None:
        """None if the first row may be a header or data."""
        corner, *others = cells = self.first.cells
        values, column = self._values(self.first), [row.cells[0] for row in self.below]
        # Above an index, pandas leaves the corner empty, or puts the name of the index in it.
        is_above_index = bool(others and column) and all(others) and all(column)
        has_ids_first = self.options.index_col == 0 and self.options.index_col is not False
        # An id may be the empty text.
        is_above_ids = has_ids_first and bool(others) and all(others) and any(column)
        if is_above_ids and (not corner or _ID_NAME.fullmatch(corner)):
            return True
        is_named = _is_name(corner) and corner in values and len(others) > 1
        if is_above_index and (is_named or not corner) and could_be_names(others):
            return None if self._has_ids and corner else True
        if is_above_index and not corner:
            has_numbers = any(map(looks_numeric, others))
            is_no_row = not self._has_ids and (0 in self.text_columns or not has_numbers)
            if is_no_row or column == list(map(str, range(len(column)))):
                return True
            return None if has_numbers else are_words_a_header
        if not any(map(looks_numeric, cells if self._has_ids else values)):
            return are_words_a_header if any(map(is_text, values)) or not any(values) else False
        text = {n for n, cell in enumerate(cells) if is_text(cell)} - self.text_columns
        if text - ({0, 1} if self.options.relabel else set()):
            return None
        # Ids are whole numbers too, so only pandas' own "0,1,2" is in doubt among them.
        if not column or (self._has_ids and (self.delimiter, corner) != (",", "0")):
            return False
        numbers = [list(filter(None, self._values(row))) for row in (self.first, *self.below[:2])]
        return None if could_be_names(numbers[0], numbers[1:]) else False

    def inner_columns(self) -> range:
        """All but the columns at either side that have no name and no values."""
        rows = [self.names or [""] * self.width, *(row.cells for row in self.data)]
        filled = [n for n in range(self.width) if any(cells[n] for cells in rows)]
        return range(filled[0], filled[-1] + 1) if filled else range(self.width)

    def layout(self, positions: Sequence[int]) -> Layout:
        """How to read these columns, below the header."""
        numbers = positions[2:] if self._has_ids else positions
        cells = ((row.line, row.cells[n]) for row in self.data for n in numbers)
        style = find_number_style(self.file, cells, self.delimiter, self.options)
        line = self.first.line if self.first in self.data[:1] else self.first.last_line + 1
        has_text = any(is_text(c) for row in self.data for c in row.cells[: 1 + self._has_ids])
        return Layout(
            self.file, self.delimiter, style, self.width, positions, line, self.names, has_text
        )

    def _below_titles(self, rows: list[Row]) -> Row:
        """The fullest row of text above the numbers, or else the first row that is no title."""
        start = next((n for n, row in enumerate(rows) if self._is_data(row)), len(rows))
        # A delimiter at the end of each row adds a column that needs no name.
        is_padded = self.width > 1 and not any(any(row.cells[self.width - 1 :]) for row in rows)
        header, most_filled, next_line = None, (self.width - is_padded) // 2 + 1, 0
        for row in reversed(rows[:start]):
            if header and row.last_line + 1 < next_line:
                break  # An empty line ends the titles.
            next_line = row.line
            # The corner above an index is empty, and counts as if it were not.
            filled = len(row.cells) if all(row.cells[1:]) else sum(map(bool, row.cells))
            fits = len(row.cells) >= self._least_names and not any(row.cells[self.width :])
            if fits and filled >= most_filled:
                header, most_filled = row, filled
        if header and not self._has_ids:
            return header
        # Ids may be words, so a row above the fullest one may be an entry.
        data = rows[min(start, len(rows) - 1) :]
        table = (row for row in rows[:start] if row is header or not self._is_title(row, data))
        return next(table, data[0])

    def _values(self, row: Row) -> list[str]:
        """Its cells in the columns of numbers."""
        return [cell for n, cell in enumerate(row.cells) if n not in self.text_columns]

    def _is_data(self, row: Row) -> bool:
        if len(self.text_columns) == self.width:
            return any(row.cells[1:])
        return any(values := self._values(row)) and not any(map(is_text, values))

    def _is_title(self, row: Row, data: list[Row]) -> bool:
        """Words that cannot be a row of the table."""
        first, *others = filter(None, row.cells)
        if not _is_name(first) or any(first in other.cells[:2] for other in data):
            return False
        if len(row.cells) == self.width:
            return not others and (self._has_ids or any(self._values(row)))
        is_sentence = self.delimiter == " " and 0 not in self.text_columns
        return not others or is_sentence or row.last_line + 1 < data[0].line


def _is_name(cell: str) -> bool:
    return is_text(cell) and not _NO_VALUE.fullmatch(cell)
