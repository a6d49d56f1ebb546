"""A Parquet output: a folder with a part file for each band of rows."""

import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cumulon.tiles.formats.conventions import (
    PARQUET_MANIFEST,
    PARQUET_MANIFEST_VERSION,
    PART_STAMP_KEY,
    as_table,
    part_stamp,
)
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.grid import Shape, Tile

MAX_PLAIN_COLUMNS = 10_000
"""Wider matrices become one list column: each plain column adds to the footer of each part."""
MAX_PART_CELLS = 2**23
"""The encoder needs several bytes for each cell, however small the dtype."""
_UNNAMED_IDS = "id"


class ParquetSink(Sink):
    is_table = True

    @property
    def parts(self) -> Parts:
        return Parts(max(self._region_count, 1) + 1)

    def start(self) -> None:
        manifest: dict[str, Any] = {
            "version": PARQUET_MANIFEST_VERSION,
            "shape": self.shape,
            "dtype": self.dtype.name,
            "id": self.id,
            "parts": max(self._region_count, 1),
        }
        if self.labels.names and len(self.shape) == 2:
            manifest["column_labels"] = self.labels.names
        self.draft.write_files({PARQUET_MANIFEST: json.dumps(manifest).encode()})
        if not self.size:
            self._write_region(0, np.empty(self.shape, self.dtype))

    @property
    def _region_shape(self) -> Shape:
        # Half the usual size, since a part is in memory as rows, as columns and encoded.
        return self._bands(min(-(-self.region_cells // 2), MAX_PART_CELLS))

    def _needs_names(self, number: int) -> bool:
        return as_table(self.shape)[1] <= MAX_PLAIN_COLUMNS

    def _write_region(self, number: int, block: Tile) -> None:
        # Other tools sort the parts by name, so all numbers have the same length.
        digits = max(len(str(self._region_count)), 5)
        self.draft.write_files({f"part-{number:0{digits}}.parquet": self._encoded(number, block)})

    def _encoded(self, number: int, block: Tile) -> bytes:
        import pyarrow as pa
        import pyarrow.parquet as pq

        columns = self._columns(self._as_table(block))
        metadata = {PART_STAMP_KEY: part_stamp(self.id, number)}
        if ids := self.labels.rows:
            name = _distinct([*columns, ids.name or _UNNAMED_IDS])[-1]
            columns = {name: self.labels.row_ids(self._table_rows(number))} | columns
            metadata[b"pandas"] = _as_pandas_index(name)
        table = pa.table(columns, metadata=metadata)
        with io.BytesIO() as file:
            pq.write_table(
                table, file, use_dictionary=False, compression="zstd", write_page_checksum=True
            )
            return file.getvalue()

    def _columns(self, rows: Tile) -> dict[str, Any]:
        import pyarrow as pa

        width, names = rows.shape[1], self.labels.names
        as_array = self.labels.ids_of if self.labels.values else pa.array
        if stem := "values" if width > MAX_PLAIN_COLUMNS else _list_name(names or ()):
            return {stem: pa.FixedSizeListArray.from_arrays(as_array(rows.ravel()), width)}
        # Arrow would make this copy in its own pool, which keeps the memory afterwards.
        cells, height = as_array(np.ascontiguousarray(rows.T).ravel()), len(rows)
        numbered = enumerate(_distinct(names or map(str, range(width))))
        return {name: cells.slice(at * height, height) for at, name in numbered}


def _list_name(names: Sequence[str]) -> str | None:
    """Of the list column that `cm.load` would give these names, if there is one."""
    stem = names[0].removesuffix("[0]") if names else None
    return stem if all(name == f"{stem}[{at}]" for at, name in enumerate(names)) else None


def _distinct(names: Iterable[str]) -> list[str]:
    """A name that repeats gets a number, as from pandas' CSV reader: a, a.1, a.2."""
    taken: dict[str, int] = {}
    for name in names:
        new = name
        while new in taken:
            taken[name] += 1
            new = f"{name}.{taken[name]}"
        taken[new] = 0
    return list(taken)


def _as_pandas_index(name: str) -> str:
    """The least metadata with which pandas takes a column for the index."""
    column = {"name": name, "field_name": name, "pandas_type": "object", "numpy_type": "object"}
    columns = [column | {"metadata": None}]
    return json.dumps({"index_columns": [name], "column_indexes": [], "columns": columns})
