"""A .npy output: one file, in which each region is a run of bytes."""

import io

from numpy.lib import format as npy

from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.formats.writing.sink import Sink, consecutive_regions
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sources import as_matrix


class NpySink(Sink):
    def disk_bytes(self, entries: float) -> float:
        return self.size * self.dtype.itemsize

    @property
    def parts(self) -> Parts:
        size_bytes = len(self._header) + self.size * self.dtype.itemsize
        return Parts(max(self._region_count, 1), are_pieces=True, size_bytes=size_bytes)

    def start(self) -> None:
        if not self.size:
            self.draft.write_piece(0, [self._header], 0)

    @property
    def _header(self) -> bytes:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(file := io.BytesIO(), header)
        return file.getvalue()

    @property
    def _region_shape(self) -> Shape:
        min_cells = self.draft.min_piece_bytes // self.dtype.itemsize
        return consecutive_regions(as_matrix(self.shape)[1], self.region_cells, min_cells)

    def _write_region(self, number: int, block: Tile) -> None:
        if number == 0:
            self.draft.write_piece(0, [self._header, block.data], 0)
            return
        rows, columns = self._region(number)
        first_cell = rows.start * as_matrix(self.shape)[1] + columns.start
        offset = len(self._header) + first_cell * self.dtype.itemsize
        self.draft.write_piece(number, [block.data], offset)
