"""The quick way through a block of lines that needs none of the rules for untidy files."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from cumulon.tiles.formats.exact import EXACT_BELOW
from cumulon.tiles.formats.text.rows import WHITESPACE
from cumulon.tiles.grid import Tile

_SPACE, _NEWLINE = b" \n"


def plain_columns(
    data: bytes, delimiter: str, width: int, types: Mapping[int, Any]
) -> list[Any] | None:
    """The columns at these positions, as Arrow arrays. None if any line needs a closer look."""
    # Arrow would read "0x1F" as a whole number, and skip a byte order mark.
    if b"x" in data or b"X" in data or not data[:1].isascii():
        return None
    if delimiter != WHITESPACE:
        return _read(data, delimiter, width, types)
    # Where every cell must be a number, a space too many cannot go unnoticed.
    if len(types) == width and pa.string() not in types.values():
        found = _read(data, "\t" if b"\t" in data[:1000] else " ", width, types, False)
        if found is not None:
            return found
    return _read(_single_spaced(data), " ", width, types)


def are_ordinary(values: Tile) -> bool:
    """Whether reals are finite, and so small that no whole number among them was rounded."""
    return bool(values.min(initial=0) > -EXACT_BELOW and values.max(initial=0) < EXACT_BELOW)


def _read(
    data: bytes, delimiter: str, width: int, types: Mapping[int, Any], skips_blanks: bool = True
) -> list[Any] | None:
    named = {str(position): kind for position, kind in types.items()}
    names = list(map(str, range(width)))
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**18),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=False, ignore_empty_lines=skips_blanks
            ),
            pyarrow.csv.ConvertOptions(
                column_types=named, include_columns=list(named), null_values=[]
            ),
        )
        return [column.combine_chunks() for column in table.columns]
    return None


def _single_spaced(data: bytes) -> bytes:
    """With one space between cells, and none around them."""
    chars = np.frombuffer(data.replace(b"\t", b" ") + b"\n", np.uint8)
    is_blank = (chars == _SPACE) | (chars == _NEWLINE)
    is_spare = (chars == _SPACE) & np.append(is_blank[1:], True)
    chars = chars[~is_spare] if is_spare.any() else chars
    is_spare = (chars == _SPACE) & np.append(True, chars[:-1] == _NEWLINE)
    return (chars[~is_spare] if is_spare.any() else chars).tobytes()
