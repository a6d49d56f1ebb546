"""Turns text into numbers, with either decimal mark and any thousands mark."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.exact import EXACT_BELOW, is_rounded, rounding_problem
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.rows import MISSING, looks_numeric
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import format_count

REAL = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:nan|inf(?:inity)?))"

_PLAIN_INTEGER = r"^(0|-?[1-9]\d*)$"
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_MAYBE_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

CellError = Callable[[int, str], Exception]
"""Makes the error for a cell from its index and its problem, and adds its place in the file."""


class NumberStyle(NamedTuple):
    decimal: str = "."
    thousands: str | None = None

    def parse(self, cells: Any, error: CellError) -> tuple[Floats, int]:
        """The numbers in an Arrow array of strings, and how many are missing and became NaN.
        Only a fraction, or a number with an exponent, may be rounded."""
        values, missing = self._nearest(cells, error)
        large = np.flatnonzero(abs(values) >= EXACT_BELOW)
        texts = self._plain(trimmed(cells.take(large)))
        overflows = np.isinf(values[large]) & np.asarray(pc.match_substring_regex(texts, r"\d"))
        has_no_exponent = np.asarray(pc.match_substring_regex(texts, r"^[+-]?[\d.]+$"))
        for place in np.flatnonzero(overflows | has_no_exponent):
            text = texts[place].as_py()
            if overflows[place]:
                raise error(large[place], f"{text[:60]} is too large for float64")
            if is_rounded(Decimal(text)):
                raise error(large[place], rounding_problem(text[:60]))
        return values, missing

    def _nearest(self, cells: Any, error: CellError) -> tuple[Floats, int]:
        if self == NumberStyle():
            try:
                return cells.cast(pa.float64()).to_numpy(), 0
            except pa.ArrowInvalid:
                pass
        plain = self._plain(written := trimmed(cells))
        missing = pc.is_in(written, pa.array(MISSING))
        for mask, value in (
            (missing, "nan"),
            (pc.is_in(written, pa.array(["True", "TRUE", "true"])), "1"),
            (pc.is_in(written, pa.array(["False", "FALSE", "false"])), "0"),
        ):
            if mask.true_count:
                plain = pc.if_else(mask, value, plain)
        try:
            return plain.cast(pa.float64()).to_numpy(), missing.true_count
        except pa.ArrowInvalid:
            index = pc.index(pc.match_substring_regex(plain, f"^{REAL}$"), False).as_py()
            problem = f"{(cell := written[index].as_py())[:60]!r} is not a number"
            grouped = _GROUPED.fullmatch(cell)
            if grouped and not self.thousands and grouped[1] != self.decimal:
                problem += f" unless you pass decimal={self.decimal!r}, thousands={grouped[1]!r}"
            elif looks_numeric(cell):
                problem += f" with decimal={self.decimal!r} and thousands={self.thousands!r}"
            raise error(index, problem) from None

    def _plain(self, cells: Any) -> Any:
        """With a decimal point and no thousands mark, as Arrow reads numbers."""
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        if self.thousands:
            mark = rf"\x{{{ord(self.thousands):x}}}"
            mark = r"\p{Zs}" if self.thousands.isspace() else mark
            # Only true groups of three, so that "1.5" never becomes 15.
            grouped = rf"^[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{self.decimal}]\d*)?$"
            joined = pc.replace_substring_regex(cells, mark, "")
            cells = pc.if_else(pc.match_substring_regex(cells, grouped), joined, cells)
        if self.decimal == ",":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        return cells


def trimmed(cells: Any) -> Any:
    return pc.utf8_trim(cells, ' \t"\N{NO-BREAK SPACE}')


def as_integers(texts: Any) -> Any:
    """If each text is the one plain way to write an int64. Otherwise the texts."""
    with suppress(pa.ArrowInvalid):
        integers = texts.cast(pa.int64())
        # Only a first character tells "07", "0x7" and "-0" from "7".
        doubtful = texts.filter(pc.less(texts, "1"))
        if not pc.match_substring_regex(doubtful, _PLAIN_INTEGER).false_count:
            return integers
    return texts


def missing_cells_warning(file: object, count: int) -> str:
    return f"the matrix file {file} has {format_count(count, 'empty cell')}, read as NaN"


def find_number_style(
    file: object, cells: Iterable[tuple[int, str]], delimiter: str, options: Options
) -> NumberStyle:
    """From sample cells and their line numbers. "1,234" alone does not tell which mark it has."""
    if options.decimal or options.thousands:
        decimal = options.decimal or ("," if options.thousands == "." else ".")
        return NumberStyle(decimal, options.thousands)
    decimal, ambiguous = "", None
    for line, cell in cells:
        if (grouped := _GROUPED.fullmatch(cell)) and not _MAYBE_GROUPED.fullmatch(cell):
            if grouped[2] or grouped[1] in ".,":
                return NumberStyle(grouped[2] or ("," if grouped[1] == "." else "."), grouped[1])
        elif not decimal and len(marks := re.findall("[.,]", cell)) == 1 and looks_numeric(cell):
            # A point is ambiguous only beside semicolons, which go with decimal commas.
            if _MAYBE_GROUPED.fullmatch(cell) and (marks[0] == ".") == (delimiter == ";"):
                ambiguous = ambiguous or (line, cell, marks[0])
            else:
                decimal = marks[0]
    if ambiguous and not decimal:
        line, cell, mark = ambiguous
        raise BadValueError(
            f"line {line} of the matrix file {file} has {cell!r}, which can be read in two ways. "
            f"Pass decimal={mark!r} or thousands={mark!r}"
        )
    return NumberStyle(decimal or ".")
