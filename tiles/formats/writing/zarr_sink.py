"""A Zarr output. A region is a few whole chunks, so no two writers share a file."""

import math
from itertools import product
from typing import Any

from cumulon.tiles.formats.conventions import ALL_CHUNKS_WRITTEN
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sources import as_matrix

_CHUNKS_PER_REGION = 16
_CHUNKS_AT_A_TIME = 4
_METADATA = "zarr.json"


class ZarrSink(Sink):
    @property
    def parts(self) -> Parts:
        (rows, columns), (height, width) = as_matrix(self.shape), self._chunk_shape
        return Parts(-(-rows // height) * -(-columns // width) + 1)

    def start(self) -> None:
        files: dict[str, Any] = {}
        self._array_in(files)
        self.draft.write_files({_METADATA: files[_METADATA].to_bytes()})

    def _array_in(self, files: dict[str, Any]) -> Any:
        """The whole array, in a store that holds only what is written to it here."""
        import zarr

        return zarr.create_array(
            files,
            shape=self.shape,
            dtype=self.dtype,
            chunks=self._chunk_shape[2 - len(self.shape) :],
            attributes={ALL_CHUNKS_WRITTEN: True},
            config={"write_empty_chunks": True},
        )

    @property
    def _chunk_shape(self) -> Shape:
        return _squarest(max(self.region_cells // _CHUNKS_PER_REGION, 1), as_matrix(self.shape))

    @property
    def _region_shape(self) -> Shape:
        return self._chunks(_CHUNKS_PER_REGION)

    def _chunks(self, count: int) -> Shape:
        """The shape of a block of up to so many chunks."""
        (rows, columns), (height, width) = as_matrix(self.shape), self._chunk_shape
        down, across = _squarest(count, (-(-rows // height), -(-columns // width)))
        return down * height, across * width

    def _write_region(self, number: int, block: Tile) -> None:
        files: dict[str, Any] = {}
        array, dropped_axes = self._array_in(files), 2 - len(self.shape)
        del files[_METADATA]
        # A few chunks at a time, since each is in memory several times until it is written.
        (rows, columns), (height, width) = self._region(number), self._chunks(_CHUNKS_AT_A_TIME)
        for top, left in product(range(0, len(block), height), range(0, block.shape[1], width)):
            cells = block[top : top + height, left : left + width]
            row, column = rows.start + top, columns.start + left
            place = slice(row, row + len(cells)), slice(column, column + cells.shape[1])
            array[place[dropped_axes:]] = cells.reshape(cells.shape[dropped_axes:])
            self.draft.write_files({name: files.pop(name).to_bytes() for name in list(files)})


def _squarest(cells: int, within: Shape) -> Shape:
    """A shape of up to `cells` that is as square as `within` allows."""
    rows, columns = (max(length, 1) for length in within)
    height = min(rows, max(math.isqrt(cells), cells // columns))
    return height, min(columns, cells // height)
