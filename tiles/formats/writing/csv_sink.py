"""A CSV output with no header: one file, of which each region is a piece."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from cumulon.tiles.errors import OutOfRangeError
from cumulon.tiles.formats.conventions import EMPTY_CSV, as_table, could_be_names
from cumulon.tiles.formats.exact import first_rounded
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink, consecutive_regions
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sources import as_matrix

_CELLS_AT_A_TIME = 2**16
_MIN_CELL_BYTES, _MAX_CELL_BYTES = 2, 25
"""Of a number's text with its comma."""


class CsvSink(Sink):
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

    def _text(self, number: int, table: Tile) -> Iterator[bytes]:
        (height, width), columns = table.shape, self._region(number)[1]
        ends_rows = len(self.shape) < 2 or columns.stop == self.shape[1]
        step = max(_CELLS_AT_A_TIME // width, 1)
        for top, left in product(range(0, height, step), range(0, width, _CELLS_AT_A_TIME)):
            right = left + _CELLS_AT_A_TIME
            lines = _as_lines(self._exact(table[top : top + step, left:right]))
            if number == top == left == 0 and self._starts_like_a_header(lines):
                first, comma, rest = lines[0].partition(",")
                lines[0] = f"{first}.0{comma}{rest}"
            end = "\n" if ends_rows and right >= width else ","
            yield end.join([*lines, ""]).encode()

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


def _as_lines(rows: Tile) -> list[str]:
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pa.array(rows.ravel()).cast(pa.string())
    starts = pa.array(np.arange(0, rows.size + 1, rows.shape[1], dtype=np.int32))
    lines: list[str] = pc.binary_join(pa.ListArray.from_arrays(starts, cells), ",").to_pylist()
    return lines
