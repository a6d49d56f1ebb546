"""The outputs that the driver writes in one piece. Their limits are those of their readers."""

from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.formats.conventions import as_table
from cumulon.tiles.formats.limits import MAX_ENTRIES, MAX_NPZ_BYTES, MAX_TEXT_BYTES
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.sparse import INDEX_BYTES, is_hypersparse, tile_bytes
from cumulon.tiles.units import format_bytes, format_shape

MAX_EMPTY_CSR_ROWS = 2**20


class WholeSink(Sink):
    on_driver = True
    max_bytes: ClassVar[int]

    @property
    def parts(self) -> Parts:
        return Parts(1)

    def check_limits(self, entries: float) -> None:
        self._check_bytes(self.disk_bytes(entries))
        if self.sparse:
            self._check_counts(*self.shape)

    def _check_bytes(self, needed_bytes: float) -> None:
        if needed_bytes > self.max_bytes:
            raise self._too_large(
                f"it takes about {format_bytes(needed_bytes)}", format_bytes(self.max_bytes)
            )

    def _check_counts(self, *counts: float) -> None:
        if max(counts, default=0) > MAX_ENTRIES:
            raise self._too_large(
                f"it is {format_shape(self.shape)}", f"{MAX_ENTRIES:,} rows, columns or entries"
            )

    def _too_large(self, problem: str, limit: str) -> TooLargeError:
        return TooLargeError(
            f"cannot write {self.path}: {problem}, and the limit for this format is {limit}. "
            "Write npy, parquet or zarr"
        )


class NpzSink(WholeSink):
    max_bytes = MAX_NPZ_BYTES - 2**12  # leaves room for the arrays' headers

    def disk_bytes(self, entries: float) -> float:
        if not self.sparse:
            return self.size * self.dtype.itemsize
        rows = as_table(self.shape)[0]
        is_coo = rows > MAX_EMPTY_CSR_ROWS and is_hypersparse((rows,), int(entries))
        row_bytes = INDEX_BYTES * (entries if is_coo else rows)
        return entries * (self.dtype.itemsize + INDEX_BYTES) + row_bytes

    def _write_array(self, array: Any) -> None:
        from scipy.sparse import save_npz

        with self.draft.writing_whole() as file:
            if isinstance(array, np.ndarray | np.generic):
                self._check_bytes(array.nbytes)
                np.savez(file, array.reshape(self.shape))
            elif not self.shape:
                np.savez(file, array.toarray().reshape(()))
            else:
                self._check_bytes(tile_bytes(array))
                # CSR is the usual form, but its row starts alone could take hundreds of megabytes.
                is_tall = array.shape[0] > MAX_EMPTY_CSR_ROWS
                array = array if is_tall else array.reshape(self.shape).tocsr()
                save_npz(file, array, compressed=False)


class MatrixMarketSink(WholeSink):
    max_bytes = MAX_TEXT_BYTES

    def disk_bytes(self, entries: float) -> float:
        index_bytes = sum(len(str(length)) + 1 for length in self.shape) * self.sparse
        return entries * (index_bytes + (21 if self.dtype.kind == "f" else 2))

    def check_limits(self, entries: float) -> None:
        super().check_limits(entries)
        self._check_counts(*self.shape, entries)

    def _write_array(self, array: Any) -> None:
        from scipy.io import mmwrite
        from scipy.sparse import coo_array

        # The shortest text of a float32 is another number when it is read as float64.
        widest = {"f": np.float64, "u": np.uint64 if self.dtype.itemsize == 8 else np.int64}
        table = array.astype(widest.get(self.dtype.kind, np.int64), copy=False)
        table = table.reshape(as_table(self.shape))
        self._check_counts(table.size)
        with self.draft.writing_whole() as file:
            # SciPy would seek, which a file in a bucket cannot.
            stream = SimpleNamespace(write=file.write)
            # SciPy cannot read an array with no rows, but can a list of no entries.
            mmwrite(stream, table if self.size else coo_array(table), symmetry="general")
            self._check_bytes(file.tell())
