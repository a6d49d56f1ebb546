"""Holds what was read before it is needed: in memory up to a bound, and beyond that on disk."""

import math
import os
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.errors import FileError

_LEAST_SEGMENT_BYTES = 2**23
_SEGMENTS = 16


class Spool:
    """For one thread. Space is free again once nothing refers to what was kept in it."""

    def __init__(self, memory_bytes: float) -> None:
        self.spare_bytes, self.disk_bytes = memory_bytes, 0
        # By `ndim`. Raw bytes and parts of tiles are freed at other times, so they share no file.
        self._segments = weakref.WeakValueDictionary[int, _Segment]()

    def keep(self, values: NDArray[Any]) -> "Kept":
        if values.nbytes <= self.spare_bytes:
            return _InMemory(self, values)
        segment = self._segments.get(values.ndim)
        # Each file is freed as a whole, and stays open until then. So they are many, but not very.
        most_bytes = max(_LEAST_SEGMENT_BYTES, self.disk_bytes / _SEGMENTS)
        try:
            if segment is None or segment.size_bytes >= most_bytes:
                segment = self._segments[values.ndim] = _Segment()
            return _OnDisk(self, segment, values)
        except OSError as error:
            raise FileError(
                f"cannot hold a band of an input in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some of that disk, or set TMPDIR to a folder on a larger one"
            ) from None


class _Segment:
    """A temporary file with no name, so that a killed process leaves nothing."""

    def __init__(self) -> None:
        self.file, self.size_bytes = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _InMemory:
    __slots__ = "_spool", "_values"

    def __init__(self, spool: Spool, values: NDArray[Any]) -> None:
        # A view would keep all of its block.
        self._spool, self._values = spool, values if values.base is None else values.copy("K")
        spool.spare_bytes -= values.nbytes

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self._values[rows]

    def __del__(self) -> None:
        self._spool.spare_bytes += self._values.nbytes


class _OnDisk:
    __slots__ = "_dtype", "_nbytes", "_offset", "_segment", "_shape", "_spool"

    def __init__(self, spool: Spool, segment: _Segment, values: NDArray[Any]) -> None:
        self._spool, self._nbytes = spool, values.nbytes
        spool.disk_bytes += values.nbytes
        self._segment, self._offset = segment, segment.size_bytes
        self._shape, self._dtype = values.shape, values.dtype
        segment.file.seek(0, os.SEEK_END)
        segment.file.write(np.ascontiguousarray(values).data)
        segment.file.flush()
        segment.size_bytes += values.nbytes

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self._shape[0])
        values = np.empty((stop - start, *self._shape[1:]), self._dtype)
        self._segment.file.seek(self._offset + start * math.prod(self._shape[1:]) * values.itemsize)
        self._segment.file.readinto(values.data)
        return values

    def __del__(self) -> None:
        self._spool.disk_bytes -= self._nbytes


Kept = _InMemory | _OnDisk
"""An array, of which a slice of rows can be had."""
