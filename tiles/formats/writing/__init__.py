"""Output files. A new format is a `Sink` and a row of `SINKS`."""

import math

import numpy as np
from numpy.typing import DTypeLike

from cumulon.tiles.formats.conventions import as_table
from cumulon.tiles.formats.writing.csv_sink import CsvSink
from cumulon.tiles.formats.writing.draft import Draft
from cumulon.tiles.formats.writing.npy_sink import NpySink
from cumulon.tiles.formats.writing.output_labels import OutputLabels
from cumulon.tiles.formats.writing.parquet_sink import ParquetSink
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.formats.writing.whole_sinks import MatrixMarketSink, NpzSink
from cumulon.tiles.formats.writing.zarr_sink import ZarrSink
from cumulon.tiles.sources import check_supported

__all__ = ["OUTPUT_FORMATS", "Sink", "make_sink"]

SINKS: dict[str, type[Sink]] = {
    "npy": NpySink,
    "npz": NpzSink,
    "mtx": MatrixMarketSink,
    "csv": CsvSink,
    "parquet": ParquetSink,
    "zarr": ZarrSink,
}
OUTPUT_FORMATS = tuple(SINKS)
REGION_BYTES = 64 * 2**20


def region_bytes(task_bytes: float) -> int:
    """For a task with so much memory, which holds a region up to four times while it writes it."""
    return math.ceil(min(REGION_BYTES, task_bytes / 4))


def make_sink(
    path: str,
    draft: Draft,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    sparse: bool,
    entries: float,
    task_bytes: float = math.inf,
    labels: OutputLabels | None = None,
) -> Sink:
    """A sink in the format of `draft`'s extension, unless its limit or the disk is too small.

    It writes nothing yet. `entries` estimates the stored entries of a sparse matrix.
    """
    kind, labels = SINKS[draft.name.rpartition(".")[2]], labels or OutputLabels()
    if labels.values and not kind.is_table:
        dtype = str(labels.values.type)
    native = np.dtype(dtype).newbyteorder("=")
    check_supported(f"the output {path}", shape, native)
    cell_bytes = labels.cell_bytes(native.itemsize, as_table(shape)[1])
    region_cells = math.ceil(region_bytes(task_bytes) / cell_bytes)
    sink = kind(path, draft, tuple(map(int, shape)), native, sparse, region_cells, labels=labels)
    stored = min(entries, sink.size) if sparse else sink.size
    sink.check_limits(stored)
    draft.require_room(sink.disk_bytes(stored))
    return sink
