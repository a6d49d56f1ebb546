"""Turning the cells of a text table into numbers."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.exact import EXACT_BELOW, is_rounded, rounding_problem
from cumulon.tiles.formats.options import Options

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N")
SPREADSHEET_ERROR = r"#N/A|#[A-Z][A-Z/0]+[!?]"
REAL = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:nan|inf(?:inity)?))"

_MINUS = "\N{MINUS SIGN}"
_ANY_NUMBER = re.compile(
    rf"[+{_MINUS}-]?(?:(?:\d{{1,3}}(?:[.,' \xa0\u202f]\d{{3}})+|\d+)(?:[.,]\d+|\.)?|[.,]\d+)"
    r"(?:e[+-]?\d+)?|[+-]?(?:nan|inf|infinity)|true|false",
    re.IGNORECASE | re.ASCII,
)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_MAYBE_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class BadCell(Exception):
    """For the caller to restate with its place in the file."""

    def __init__(self, index: int, text: str, problem: str | None = None) -> None:
        self.index = index
        self.text = text
        self.problem = problem or f"{text[:60]!r} is not a number"


class NumberStyle(NamedTuple):
    decimal: str = "."
    thousands: str | None = None

    def parse(self, cells: Any) -> tuple[NDArray[np.float64], int]:
        """The numbers in an Arrow array of strings, and how many are missing and became NaN."""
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
            raise BadCell(index, written[index].as_py()) from None

    def check_exact(self, cells: Any, values: NDArray[np.float64]) -> None:
        """Refuse a cell that `parse` changed: one too large for float64, or one whose digits
        it cannot hold. A number with an exponent is a measurement, and may be rounded."""
        if not (large := np.flatnonzero(abs(values) >= EXACT_BELOW)).size:
            return
        texts = self._plain(trimmed(cells.take(large)))
        overflows = np.isinf(values[large]) & _matching(texts, r"\d")
        for place in np.flatnonzero(overflows | _matching(texts, r"^[+-]?[\d.]+$")):
            text = texts[place].as_py()
            if overflows[place]:
                raise BadCell(int(large[place]), "", f"{text[:60]} is too large for float64")
            if is_rounded(Decimal(text)):
                raise BadCell(int(large[place]), "", rounding_problem(text[:60]))

    def _plain(self, cells: Any) -> Any:
        cells = pc.replace_substring(cells, _MINUS, "-")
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

    def advice(self, cell: str) -> str:
        """For a cell that is a number in another style."""
        if not looks_numeric(cell):
            return ""
        return (
            f"It was read with decimal={self.decimal!r} and thousands={self.thousands!r}; "
            "pass the marks that the file uses"
        )


def _matching(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def trimmed(cells: Any) -> Any:
    return pc.utf8_trim(cells, ' \t"\N{NO-BREAK SPACE}')


def as_ids(cells: Any) -> Any:
    """Without the spaces around them. A quote stays unless it is one of a pair, as in `a, "b"`."""
    ids = pc.utf8_trim(cells, " \t\N{NO-BREAK SPACE}")
    if pc.starts_with(ids, '"').true_count:
        return pc.replace_substring_regex(ids, r'(?s)^"(.*)"$', r"\1")
    return ids


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number in any style."""
    return bool(_ANY_NUMBER.fullmatch(cell))


def is_text(cell: str) -> bool:
    return cell not in MISSING and not looks_numeric(cell)


def find_number_style(
    file: object, cells: Iterable[tuple[int, str]], delimiter: str, options: Options
) -> NumberStyle:
    """From sample cells and their line numbers. "1,234" alone does not tell which mark it has."""
    if options.decimal or options.thousands:
        decimal = options.decimal or ("," if options.thousands == "." else ".")
        return NumberStyle(decimal, options.thousands)
    decimal, doubtful = "", None
    for line, cell in cells:
        if (grouped := _GROUPED.fullmatch(cell)) and not _MAYBE_GROUPED.fullmatch(cell):
            if grouped[2] or grouped[1] in ".,":
                return NumberStyle(grouped[2] or ("," if grouped[1] == "." else "."), grouped[1])
        elif not decimal and len(marks := re.findall("[.,]", cell)) == 1 and looks_numeric(cell):
            # A point is in doubt only beside semicolons, which go with decimal commas.
            if _MAYBE_GROUPED.fullmatch(cell) and (marks[0] == ".") == (delimiter == ";"):
                doubtful = doubtful or (line, cell, marks[0])
            else:
                decimal = marks[0]
    if doubtful and not decimal:
        line, cell, mark = doubtful
        raise BadValueError(
            f"line {line} of the matrix file {file} has {cell!r}, which can be read in two ways. "
            f"Pass decimal={mark!r} or thousands={mark!r}"
        )
    return NumberStyle(decimal or ".")
