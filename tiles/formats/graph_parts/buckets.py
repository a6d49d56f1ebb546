"""Sorts more entries than memory holds into buckets, through a temporary file."""

from collections.abc import Sequence
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.io.files import writing


class Buckets:
    """An entry has a value in each of some arrays. A bucket keeps its entries' order."""

    def __init__(self, count: int, dtypes: Sequence[np.dtype[Any]]) -> None:
        self._count, self._dtypes = count, dtypes
        self._file = TemporaryFile()  # noqa: SIM115  `close` closes it.
        self._batches: list[tuple[int, Tile]] = []
        """The first byte of each, and where each bucket starts among its entries."""

    def add(self, buckets: Tile, *arrays: Tile) -> None:
        """All entries are added before any is read."""
        # NumPy sorts small integers by radix.
        order = buckets.astype(np.min_scalar_type(self._count)).argsort(kind="stable")
        starts = np.append(0, np.bincount(buckets, minlength=self._count).cumsum())
        self._batches.append((self._file.tell(), starts))
        with writing(f"a temporary file in {gettempdir()}"):
            for array, dtype in zip(arrays, self._dtypes, strict=True):
                self._file.write(array.astype(dtype, copy=False).take(order).data)
            self._file.flush()

    def read(self, bucket: int) -> list[Tile]:
        pieces = [[np.empty(0, dtype)] for dtype in self._dtypes]
        for offset, starts in self._batches:
            start, stop = starts[bucket : bucket + 2].tolist()
            for own, dtype in zip(pieces, self._dtypes, strict=True):
                self._file.seek(offset + start * dtype.itemsize)
                own.append(np.frombuffer(self._file.read((stop - start) * dtype.itemsize), dtype))
                offset += int(starts[-1]) * dtype.itemsize
        return [np.concat(own) for own in pieces]

    def close(self) -> None:
        self._file.close()
