"""How the columns of a Parquet file become columns of a matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cumulon.tiles.errors import BadTypeError, BadValueError
from cumulon.tiles.formats.exact import (
    EXACT_BELOW,
    first_rounded,
    is_rounded,
    may_round,
    rounding_error,
)
from cumulon.tiles.formats.options import Options, without_ids
from cumulon.tiles.formats.reading.ranges import FetchedFile
from cumulon.tiles.grid import Tile
from cumulon.tiles.io.locations import Location

UNNAMED_INDEX = "__index_level_0__"
_ROUNDING_ADVICE = (
    "A decimal column is read as float64, and so is one of integers that has nulls or is beside "
    "floats. Leave it out, or load it alone, with columns="
)


class Column(NamedTuple):
    leaf: int
    """Its place among the column chunks of a row group."""
    name: str
    dtype: np.dtype[Any]
    list_length: int | None
    has_nulls: bool
    extremes: list[Any]
    """The least and greatest value of each row group, if float64 may not hold them."""

    @property
    def width(self) -> int:
        return 1 if self.list_length is None else self.list_length

    @property
    def labels(self) -> list[str]:
        if self.list_length is None:
            return [self.name]
        return [f"{self.name}[{index}]" for index in range(self.list_length)]


def parquet_file(file: Location) -> Any:
    # With a buffer, PyArrow reads a page at a time and not a whole row group.
    return pq.ParquetFile(
        FetchedFile(file), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )


def first_leaves(schema: Any) -> list[int]:
    """Of each column, its place among the chunks of a row group."""
    leaves: list[int] = np.cumsum([0, *map(_leaf_count, schema.types)]).tolist()
    return leaves


def data_positions(schema: Any) -> list[int]:
    """Of all columns but the index of a DataFrame."""
    index = [*(schema.pandas_metadata or {}).get("index_columns", []), UNNAMED_INDEX]
    return [position for position, name in enumerate(schema.names) if name not in index]


def describe_columns(
    file: Location, table: Any, options: Options, id_column: int | None
) -> list[Column]:
    """The chosen columns of a ParquetFile; by default, all but the index of a DataFrame."""
    schema = table.schema_arrow
    names = schema.names
    if len(set(names)) < len(names):
        raise BadValueError(f"the matrix file {file} has several columns of the same name")
    if options.columns is None:
        positions = data_positions(schema)
    else:
        positions = options.chosen_columns(names, len(names), file)
    leaves = first_leaves(schema)
    groups = [table.metadata.row_group(n) for n in range(table.metadata.num_row_groups)]
    groups = [group for group in groups if group.num_rows]
    return [
        _describe(file, table, leaves[at], schema.field(at), [g.column(leaves[at]) for g in groups])
        for at in without_ids(positions, id_column, file)
    ]


def _describe(file: Location, table: Any, leaf: int, field: Any, chunks: list[Any]) -> Column:
    kind = _stored(field.type)
    is_list = _is_list(kind)
    if (dtype := _dtype_of(_stored(kind.value_type) if is_list else kind)) is None:
        raise BadTypeError(
            f"column {field.name!r} of the matrix file {file} holds {field.type} values, not "
            "numbers. Choose the columns of numbers with columns=, by name or position, and the "
            "ids with index_col="
        )
    counts = [chunk.statistics.null_count if chunk.is_stats_set else None for chunk in chunks]
    extremes = []
    if may_round(dtype, np.dtype(np.float64)) or pa.types.is_decimal(kind):
        known = [chunk.statistics for chunk in chunks if chunk.is_stats_set]
        extremes = [end for each in known if each.has_min_max for end in (each.min, each.max)]
    has_nulls = any(counts) or pa.types.is_null(kind)
    if dtype.kind != "f" and (has_nulls or (None in counts and (field.nullable or is_list))):
        dtype = np.dtype(np.float64)
    length = None
    if pa.types.is_fixed_size_list(kind):
        length = kind.list_size
    elif is_list and (has_nulls or None in counts):
        length = _first_list_length(table, field.name)
    elif is_list:
        rows = max(table.metadata.num_rows, 1)
        length, uneven = divmod(sum(chunk.num_values for chunk in chunks), rows)
        if uneven:
            # Reading the rows then finds the one that differs, and names it.
            length = _first_list_length(table, field.name)
    return Column(leaf, field.name, dtype, length, has_nulls, extremes)


def common_dtype(file: Location, columns: Sequence[Column]) -> np.dtype[Any]:
    """Refuses it if the statistics show a value that it would change. `as_rows` finds others."""
    dtype = np.result_type(*{column.dtype for column in columns} or [np.float64])
    if dtype.kind == "f":
        for column in columns:
            for value in filter(is_rounded, column.extremes):
                raise rounding_error(file, column.name, value, _ROUNDING_ADVICE)
    return dtype


def _first_list_length(table: Any, name: str) -> int:
    """With nulls among the lists, the counts in the metadata do not give their length."""
    for batch in table.iter_batches(64, columns=[name]):
        if lengths := pc.list_value_length(_unwrapped(batch[name])).drop_null().to_pylist():
            return int(lengths[0])
    return 0


def as_rows(
    file: Location,
    batch: Any,
    names: Sequence[str],
    lengths: Sequence[int],
    dtype: np.dtype[Any],
    first_row: int,
) -> Tile:
    """A record batch as a block of the matrix. Nulls become NaN."""
    rows = np.empty((batch.num_rows, sum(lengths)), dtype, order="F")
    start = 0
    for name, length in zip(names, lengths, strict=True):
        column, target = _unwrapped(batch.column(name)), rows[:, start : start + length]
        start += length
        if not _is_list(column.type):
            target[:, 0] = _numbers(file, name, column, dtype)
            continue
        found = pc.list_value_length(column).fill_null(length).to_numpy()
        if (wrong := np.flatnonzero(found != length)).size:
            raise ValueError(
                f"row {first_row + wrong[0]:,} of column {name!r} has a list of "
                f"{found[wrong[0]]:,} values, where {length:,} are expected"
            )
        present = column.is_valid().to_numpy(zero_copy_only=False)
        values = _numbers(file, name, _unwrapped(column.flatten()), dtype)
        target[present] = values.reshape(len(column) - column.null_count, length)
        if column.null_count:
            target[~present] = np.nan
    return rows


def _numbers(file: Location, name: str, column: Any, dtype: np.dtype[Any]) -> Any:
    if pa.types.is_decimal(column.type):
        # The direct cast is not the nearest float: it makes 1.1000000000000001 of 1.10.
        reals = column.cast(pa.string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
        for value in filter(is_rounded, column.filter(abs(reals) >= EXACT_BELOW).to_pylist()):
            raise rounding_error(file, name, value, _ROUNDING_ADVICE)
        return reals
    if dtype.kind == "f" and column.type in (pa.int64(), pa.uint64()):
        integers = column.drop_null().to_numpy()
        if (place := first_rounded(integers)) is not None:
            raise rounding_error(file, name, integers[place], _ROUNDING_ADVICE)
    if column.null_count:
        if dtype.kind != "f":
            raise ValueError("it has nulls where its metadata counts none")
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)


def _dtype_of(kind: Any) -> np.dtype[Any] | None:
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.dtype(np.float64)
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind)) if pa.types.is_integer(kind) else None


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _stored(kind: Any) -> Any:
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _unwrapped(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _leaf_count(kind: Any) -> int:
    """How many columns of the file store one column of this type."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(n).type) for n in range(kind.num_fields)) or 1
