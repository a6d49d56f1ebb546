"""Caches the rows that this process has decoded, so that tiles side by side share one parse.

CSV, Parquet and Zarr decode whole blocks of rows. A band is a run of such blocks, and a large one
is kept in a temporary file.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.formats.raw_rows import fetch_from, read_region
from cumulon.tiles.grid import Region, Tile, axis_overlaps, overlapping, region_shape

MAX_BANDS = 4
BAND_MEMORY_BYTES = 24 * 2**20


class BlockedSource(Protocol):
    @property
    def token(self) -> str:
        """The same in each copy of one source."""

    @property
    def row_cuts(self) -> NDArray[np.int64]:
        """The first row of each block, and then the number of rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def decode(self, blocks: range) -> Iterable[Tile]:
        """The rows of these blocks, a few at a time."""


@dataclass(eq=False)
class _Band:
    token: str
    blocks: range
    lock: threading.Lock = field(default_factory=threading.Lock)
    spool: IO[bytes] | None = None

    def read(self, source: BlockedSource, region: Region) -> Tile:
        with self.lock:
            if self.spool is None:
                spool = tempfile.SpooledTemporaryFile(BAND_MEMORY_BYTES)  # noqa: SIM115
                weakref.finalize(self, spool.close)
                for rows in source.decode(self.blocks):
                    spool.write(np.ascontiguousarray(rows, source.dtype).data)
                self.spool = spool
            return read_region(fetch_from(self.spool), 0, source.shape[1], source.dtype, region)


_bands: list[_Band] = []
_bands_lock = threading.Lock()


def read_cached(source: BlockedSource, region: Region) -> Tile:
    rows, columns = region
    tile = np.empty(region_shape(region), source.dtype)
    if tile.size:
        for band in _bands_for(source.token, overlapping(source.row_cuts, rows)):
            ends = source.row_cuts[[band.blocks.start, band.blocks.stop]].tolist()
            for _, inside, target in axis_overlaps(ends, rows):
                tile[target] = band.read(source, (inside, columns))
    return tile


def _bands_for(token: str, blocks: range) -> list[_Band]:
    """Bands that cover `blocks`, new where none does. The least recently used are dropped."""
    with _bands_lock:
        ours = [band for band in _bands if band.token == token]
        needed, block = [], blocks.start
        while block < blocks.stop:
            band = next((band for band in ours if block in band.blocks), None)
            if band is None:
                later = [band.blocks.start for band in ours if band.blocks.start > block]
                band = _Band(token, range(block, min([blocks.stop, *later])))
            needed.append(band)
            block = band.blocks.stop
        _bands[:] = [*(band for band in _bands if band not in needed), *needed][-MAX_BANDS:]
        return needed
