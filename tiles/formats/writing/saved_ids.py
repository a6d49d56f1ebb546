"""Reads back a Parquet or CSV output whose cells are ids."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.tiles.formats.conventions import without_formula_guard
from cumulon.tiles.formats.reading.ranges import FetchedFile
from cumulon.tiles.formats.versions import with_versions
from cumulon.tiles.ids import FileIds, IdColumn, JoinedIds
from cumulon.tiles.io.locations import Location

_LEAST_BLOCK_BYTES, _MOST_CELL_BYTES = 2**23, 2**8


@dataclass(eq=False)
class SavedIds(FileIds):
    """The cells of one file, row after row."""

    width: int
    has_row_ids: bool
    has_header: bool

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        import pyarrow as pa

        is_csv, cell = self.file.extension == "csv", 0
        with self.file.reading():
            for batch in self._csv_batches() if is_csv else _parquet(self.file).iter_batches():
                columns = batch.columns[self.has_row_ids :]
                if pa.types.is_fixed_size_list(columns[0].type):
                    ids = columns[0].flatten()
                else:
                    order = np.arange(batch.num_rows * self.width).reshape(self.width, -1).T
                    ids = pa.concat_arrays(columns).take(order.ravel())
                if is_csv and self.kind == pa.large_string():
                    ids = without_formula_guard(ids)
                yield ids[max(start - cell, 0) : stop - cell].cast(self.kind)
                if (cell := cell + len(ids)) >= stop:
                    return

    def _csv_batches(self) -> Any:
        from pyarrow import csv

        kinds = ["string"] * self.has_row_ids + [self.kind] * self.width
        types = {str(number): kind for number, kind in enumerate(kinds)}
        reading = csv.ReadOptions(
            use_threads=False,
            block_size=max(_LEAST_BLOCK_BYTES, self.width * _MOST_CELL_BYTES),
            column_names=list(types),
            skip_rows_after_names=int(self.has_header),
        )
        parsing = csv.ParseOptions(newlines_in_values=True)
        content = io.BufferedReader(FetchedFile(self.file))
        converting = csv.ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True
        )
        return csv.open_csv(content, reading, parsing, converting)


def saved_ids(
    output: Location, shape: tuple[int, int], kind: Any, has_row_ids: bool, has_header: bool
) -> IdColumn:
    (output,), (rows, width) = output.matches(), shape
    found = (
        [f for f in output.files() if f.extension == "parquet"] if output.is_folder else [output]
    )
    parts = []
    for file in with_versions(found)[0]:
        with file.reading():
            count = _parquet(file).metadata.num_rows if output.is_folder else rows
        parts.append(SavedIds(file, None, count * width, kind, width, has_row_ids, has_header))
    return JoinedIds(parts)


def _parquet(file: Location) -> Any:
    from cumulon.tiles.formats.binary.parquet_columns import parquet_file

    return parquet_file(file)
