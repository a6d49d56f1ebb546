"""The ids and names that an output is saved with, and the lazy matrix over it afterwards."""

import warnings
from typing import Any

from cumulon.language.id_matrix import IdMatrix
from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.language.semantics.labels import ids_to_save
from cumulon.language.sources import arange, zeros
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.conventions import as_table
from cumulon.tiles.formats.writing import SINKS, Sink
from cumulon.tiles.formats.writing.csv_sink import CsvSink, looks_like_a_header
from cumulon.tiles.formats.writing.output_labels import MAX_NAMED_COLUMNS, OutputLabels, as_names
from cumulon.tiles.formats.writing.saved_ids import saved_ids
from cumulon.tiles.ids import IdColumn, RangeIds
from cumulon.tiles.io.locations import locate


def output_labels(file: str, matrix: Matrix, values: IdColumn | None) -> OutputLabels:
    name, _, format = file.rpartition(".")
    if not matrix.size:
        return OutputLabels()
    if not SINKS[format].is_table:
        if values and not values.is_integer:
            raise BadValueError(
                f"the output {name} holds ids that are not integers, which {format} cannot. Save "
                "it as parquet or csv, with format= or --format"
            )
        return OutputLabels(values=values)
    rows, columns, *_ = *map(ids_to_save, matrix.labels), None, None
    names = (name,) if rows and matrix.ndim == 1 else None
    if columns and columns.length > MAX_NAMED_COLUMNS:
        problem = f"has over {MAX_NAMED_COLUMNS:,} columns, so their names are not saved"
        warnings.warn(f"the output {name} {problem}", RuntimeWarning, stacklevel=5)
    elif columns:
        names = as_names(columns)
    if format == "csv" and names and not rows and not looks_like_a_header(names):
        rows = RangeIds(range(len(matrix)))
    return OutputLabels(rows, names, values)


def reloaded(path: str, like: Matrix, sink: Sink) -> Any:
    """Not every format holds a vector's shape, every dtype, or ids."""
    if not like.size:
        return zeros(like.shape, like.dtype)
    if sink.is_table and (values := sink.labels.values):
        shape, has_header = as_table(like.shape), isinstance(sink, CsvSink) and sink.has_header
        ids = saved_ids(locate(path, None), shape, values.type, bool(sink.labels.rows), has_header)
        places = (arange(shape[0])[:, None] * shape[1] + arange(shape[1])).reshape(like.shape)
        return IdMatrix(Matrix(places.node, like.shape, like.labels), ids)
    loaded, labels = load(path, **sink.load_options), list(like.labels)
    if (rows := sink.labels.rows) and rows.reads_files and loaded.labels[0]:
        # The file that the ids came from may be the one that was replaced.
        labels[0] = loaded.labels[0]
    return Matrix(loaded.reshape(like.shape).astype(sink.dtype).node, like.shape, labels)
