"""Parses and checks the lines below the header of a Matrix Market file."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.text.blocks import TextBlock, as_loaded, scan
from cumulon.tiles.formats.text.number_style import NumberStyle
from cumulon.tiles.formats.text.plain_table import are_ordinary, plain_columns
from cumulon.tiles.formats.text.rows import WHITESPACE
from cumulon.tiles.grid import Shape, Tile

_VALUES = {"integer": [rb"[+-]?\d++"], "unsigned-integer": [rb"\d++"], "pattern": []}
_DTYPES = {"integer": np.int64, "unsigned-integer": np.uint64}
_EXACT_ADVICE = "The field 'integer' keeps whole numbers exact"
# Possessive, unlike `number_style.REAL`, since Python would backtrack through long digits.
_REAL = [rb"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?|(?i:nan|inf(?:inity)?))"]


class Header(NamedTuple):
    shape: Shape
    entries: int
    """Those that the file lists."""
    layout: str
    field: str
    symmetry: str
    first_line: int
    """The one after the header."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES.get(self.field, np.float64))

    @property
    def lengths(self) -> tuple[int, ...]:
        """For each index on a line."""
        return self.shape if self.layout == "coordinate" else ()


def parse_lines(header: Header, block: TextBlock) -> list[Tile]:
    """The rows and the columns, counted from 0, and the values; of those, what the file has."""
    stretch = block.stretch
    if stretch.line is not None:
        block = block.from_line(header.first_line)
    if (columns := _parse_plain(header, block.data)) is not None:
        return columns
    try:
        return _parse_with_checks(header, block)
    except ValueError:
        if stretch.line is None:
            # Whichever node meets a fault, this raises the file's first, with its line.
            for counted in scan(stretch.file, None, as_loaded(stretch.file)):
                parse_lines(header, counted)
        raise


def _parse_plain(header: Header, data: bytes) -> list[Tile] | None:
    types = [pa.uint32() for _ in header.lengths]
    if header.field != "pattern":
        types.append(pa.from_numpy_dtype(header.dtype))
    if (found := plain_columns(data, WHITESPACE, len(types), dict(enumerate(types)))) is None:
        return None
    columns = [column.to_numpy() for column in found]
    for axis, length in enumerate(header.lengths):
        # An index of 0 wraps round.
        columns[axis] = columns[axis] - 1
        if columns[axis].max(initial=0) >= length:
            return None
    return columns if columns[-1].dtype.kind != "f" or are_ordinary(columns[-1]) else None


def _parse_with_checks(header: Header, block: TextBlock) -> list[Tile]:
    """It takes comments, plus signs and any number, and names the line of a fault."""
    body = re.sub(rb"%[^\n]*", b"", block.data) + b"\n"
    patterns = [rb"\d++"] * len(header.lengths) + _VALUES.get(header.field, _REAL)
    good = re.match(rb"(?:[ \t]*+(?:%s[ \t]*+)?\n)*+" % rb"[ \t]++".join(patterns), body)
    assert good
    if good.end() < len(body):
        number = block.line + body.count(b"\n", 0, good.end())
        line = body[good.end() : good.end() + 60].partition(b"\n")[0].decode(errors="replace")
        raise ValueError(f"line {number} is not one {header.field} {header.layout} entry: {line!r}")

    def error(row: int, problem: str) -> ValueError:
        filled = [at for at, line in enumerate(body.split(b"\n")) if line.strip()]
        return ValueError(f"Line {block.line + filled[row]}: {problem}")

    cells = pc.ascii_split_whitespace(pa.array([body], pa.string())).flatten()
    cells, width = cells.filter(pc.not_equal(cells, "")), len(patterns)
    texts = [cells.take(np.arange(at, len(cells), width)) for at in range(width)]
    indices = [column.cast(pa.float64()).to_numpy() for column in texts[: len(header.lengths)]]
    outside = [(at < 1) | (at > n) for at, n in zip(indices, header.lengths, strict=True)]
    if np.any(outside):
        row, axis = np.argwhere(np.transpose(outside))[0]
        raise error(row, f"{('Row', 'Column')[axis]} index out of bounds")
    columns = [numbers.astype(np.uint32) - 1 for numbers in indices]
    if header.field == "pattern":
        return columns
    if header.dtype.kind == "f":
        what = f"the matrix file {block.stretch.file}"
        values, _ = NumberStyle().parse(
            texts[-1], lambda _, problem: BadValueError(f"{what}: {problem}. {_EXACT_ADVICE}")
        )
        return [*columns, values]
    try:
        integers = pc.ascii_ltrim(texts[-1], "+").cast(pa.from_numpy_dtype(header.dtype))
    except pa.ArrowInvalid:
        limits = np.iinfo(header.dtype)
        fits = [limits.min <= int(text) <= limits.max for text in texts[-1].to_pylist()]
        raise error(fits.index(False), "Integer out of range.") from None
    return [*columns, integers.to_numpy()]
