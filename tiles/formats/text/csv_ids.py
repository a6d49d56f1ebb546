"""The ids of a CSV file's rows. A few are held, and many are read again when they are asked for."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import without_formula_guard
from cumulon.tiles.formats.text.cells import Cells
from cumulon.tiles.formats.text.csv_source import CsvSource
from cumulon.tiles.formats.text.number_style import as_integers
from cumulon.tiles.formats.text.rows import MISSING
from cumulon.tiles.ids import ArrowIds, FileIds, IdColumn, RangeIds

MAX_HELD_ID_BYTES = 2**28
"""Of all the files of one matrix."""
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_NO_ID = pa.array([*MISSING, "nan", "NaN"])


@dataclass(eq=False)
class CsvIds(FileIds):
    source: CsvSource

    @property
    def key(self) -> Hashable:
        return self.file.path, self.file.stamp, self.source.layout.id_column, self.length

    @property
    def cuts(self) -> Sequence[int]:
        return (0, self.length) if self.file.is_gzipped else self.source.row_cuts.tolist()

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        for row, cells in self.source.cells_of(slice(start, stop)):
            yield _ids_in(cells)[max(start - row, 0) : stop - row].cast(self.kind)


class IdScan:
    """Checks the ids block by block, and finds their type."""

    def __init__(self, is_required: bool, max_held_bytes: float) -> None:
        self._is_required, self._spare_bytes = is_required, max_held_bytes
        self._held: list[Any] = []
        self._rows, self._last = 0, ""
        self._are_integers = self._count_rows = self._has_only_numbers = True
        self._has_numbers = False
        self._first_gap: BadValueError | None = None

    def add(self, cells: Cells) -> None:
        if not len(ids := _ids_in(cells)):
            return
        integers = as_integers(ids) if self._are_integers else ids
        self._are_integers = integers.type == pa.int64()
        if self._is_required:
            self._check(cells, ids)
        self._count_rows = self._are_integers and (
            self._count_rows and np.array_equal(integers, self._rows + np.arange(len(ids)))
        )
        self._rows, self._last = self._rows + len(ids), ids[-1].as_py()
        self._spare_bytes -= integers.nbytes
        self._held.append(integers)
        if self._spare_bytes < 0:
            self._held.clear()

    def _check(self, cells: Cells, ids: Any) -> None:
        """Among words, NA or an empty text in quotes may be an id. Among numbers, it is none."""
        if self._are_integers:
            self._has_numbers = True
            return
        assert cells.layout.id_column is not None
        if (row := cells.first_blank(cells.layout.id_column)) is not None:
            raise BadValueError(f"{cells.place(row)}: the id is empty")
        if self._has_only_numbers:
            is_gap = pc.is_in(ids, _NO_ID)
            others = ids.filter(pc.invert(is_gap))
            self._has_only_numbers = as_integers(others).type == pa.int64()
            self._has_numbers |= len(others) > 0
            if is_gap.true_count and not self._first_gap:
                row = pc.index(is_gap, True).as_py()
                problem = f"the id is {ids[row].as_py()!r}, and all others are numbers"
                self._first_gap = BadValueError(f"{cells.place(row)}: {problem}")

    def finish(self, source: CsvSource, name: str | None) -> IdColumn:
        if self._first_gap and self._has_only_numbers and self._has_numbers:
            raise self._first_gap
        if self._count_rows:
            return RangeIds(range(self._rows), name)
        kind = pa.int64() if self._are_integers else pa.large_string()
        if self._held:
            return ArrowIds(pa.concat_arrays([ids.cast(kind) for ids in self._held]), name)
        return CsvIds(source.file, name, self._rows, kind, source)

    def warnings(self, file: object) -> list[str]:
        if _TOTAL.fullmatch(last := self._last):
            return [f"the matrix file {file} ends with the row {last!r}, which is read as data"]
        return []


def _ids_in(cells: Cells) -> Any:
    assert cells.layout.id_column is not None
    return without_formula_guard(cells.ids(cells.layout.id_column))
