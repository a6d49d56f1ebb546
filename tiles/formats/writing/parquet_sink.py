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
from cumulon.tiles.grid import Tile

MAX_PLAIN_COLUMNS = 10_000
"""Wider matrices become one list column: each plain column adds to the footer of each part."""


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
            columns = {str(index): pa.array(rows[:, index]) for index in range(width)}
        table = pa.table(columns, metadata={PART_STAMP_KEY: part_stamp(self.id, number)})
        with io.BytesIO() as file:
            pq.write_table(
                table, file, use_dictionary=False, compression="zstd", write_page_checksum=True
            )
            return file.getvalue()
