"""Reads a region of a matrix that is stored as plain rows of bytes."""

from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from cumulon.tiles.grid import Region, Tile, region_shape

Fetch = Callable[[list[int], list[int]], Iterable[bytes]]
"""Gives the bytes from each start to its stop."""

_SMALL_GAP_BYTES = 2**14
_BATCH_BYTES = 2**23


def fetch_from(file: IO[bytes]) -> Fetch:
    def fetch(starts: list[int], stops: list[int]) -> Iterable[bytes]:
        for start, stop in zip(starts, stops, strict=True):
            file.seek(start)
            yield file.read(stop - start)

    return fetch


def read_region(
    fetch: Fetch, offset: int, width: int, dtype: np.dtype[Any], region: Region
) -> Tile:
    """From rows of `width` cells that start at the byte `offset`."""
    tile = np.empty(region_shape(region), dtype.newbyteorder("="))
    if not tile.size:
        return tile
    rows, columns = region
    row_bytes, wanted_bytes = width * dtype.itemsize, tile.shape[1] * dtype.itemsize
    # Reading across a small gap is quicker than asking for each row.
    across_gaps = row_bytes - wanted_bytes <= _SMALL_GAP_BYTES
    step = max(_BATCH_BYTES // (row_bytes if across_gaps else wanted_bytes), 1)
    for done in range(0, len(tile), step):
        batch = tile[done : done + step]
        first = offset + (rows.start + done) * row_bytes + columns.start * dtype.itemsize
        starts = range(first, first + len(batch) * row_bytes, row_bytes)
        if across_gaps:
            pieces = fetch([first], [starts[-1] + wanted_bytes])
        else:
            pieces = fetch(list(starts), [start + wanted_bytes for start in starts])
        strides = (row_bytes if across_gaps else wanted_bytes, dtype.itemsize)
        content = b"".join(pieces)
        if len(content) != (len(batch) - 1) * strides[0] + wanted_bytes:
            raise EOFError(f"the bytes from {first:,} on are not all there")
        batch[:] = np.ndarray(batch.shape, dtype, content, strides=strides)
    return tile
