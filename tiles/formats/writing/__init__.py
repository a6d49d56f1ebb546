"""Output files, which appear whole or not at all. A new format is a `Sink` and a row of `SINKS`."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from cumulon.tiles.files import check_folder, make_folder, writing
from cumulon.tiles.formats.writing.csv_sink import CsvSink
from cumulon.tiles.formats.writing.npy_sink import NpySink
from cumulon.tiles.formats.writing.parquet_sink import ParquetSink
from cumulon.tiles.formats.writing.placing import (
    check_free_space,
    check_replaceable,
    draft_folder,
    put_in_place,
)
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.formats.writing.whole_sinks import MatrixMarketSink, NpzSink
from cumulon.tiles.formats.writing.zarr_sink import ZarrSink
from cumulon.tiles.sources import check_supported

__all__ = ["OUTPUT_FORMATS", "Sink", "open_sink"]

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


@contextmanager
def open_sink(
    path: Path, format: str, shape: tuple[int, ...], dtype: DTypeLike, sparse: bool, entries: float
) -> Iterator[Sink]:
    """Yield a sink whose output takes the place of `path` on success, and is removed otherwise.

    `entries` estimates the stored entries of a sparse matrix.
    """
    native = np.dtype(dtype).newbyteorder("=")
    check_supported(f"the output {path}", shape, native)
    path = path.absolute()
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:12]}")
    lengths = tuple(map(int, shape))
    sink = SINKS[format](path, draft, lengths, native, sparse, REGION_BYTES // native.itemsize)
    stored = min(entries, sink.size) if sparse else sink.size
    sink.check_limits(stored)
    with ExitStack() as cleanup:
        with writing(path):
            check_folder(path.parent)
            check_replaceable(path)
            check_free_space(path, sink.disk_bytes(stored))
            make_folder(path.parent)
            cleanup.enter_context(draft_folder(draft))
            sink.start()
        yield sink
        sink.finish()
        with writing(path):
            put_in_place(sink.output, path)
