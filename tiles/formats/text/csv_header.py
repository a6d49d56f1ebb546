"""Tells apart the titles, the header and the first row of data of a CSV file.

A row that may be either of two is an error, since a wrong guess gains or loses a row unnoticed.
"""

import re

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import could_be_names
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.rows import (
    Row,
    header_or_data_error,
    is_text,
    looks_numeric,
    width_error,
)


class FirstRows:
    """The first rows of a file, without comments and empty rows."""

    def __init__(self, file: object, rows: list[Row], width: int) -> None:
        self.file, self.rows, self.width = file, rows, width
        full = [row.cells for row in rows if len(row.cells) == width]
        later = [cells for cells in full if any(map(looks_numeric, cells))][-50:]
        # Columns of names or dates cannot tell a header from data.
        self.text_columns = {
            position
            for position, column in enumerate(zip(*later[len(later) // 2 :], strict=True))
            if sum(map(is_text, column)) > sum(map(looks_numeric, column))
        }

    def first_row(self, options: Options, has_commented_names: bool) -> tuple[Row, bool]:
        """The first row below any titles, and whether it is the header."""
        row = self.rows[0] if options.skip_rows is not None else self._below_titles()
        is_header = options.header
        if is_header is None:
            is_header = options.picks_by_name_from(row.cells) or self._is_header(row)
        has_text_above = options.skip_rows is None and (has_commented_names or row != self.rows[0])
        if options.header and has_text_above and self._is_data(row) and not self._may_be_names(row):
            raise BadValueError(
                f"line {row.line} of the matrix file {self.file} is numbers below text, and "
                f"either may be the header. If it is line {row.line}, also pass "
                f"skip_rows={row.line - 1}; if that line is data, leave out header=True"
            )
        # R's header has no cell above the names of the rows.
        least = self.width - (is_header and not self._is_data(row))
        if len(row.cells) < least or any(row.cells[self.width :]):
            raise width_error(row, self.width)
        return row, is_header

    def _below_titles(self) -> Row:
        start = next((n for n, row in enumerate(self.rows) if self._is_data(row)), len(self.rows))
        if header := self._likeliest_header(self.rows[:start]):
            return header
        data = self.rows[min(start, len(self.rows) - 1)]
        return next((row for row in self.rows[:start] if not self._is_title(row, data)), data)

    def _likeliest_header(self, above: list[Row]) -> Row | None:
        """The fullest row that is as wide as the table, in the last run of lines that has one."""
        best, best_count, next_line = None, 0, None
        for row in reversed(above):
            if best and next_line != row.last_line + 1:
                break
            # The corner above an index is empty, and counts as if it were not.
            count = len(row.cells) if all(row.cells[1:]) else sum(map(bool, row.cells))
            next_line = row.line
            is_as_wide = self.width - 1 <= len(row.cells) and not any(row.cells[self.width :])
            if is_as_wide and count >= best_count and 2 * count > self.width:
                best, best_count = row, count
        return best

    def _is_title(self, row: Row, data: Row) -> bool:
        """One cell of words, or a line of another width that does not touch the data."""
        if len(row.cells) != self.width and row.last_line + 1 < data.line:
            return True
        # As wide as the table, a name with no values after it may be a row.
        cells = self._values(row) if len(row.cells) == self.width else row.cells
        return sum(map(bool, row.cells)) == 1 and any(map(_has_words, cells))

    def _is_header(self, row: Row) -> bool:
        values = self._values(row)
        if self._is_data(row):
            if not self._may_be_names(row):
                return False
            # pandas leaves the corner above its index empty.
            if not row.cells[0] and (0 in self.text_columns or could_be_names(row.cells[1:])):
                return True
        elif not any(map(looks_numeric, values)) and any(map(_is_name, values)):
            if self.width > 1 or len(self.rows) > 1:
                return True
        elif not row.cells[0] and all(row.cells[1:]) and not any(map(looks_numeric, values)):
            return True
        raise header_or_data_error(self.file, row)

    def _may_be_names(self, row: Row) -> bool:
        """Whether a row of numbers is like the header that an array or a pivot table gets."""
        below = [other for other in self.rows if other.line > row.line]
        if not below or len(row.cells) != self.width:
            return False
        if not row.cells[0] and all(row.cells[1:]) and all(other.cells[0] for other in below):
            return True
        names = [cell for cell in self._values(row) if cell]
        return could_be_names(names, [list(filter(None, self._values(r))) for r in below[:2]])

    def _is_data(self, row: Row) -> bool:
        values = self._values(row)
        return any(values) and not any(map(is_text, values))

    def _values(self, row: Row) -> list[str]:
        return [cell for n, cell in enumerate(row.cells) if n not in self.text_columns]


def _has_words(cell: str) -> bool:
    """False for "?" or "-", and for a spreadsheet's errors, such as "#DIV/0!"."""
    return bool(re.match(r"(?!#|Err:\d).*?[^\W\d_]", cell, re.DOTALL))


def _is_name(cell: str) -> bool:
    """False for an amount such as "12 kg" or "$5m", which is a bad cell among numbers."""
    return is_text(cell) and _has_words(cell) and not re.match(r"\W*\d", cell)
