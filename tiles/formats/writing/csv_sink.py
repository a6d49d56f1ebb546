"""A CSV output: one file, of which each region is a piece."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from cumulon.tiles.errors import OutOfRangeError
from cumulon.tiles.formats.conventions import (
    EMPTY_CSV,
    as_table,
    could_be_names,
    with_formula_guard,
)
from cumulon.tiles.formats.exact import first_rounded
from cumulon.tiles.formats.text.rows import INDEX_NAME, is_text
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink, consecutive_regions
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sources import as_matrix

_CELLS_AT_A_TIME = 2**16
_MIN_CELL_BYTES, _MAX_CELL_BYTES = 2, 25
"""Of a number's text with its comma."""
_NEEDS_QUOTES = r'[",;|#\t\r\n]|^[\s\xa0]|[\s\xa0]$|^$'
"""Also the other delimiters that a reader may guess, and the mark of a comment."""


class CsvSink(Sink):
    is_table = True

    @property
    def has_header(self) -> bool:
        return bool(self.labels.rows or self.labels.names)

    @property
    def load_options(self) -> dict[str, Any]:
        if not self.has_header:
            return {}
        values = slice(1 if self.labels.rows else 0, None)
        layout = {"header": True, "skip_rows": 0, "delimiter": ",", "decimal": "."}
        return {**layout, "columns": values, "index_col": False}

    def disk_bytes(self, entries: float) -> float:
        return 2 * self.size + entries * (18 if self.dtype.kind == "f" else 2)

    @property
    def parts(self) -> Parts:
        return Parts(max(self._region_count, 1), are_pieces=True)

    def start(self) -> None:
        if not self.size:
            self.draft.write_piece(0, [EMPTY_CSV.format(*as_table(self.shape)).encode()])

    @property
    def _region_shape(self) -> Shape:
        # A region's text must fit in memory too.
        cells = self.region_cells * self.dtype.itemsize // _MAX_CELL_BYTES or 1
        min_cells = self.draft.min_piece_bytes // _MIN_CELL_BYTES
        return consecutive_regions(as_matrix(self.shape)[1], cells, min_cells)

    def _write_region(self, number: int, block: Tile) -> None:
        self.draft.write_piece(number, self._text(number, self._as_table(block)))

    def _needs_names(self, number: int) -> bool:
        return number == 0

    def _text(self, number: int, table: Tile) -> Iterator[bytes]:
        (height, width), columns, labels = table.shape, self._region(number)[1], self.labels
        starts_rows = len(self.shape) < 2 or columns.start == 0
        ends_rows = len(self.shape) < 2 or columns.stop == self.shape[1]
        ids = labels.row_ids(self._table_rows(number)) if labels.rows and starts_rows else None
        values = labels.ids_of(table) if labels.values else None
        if number == 0 and self.has_header:
            yield from self._header()
        may_be_header = number == 0 and not self.has_header and values is None
        step = max(_CELLS_AT_A_TIME // width, 1)
        for top, left in product(range(0, height, step), range(0, width, _CELLS_AT_A_TIME)):
            rows = table[top : top + step, left : (right := left + _CELLS_AT_A_TIME)]
            if values is None:
                cells = _as_cells(self._exact(rows).ravel())
            else:
                cells = _as_cells(values.slice(top * width + left, rows.size))
            lines = _as_lines(cells, rows.shape[1])
            if ids is not None and left == 0:
                firsts = _as_cells(ids.slice(top, step), missing="").to_pylist()
                lines = list(map(",".join, zip(firsts, lines, strict=True)))
            if may_be_header and top == left == 0 and self._starts_like_a_header(lines):
                first, comma, rest = lines[0].partition(",")
                lines[0] = f"{first}.0{comma}{rest}"
            end = "\n" if ends_rows and right >= width else ","
            yield end.join([*lines, ""]).encode()

    def _header(self) -> Iterator[bytes]:
        """Above ids without a name, the corner is empty, as pandas leaves it."""
        if ids := self.labels.rows:
            yield f"{_as_cells([ids.name])[0] if ids.name else ''},".encode()
        names = self.labels.names or range(as_table(self.shape)[1])
        for left in range(0, len(names), _CELLS_AT_A_TIME):
            cells = _as_cells(names[left : (right := left + _CELLS_AT_A_TIME)])
            yield (",".join(cells.to_pylist()) + ("," if right < len(names) else "\n")).encode()

    def _starts_like_a_header(self, lines: list[str]) -> bool:
        # Rows that are in a later piece count as fractions, which is the stricter case.
        rows = [*lines[:3], "", ""][: min(as_table(self.shape)[0], 3)]
        first, *below = (row.split(",") for row in rows)
        return bool(below) and could_be_names(first, below)

    def _exact(self, rows: Tile) -> Tile:
        """Values whose text reads back the same as float64."""
        if self.dtype.kind == "f":
            return rows.astype(np.float64, copy=False)
        if self.dtype.itemsize < 8:
            return rows.astype(np.int64)
        if (place := first_rounded(rows)) is not None:
            raise OutOfRangeError(
                f"cannot write {self.path}: a CSV is read as float64, which cannot hold "
                f"{rows.flat[place]}. Write npy, parquet or zarr"
            )
        return rows


def looks_like_a_header(names: Sequence[str]) -> bool:
    """Whether a reader can tell these names from a row of values, with no index below them."""
    return all(map(is_text, names)) and not INDEX_NAME.fullmatch(names[0])


def _as_cells(values: Any, missing: str = '""') -> Any:
    """Numbers or ids as an Arrow array of their text in the file.

    A null becomes `missing`. Its quotes keep a line of one cell from being blank, but among the
    rows' ids they would mean the empty text.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    values = values if isinstance(values, pa.Array) else pa.array(values)
    cells = values.cast(pa.string())
    if values.type not in (pa.string(), pa.large_string()) and not values.null_count:
        return cells
    cells = with_formula_guard(cells)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, _NEEDS_QUOTES), quoted, cells).fill_null(
        missing
    )


def _as_lines(cells: Any, width: int) -> list[str]:
    import pyarrow as pa
    import pyarrow.compute as pc

    starts = pa.array(np.arange(0, len(cells) + 1, width, dtype=np.int32))
    lines: list[str] = pc.binary_join(pa.ListArray.from_arrays(starts, cells), ",").to_pylist()
    return lines
