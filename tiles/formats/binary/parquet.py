"""Parquet files and folders: the footers are read when opened, the row groups by the nodes."""

import math
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.binary.parquet_columns import as_rows, common_dtype, describe_columns
from cumulon.tiles.formats.binary.parquet_outputs import (
    Manifest,
    Part,
    check_parts,
    damaged,
    read_manifest,
)
from cumulon.tiles.formats.conventions import PART_STAMP_KEY, as_table
from cumulon.tiles.formats.opened import ColumnAsVector, FileSource, OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.row_cache import read_cached
from cumulon.tiles.grid import Region, Tile, axis_overlaps, overlapping, region_shape
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource, Source

_BATCH_CELLS = 2**21
_LARGE_TILE_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class ParquetSource(FileSource):
    file: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    positions: range | tuple[int, ...]
    list_lengths: dict[int, int]
    """By position in the file."""
    row_cuts: NDArray[np.int64]
    fingerprint: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def read(self, region: Region) -> Tile:
        rows, columns = region
        height, width = region_shape(region)
        groups = overlapping(self.row_cuts, rows)
        start, stop = self.row_cuts[[groups.start, groups.stop]]
        if self.list_lengths or height * width < _LARGE_TILE_CELLS or 3 * height < stop - start:
            return read_cached(self, region)
        # A tile about as tall as its row groups decodes only its own columns.
        tile = np.empty((height, width), self.dtype)
        for batch in self.decode(groups, columns):
            for _, inside, target in axis_overlaps((start, start + len(batch)), rows):
                tile[target] = batch[inside]
            start += len(batch)
        return tile

    def decode(self, blocks: range, columns: slice = slice(None)) -> Iterator[Tile]:
        with self.file.reading(), _parquet_file(self.file) as table:
            if _fingerprint(table) != self.fingerprint:
                raise self.file.changed()
            all_names = table.schema_arrow.names
            names = [all_names[position] for position in self.positions[columns]]
            lengths = [self.list_lengths.get(position, 1) for position in self.positions[columns]]
            batch_rows = max(_BATCH_CELLS // max(sum(lengths), 1), 1)
            for group in blocks:
                row = int(self.row_cuts[group])
                try:
                    for batch in table.iter_batches(
                        batch_rows, [group], list(dict.fromkeys(names)), use_threads=False
                    ):
                        yield as_rows(self.file, batch, names, lengths, self.dtype, row)
                        row += batch.num_rows
                except OSError as error:
                    raise OSError(f"in row group {group}, from row {row:,} on: {error}") from None
                if row != self.row_cuts[group + 1]:
                    raise ValueError(f"row group {group} ends early, at row {row:,}")


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    is_one_file = files[0].path == location.path
    if not is_one_file and location.child("_delta_log").exists():
        raise BadValueError(
            f"{location} is a Delta table, whose files include deleted rows; export it as Parquet"
        )
    parts: dict[str, Part] = {}

    def open_one(file: Location) -> OpenedMatrix:
        with _parquet_file(file) as table:
            parts[file.path] = _as_part(table)
            return _open_parquet(file, table, options)

    opened = stack_files(files, open_one)
    if is_one_file:
        return opened
    folders = [file.parent for file in files if re.fullmatch(r"part-\d+\.parquet", file.name)]
    for folder in {folder.path: folder for folder in folders}.values():
        if manifest := read_manifest(folder):
            check_parts(folder, manifest, lambda file: parts.get(file.path) or _read_part(file))
    if options.columns is None:
        _refuse_partition_columns(location, files, opened.column_labels)
        if manifest := read_manifest(location):
            return _as_written(location, manifest, opened.source)
    return opened


def _refuse_partition_columns(location: Location, files: list[Location], labels: Any) -> None:
    """A partitioned table keeps some columns only in the names of its folders, as year=2024/."""
    named = location.path.rstrip("/").split("/")
    keys = {
        folder.partition("=")[0]
        for file in files
        for folder in file.path.split("/")[:-1]
        if "=" in folder and folder not in named
    }
    if left_out := sorted(keys.difference(labels)):
        raise BadValueError(
            f"{location} has the partition columns {listed(left_out)}, which are only in the "
            "names of its folders and are not read. Choose among the other columns with columns=; "
            "columns=slice(None) takes them all"
        )


def _as_written(folder: Location, manifest: Manifest, table: Source) -> OpenedMatrix:
    """One of cumulon's outputs, which may be a vector or have no columns."""
    shape = manifest.shape
    if not math.prod(shape) and not math.prod(table.shape):
        return OpenedMatrix(ArraySource(np.empty(shape, manifest.dtype)))
    if table.shape != as_table(shape):
        raise damaged(folder, manifest, f"its parts make {table.shape}")
    return OpenedMatrix(table if len(shape) == 2 else ColumnAsVector(table, shape, table.dtype))


def _read_part(file: Location) -> Part:
    with file.reading(), _parquet_file(file) as table:
        return _as_part(table)


def _as_part(table: Any) -> Part:
    stamp = (table.metadata.metadata or {}).get(PART_STAMP_KEY)
    return Part(table.metadata.num_rows, None if stamp is None else stamp.decode())


def _open_parquet(file: Location, table: Any, options: Options) -> OpenedMatrix:
    columns = describe_columns(file, table, options)
    row_cuts, fingerprint = _row_cuts(table), _fingerprint(table)
    labels = [label for column in columns for label in column.labels]
    positions = tuple(column.position for column in columns)
    run = range(min(positions, default=0), max(positions, default=-1) + 1)
    source = ParquetSource(
        file,
        (int(row_cuts[-1]), len(labels)),
        common_dtype(file, columns),
        run if positions == tuple(run) else positions,
        {c.position: c.list_length for c in columns if c.list_length is not None},
        row_cuts,
        fingerprint,
    )
    with_nulls = [column.name for column in columns if column.has_nulls]
    warning = f"the matrix file {file} has nulls in {listed(with_nulls)}; they are read as NaN"
    return OpenedMatrix(source, None, np.array(labels, object), (warning,) if with_nulls else ())


@contextmanager
def _parquet_file(file: Location) -> Iterator[Any]:
    # With a buffer, PyArrow reads a page at a time and not a whole row group.
    with file.open(cache_type="none") as stream:
        yield pq.ParquetFile(
            stream,
            buffer_size=2**16 if file.is_local else 2**20,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def _row_cuts(table: Any) -> NDArray[np.int64]:
    groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
    return np.cumsum([0, *(group.num_rows for group in groups)], dtype=np.int64)


def _fingerprint(table: Any) -> int:
    schema = table.schema_arrow
    return zlib.crc32(repr((schema.names, schema.types, _row_cuts(table).tolist())).encode())
