"""Parquet files and folders: the footers are read when opened, the row groups by the nodes."""

import math
import re
from typing import Any

import numpy as np

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.binary.parquet_columns import (
    common_dtype,
    describe_columns,
    parquet_file,
)
from cumulon.tiles.formats.binary.parquet_ids import find_ids
from cumulon.tiles.formats.binary.parquet_outputs import (
    Manifest,
    Part,
    check_parts,
    damaged,
    read_manifest,
)
from cumulon.tiles.formats.binary.parquet_source import ParquetSource
from cumulon.tiles.formats.conventions import PART_STAMP_KEY, as_table
from cumulon.tiles.formats.opened import ColumnAsVector, FileSource, OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    refuse_delta_table(location, files)
    parts: dict[str, Part] = {}

    def open_one(file: Location) -> OpenedMatrix:
        with parquet_file(file) as table:
            parts[file.path] = _as_part(table)
            return _open_parquet(file, table, options)

    opened = stack_files(files, open_one, is_brief=True)
    if files[0].path == location.path:
        return opened
    folders = [file.parent for file in files if re.fullmatch(r"part-\d+\.parquet", file.name)]
    for folder in {folder.path: folder for folder in folders}.values():
        if manifest := read_manifest(folder):
            check_parts(folder, manifest, lambda file: parts.get(file.path) or _read_part(file))
    if options.columns is None:
        refuse_partition_columns(location, files, opened.names)
        if (manifest := read_manifest(location)) and not _lacks_a_column(opened, manifest, options):
            return _as_written(location, manifest, opened)
    return opened


def refuse_delta_table(location: Location, files: list[Location]) -> None:
    if files[0].path != location.path and location.child("_delta_log").exists():
        raise BadValueError(
            f"{location} is a Delta table, whose files include deleted rows; export it as Parquet"
        )


def refuse_partition_columns(location: Location, files: list[Location], labels: Any) -> None:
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


def _lacks_a_column(opened: OpenedMatrix, manifest: Manifest, options: Options) -> bool:
    """As when `index_col` takes one of an output's columns of values."""
    return options.index_col is not None and opened.source.shape != as_table(manifest.shape)


def _as_written(folder: Location, manifest: Manifest, opened: OpenedMatrix) -> OpenedMatrix:
    """One of cumulon's outputs, which may be a vector or have no columns."""
    shape, table = manifest.shape, opened.source
    if not math.prod(shape) and not math.prod(table.shape):
        return OpenedMatrix(ArraySource(np.empty(shape, manifest.dtype)))
    if table.shape != as_table(shape):
        raise damaged(folder, manifest, f"its parts make {table.shape}")
    assert isinstance(table, FileSource)
    source = table if len(shape) == 2 else ColumnAsVector(table, shape, table.dtype)
    return OpenedMatrix(source, opened.row_labels, manifest.column_labels)


def _read_part(file: Location) -> Part:
    with file.reading(), parquet_file(file) as table:
        return _as_part(table)


def _as_part(table: Any) -> Part:
    stamp = (table.metadata.metadata or {}).get(PART_STAMP_KEY)
    return Part(table.metadata.num_rows, None if stamp is None else stamp.decode())


def _open_parquet(file: Location, table: Any, options: Options) -> OpenedMatrix:
    ids, id_column = find_ids(file, table, options)
    # An index that `index_col` does not name may be chosen as data too.
    columns = describe_columns(
        file, table, options, None if options.index_col is None else id_column
    )
    labels = [label for column in columns for label in column.labels]
    source = ParquetSource.of(file, table.metadata, columns, common_dtype(file, columns))
    with_nulls = [column.name for column in columns if column.has_nulls]
    warning = f"the matrix file {file} has nulls in {listed(with_nulls)}; they are read as NaN"
    return OpenedMatrix(source, ids, np.array(labels, object), (warning,) if with_nulls else ())
