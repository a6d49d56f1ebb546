"""A Parquet output: a folder with a part file for each band of rows."""

import io
import json

import numpy as np

from cumulon.tiles.formats.conventions import (
    PARQUET_MANIFEST,
    PARQUET_MANIFEST_VERSION,
    PART_STAMP_KEY,
    part_stamp,
)
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.grid import Shape, Tile

MAX_PLAIN_COLUMNS = 10_000
"""Wider matrices become one list column: each plain column adds to the footer of each part."""
MAX_PART_CELLS = 2**23
"""The encoder needs several bytes for each cell, however small the dtype."""


class ParquetSink(Sink):
    @property
    def parts(self) -> Parts:
        return Parts(max(self._region_count, 1) + 1)

    def start(self) -> None:
        manifest = {
            "version": PARQUET_MANIFEST_VERSION,
            "shape": self.shape,
            "dtype": self.dtype.name,
            "id": self.id,
            "parts": max(self._region_count, 1),
        }
        self.draft.write_files({PARQUET_MANIFEST: json.dumps(manifest).encode()})
        if not self.size:
            self._write_region(0, np.empty(self.shape, self.dtype))

    @property
    def _region_shape(self) -> Shape:
        # Half the usual size, since a part is in memory as rows, as columns and encoded.
        return self._bands(min(-(-self.region_cells // 2), MAX_PART_CELLS))

    def _write_region(self, number: int, block: Tile) -> None:
        # Other tools sort the parts by name, so all numbers have the same length.
        digits = max(len(str(self._region_count)), 5)
        self.draft.write_files({f"part-{number:0{digits}}.parquet": self._encoded(number, block)})

    def _encoded(self, number: int, block: Tile) -> bytes:
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = self._as_table(block)
        if (width := rows.shape[1]) > MAX_PLAIN_COLUMNS:
            columns = {"values": pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), width)}
        else:
            # Arrow would make this copy in its own pool, which keeps the memory afterwards.
            columns = {
                str(i): pa.array(each) for i, each in enumerate(np.ascontiguousarray(rows.T))
            }
        table = pa.table(columns, metadata={PART_STAMP_KEY: part_stamp(self.id, number)})
        with io.BytesIO() as file:
            pq.write_table(
                table, file, use_dictionary=False, compression="zstd", write_page_checksum=True
            )
            return file.getvalue()
