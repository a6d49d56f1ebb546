"""A CSV output with no header. Nodes write parts, and the driver joins them."""

import shutil
from pathlib import Path

import numpy as np

from cumulon.tiles.errors import OutOfRangeError
from cumulon.tiles.formats.conventions import EMPTY_CSV, as_table, could_be_names
from cumulon.tiles.formats.exact import first_rounded
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.grid import Tile

_CELLS_AT_A_TIME = 2**18


class CsvSink(Sink):
    def disk_bytes(self, entries: float) -> float:
        return 2 * self.size + entries * (18 if self.dtype.kind == "f" else 2)

    def _write_region(self, number: int, block: Tile) -> None:
        table = self._as_table(block)
        step = max(_CELLS_AT_A_TIME // table.shape[1], 1)
        with self._whole_part(self._part(number)) as scratch, scratch.open("wb") as file:
            for start in range(0, len(table), step):
                lines = _as_lines(self._exact(table[start : start + step]))
                if number == start == 0 and self._starts_like_a_header(lines):
                    first, comma, rest = lines[0].partition(",")
                    lines[0] = f"{first}.0{comma}{rest}"
                file.write("\n".join([*lines, ""]).encode())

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

    def _complete(self) -> None:
        with self.output.open("wb") as joined:
            if not self.size:
                joined.write(EMPTY_CSV.format(*(*self.shape, 1)[:2]).encode())
            for part in map(self._part, range(self._region_count)):
                with part.open("rb") as file:
                    shutil.copyfileobj(file, joined, 2**20)
                part.unlink()

    def _part(self, number: int) -> Path:
        return self.draft / f"part-{number}"


def _as_lines(rows: Tile) -> list[str]:
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pa.array(rows.ravel()).cast(pa.string())
    starts = pa.array(np.arange(0, rows.size + 1, rows.shape[1], dtype=np.int32))
    lines: list[str] = pc.binary_join(pa.ListArray.from_arrays(starts, cells), ",").to_pylist()
    return lines
