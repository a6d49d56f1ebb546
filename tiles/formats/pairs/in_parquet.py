"""Edges and triplets in Parquet files, which are cut between their row groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats import limits
from cumulon.tiles.formats.binary.parquet import (
    refuse_delta_table,
    refuse_partition_columns,
)
from cumulon.tiles.formats.binary.parquet_columns import data_positions, parquet_file
from cumulon.tiles.formats.exact import (
    EXACT_BELOW,
    first_rounded,
    rounding_problem,
)
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.pairs.layout import chosen_positions, usual_positions
from cumulon.tiles.formats.pairs.parser import PairParser, Pairs, RawPairs
from cumulon.tiles.formats.text.number_style import NumberStyle
from cumulon.tiles.io.locations import Location

_OPTIONS = ("columns", "relabel", "duplicates")
_NUMBERS = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
_ROW_BYTES = 16
"""About what a row takes, so that a block is as large as one of text."""


class _Rows(NamedTuple):
    batch: Any
    first: int


class _RowGroups(NamedTuple):
    file: Location
    names: tuple[str, ...]
    groups: range
    first_row: int

    def read(self) -> Iterator[_Rows]:
        first, columns = self.first_row, list(dict.fromkeys(self.names))
        with self.file.reading(), parquet_file(self.file) as table:
            for batch in table.iter_batches(_block_rows(), self.groups, columns, use_threads=False):
                yield _Rows(batch.select(self.names), first)
                first += len(batch)


def read_files(
    location: Location, files: list[Location], options: Options, needs_values: bool
) -> Iterator[RawPairs]:
    for option, value in vars(options).items():
        if value is not None and option not in _OPTIONS:
            raise BadValueError(f"{option}= applies to text, and {location} is Parquet")
    refuse_delta_table(location, files)
    for file in files:
        with file.reading(), parquet_file(file) as table:
            if options.columns is None:
                refuse_partition_columns(location, [file], table.schema_arrow.names)
            names = _chosen_names(file, table.schema_arrow, options, needs_values)
            sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
        parser, start, first_row, rows = _Parser(file), 0, 0, 0
        for stop, size in enumerate(sizes, 1):
            # Each stretch reads the footer again, so small row groups go together.
            if (rows := rows + size) >= 4 * _block_rows() or stop == len(sizes):
                stretch = _RowGroups(file, names, range(start, stop), first_row)
                yield from (RawPairs(stretch, parser, block) for block in stretch.read())
                start, first_row, rows = stop, first_row + rows, 0


def _block_rows() -> int:
    return max(limits.BLOCK_BYTES // _ROW_BYTES, 1)


def _chosen_names(
    file: Location, schema: Any, options: Options, needs_values: bool
) -> tuple[str, ...]:
    names = schema.names
    if options.columns is not None:
        positions = chosen_positions(file, names, len(names), options, needs_values)
    elif len(names := [names[at] for at in data_positions(schema)]) >= 2 + needs_values:
        positions = usual_positions(file, names, len(names), range(len(names)), needs_values)
    else:
        needed = "a row, a column and a value" if needs_values else "two ids"
        raise BadValueError(
            f"the matrix file {file} needs {needed}, and has the columns {listed(names)}. To take "
            "ids from the index of a DataFrame, name them in columns="
        )
    for name in (chosen := tuple(names[at] for at in positions)):
        if schema.names.count(name) > 1:
            raise BadValueError(f"the matrix file {file} has several columns named {name!r}")
        if pa.types.is_nested(kind := schema.field(name).type):
            raise BadValueError(
                f"the column {name!r} of the matrix file {file} holds {kind}, and not one id or "
                "number in each row. Choose the ids, and any value, with columns="
            )
    return chosen


@dataclass(frozen=True)
class _Parser(PairParser):
    file: Location

    def pairs(self, block: _Rows) -> Pairs:
        ids = self._ids(block, 0), self._ids(block, 1)
        if block.batch.num_columns == 2:
            return Pairs(ids, None)
        column, error = _decoded(block.batch.column(2)), partial(self._error, block, 2)
        if column.type in (pa.int64(), pa.uint64()):
            if (row := first_rounded(integers := column.fill_null(0).to_numpy())) is not None:
                raise error(row, rounding_problem(integers[row]))
        elif not any(is_of(column.type) for is_of in _NUMBERS):
            return Pairs(ids, *NumberStyle().parse(column.cast(pa.string()).fill_null(""), error))
        values = column.cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
        return Pairs(ids, values, column.null_count)

    def describe(self, block: _Rows, row: int) -> tuple[str, list[str]]:
        written = [str(block.batch.column(at)[row].as_py()) for at in (0, 1)]
        return f"the matrix file {self.file}, row {block.first + row}", written

    def _ids(self, block: _Rows, position: int) -> Any:
        ids = _decoded(block.batch.column(position))
        if (row := pc.index(ids.is_null(nan_is_null=True), True).as_py()) >= 0:
            raise self._error(block, position, row, "an id is missing")
        if pa.types.is_floating(ids.type):
            # pandas turns a column of whole numbers into floats once it has had a gap.
            reals = ids.cast(pa.float64()).to_numpy()
            others = np.flatnonzero((reals != reals.round()) | (abs(reals) >= EXACT_BELOW))
            if others.size:
                problem = f"the id {reals[others[0]]} is not an exact whole number"
                raise self._error(block, position, int(others[0]), problem)
            return pa.array(reals.astype(np.int64))
        if pa.types.is_integer(ids.type) and pc.max(ids).as_py() < 2**63:
            return ids
        return ids.cast(pa.string())

    def _error(self, block: _Rows, position: int, row: int, problem: str) -> BadValueError:
        place, name = self.describe(block, row)[0], block.batch.schema.names[position]
        return BadValueError(f"{place}, column {name!r}: {problem}")


def _decoded(column: Any) -> Any:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
