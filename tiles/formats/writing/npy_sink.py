"""A .npy output: one file, in which each region is a run of bytes."""

from numpy.lib import format as npy

from cumulon.tiles.formats.writing.sink import Sink
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.sources import as_matrix


class NpySink(Sink):
    def disk_bytes(self, entries: float) -> float:
        return self.size * self.dtype.itemsize

    def start(self) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        with self.output.open("wb") as file:
            npy.write_array_header_1_0(file, header)
            file.truncate(file.tell() + self.size * self.dtype.itemsize)

    @property
    def _region_shape(self) -> Shape:
        height, width = super()._region_shape
        return height, min(width, self.region_cells)

    def _write_region(self, number: int, block: Tile) -> None:
        rows, columns = self._region(number)
        first_cell = rows.start * as_matrix(self.shape)[1] + columns.start
        with self.output.open("r+b") as file:
            file.seek((first_cell - self.size) * self.dtype.itemsize, 2)
            file.write(block.data)
