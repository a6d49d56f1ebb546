"""The ids of a Parquet file's rows, which stay in the file until they are asked for."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.formats.binary.parquet_columns import UNNAMED_INDEX, first_leaves, parquet_file
from cumulon.tiles.formats.options import Options
from cumulon.tiles.grid import overlapping
from cumulon.tiles.ids import FileIds, IdColumn, RangeIds, id_type
from cumulon.tiles.io.locations import Location

_BATCH_ROWS = 2**16
_UNNAMED_DASK_INDEX = "__null_dask_index__"


@dataclass(eq=False)
class ParquetIds(FileIds):
    leaf: int
    row_cuts: Sequence[int]
    is_required: bool
    """Whether a null is an error."""

    @property
    def key(self) -> Hashable:
        return self.file.path, self.file.stamp, self.leaf

    @property
    def cuts(self) -> Sequence[int]:
        return self.row_cuts

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        groups = list(overlapping(self.row_cuts, slice(start, stop)))
        row = self.row_cuts[groups[0]]
        with self.file.reading(), parquet_file(self.file) as table:
            for batch in table.reader.iter_batches(_BATCH_ROWS, groups, [self.leaf], False):
                if row + batch.num_rows > start:
                    first = max(row, start)
                    yield self._checked(batch.column(0)[first - row : stop - row], first)
                if (row := row + batch.num_rows) >= stop:
                    return
            raise ValueError(f"it ends early, at row {row:,}")

    def _checked(self, ids: Any, first_row: int) -> Any:
        if self.is_required and ids.null_count:
            row = first_row + pc.index(ids.is_null(), True).as_py()
            raise BadValueError(
                f"row {row:,} of the matrix file {self.file} has no id: {self.name!r} is null"
            )
        return ids.cast(self.kind)


def find_ids(file: Location, table: Any, options: Options) -> tuple[IdColumn | None, int | None]:
    """The column that `index_col` names, or else a DataFrame's index; and its position."""
    schema, rows, wanted = table.schema_arrow, table.metadata.num_rows, options.index_col
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    if wanted is False or (wanted is None and len(index) != 1):
        return None, None
    if len(index) == 1 and isinstance(stored := index[0], dict):
        # pandas keeps evenly spaced ids only in the metadata, which a rewritten file may outdate.
        numbers, name = range(stored["start"], stored["stop"], stored["step"]), stored["name"]
        is_index = isinstance(name, str) and name not in schema.names and wanted in (None, name)
        if is_index and len(numbers) == rows:
            return RangeIds(numbers, name), None
    if wanted is None and index[0] not in schema.names:
        return None, None
    position = options.chosen_index(schema.names, len(schema.names), file)
    if position is None:
        position = schema.names.index(index[0])
    field = schema.field(position)
    kind = id_type(field.type)
    # NumPy has no time zones, so such ids would not match those of the DataFrame.
    if wanted is None and (kind is None or getattr(kind, "tz", None)):
        return None, None
    if kind is None:
        raise BadTypeError(
            f"column {field.name!r} of the matrix file {file} holds {field.type} values, and "
            "index_col takes one of integers or text"
        )
    groups = [table.metadata.row_group(n) for n in range(table.metadata.num_row_groups)]
    cuts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
    name, leaf = field.name, first_leaves(schema)[position]
    is_unnamed = name in (UNNAMED_INDEX, _UNNAMED_DASK_INDEX)
    ids = ParquetIds(file, None if is_unnamed else name, rows, kind, leaf, cuts, wanted is not None)
    for number, chunk in enumerate(group.column(leaf) for group in groups):
        if ids.is_required and chunk.is_stats_set and chunk.statistics.null_count:
            # Reading them names the row.
            ids.read(cuts[number], cuts[number + 1])
    return ids, position
