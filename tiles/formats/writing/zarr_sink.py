"""A Zarr output. A region is a few whole chunks, so no two writers share a file."""

import math
from typing import Any

from cumulon.tiles.formats.conventions import ALL_CHUNKS_WRITTEN
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sources import as_matrix

_CHUNKS_PER_REGION = 16


class ZarrSink(Sink):
    def start(self) -> None:
        import zarr

        zarr.create_array(
            self.output,
            shape=self.shape,
            dtype=self.dtype,
            chunks=self._chunk_shape[2 - len(self.shape) :],
            attributes={ALL_CHUNKS_WRITTEN: True},
        )

    @property
    def _chunk_shape(self) -> Shape:
        return _squarest(max(self.region_cells // _CHUNKS_PER_REGION, 1), as_matrix(self.shape))

    @property
    def _region_shape(self) -> Shape:
        (rows, columns), (height, width) = as_matrix(self.shape), self._chunk_shape
        down, across = _squarest(_CHUNKS_PER_REGION, (-(-rows // height), -(-columns // width)))
        return down * height, across * width

    def _write_region(self, number: int, block: Tile) -> None:
        import zarr

        dropped_axes = 2 - len(self.shape)
        stored: Any = zarr.open_array(self.output, mode="r+")
        config: Any = {"write_empty_chunks": True}
        array = zarr.Array(zarr.AsyncArray(stored.metadata, stored.store_path, config))
        array[self._region(number)[dropped_axes:]] = block.reshape(block.shape[dropped_axes:])

    def _complete(self) -> None:
        # Zarr writes a chunk under this name first, and a killed writer leaves it behind.
        for leftover in list(self.output.rglob("*.partial")):
            leftover.unlink()


def _squarest(cells: int, within: Shape) -> Shape:
    """A shape of up to `cells` that is as square as `within` allows."""
    rows, columns = (max(length, 1) for length in within)
    height = min(rows, max(math.isqrt(cells), cells // columns))
    return height, min(columns, cells // height)
