"""NumPy's .npy files: the header is read when opened, the data by the nodes."""

import io
import math
import os
import threading
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from cumulon.tiles.formats.opened import FileSource, OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.reading.file_layout import MAX_SPOOL_BYTES, FileLayout, Sizes, gap_bytes
from cumulon.tiles.formats.reading.ranges import FetchedFile, checked_on_disk, read_range
from cumulon.tiles.formats.reading.read_ahead import Fetch
from cumulon.tiles.formats.reading.reads import Block, Read, cells_in_order, cuts_within, hull
from cumulon.tiles.grid import Region, Tile, even_cuts, region_shape
from cumulon.tiles.io.locations import Location
from cumulon.tiles.io.traffic import Traffic, record
from cumulon.tiles.sources import as_matrix, check_supported

_HEADER_BLOCK_BYTES = 2**12
_LOCAL_BATCH_BYTES = 2**20
_MAX_SKIPPED_RATIO = 8
_PARSING = threading.Lock()
"""Before Python 3.11.8, threads that parse Python at once can fail."""


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    size_bytes: int

    def check_complete(self, file_bytes: int) -> None:
        needed_bytes = math.prod(self.shape) * self.dtype.itemsize
        data_bytes = file_bytes - self.size_bytes
        if min(self.shape, default=0) < 0 or data_bytes < needed_bytes:
            raise ValueError(
                f"shape {self.shape} needs {needed_bytes:,} bytes, and it has {data_bytes:,}"
            )


@dataclass(frozen=True)
class NpySource(FileSource):
    file: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    header: Header

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterable[Read]:
        if not self._is_transposed:
            return self._stored_reads(regions, sizes)
        reads = self._stored_reads([region[::-1] for region in regions], sizes)
        return (read.then(Block.transposed) for read in reads)

    def file_layout(self, sizes: Sizes) -> FileLayout:
        order = "F" if self._is_transposed else "C"
        shape, is_local = as_matrix(self.shape), self.file.is_local
        return FileLayout.of_cells(shape, self.dtype.itemsize, order, is_local, sizes)

    @property
    def _is_transposed(self) -> bool:
        return self.header.fortran_order and as_matrix(self.shape)[0] > 1

    @property
    def _row_bytes(self) -> int:
        """From here on, rows and columns are as they are stored."""
        return as_matrix(self.shape)[not self._is_transposed] * self.dtype.itemsize

    def _stored_reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterator[Read]:
        if is_local := self.file.is_local:
            # A disk gives any part cheaply, so each region is read alone and nothing is spooled.
            axes = zip(*regions, strict=True)
            cuts = [sorted({end for at in axis for end in (at.start, at.stop)}) for axis in axes]
        else:
            cuts = self._range_cuts(regions, sizes)
        for cell in cells_in_order(cuts[0], cuts[1], regions):
            start, stop = self._span(cell)
            nbytes = (
                math.prod(region_shape(cell)) * self.dtype.itemsize if is_local else stop - start
            )
            read = partial(self._read_local if is_local else self._read_remote, cell)
            yield Read([Fetch(read, nbytes, is_local)], lambda blocks, _: blocks)

    def _range_cuts(self, regions: Sequence[Region], sizes: Sizes) -> list[list[int]]:
        """A grid of which each cell is one range: several rows, or else a part of one."""
        rows, columns = hull(regions)
        wanted_bytes = (width := columns.stop - columns.start) * self.dtype.itemsize
        range_bytes = sizes.range_bytes
        if wanted_bytes <= range_bytes and self._row_bytes - wanted_bytes <= gap_bytes(False):
            step = max(range_bytes // self._row_bytes, 1)
            return [cuts_within(rows, step), [columns.start, columns.stop]]
        if wanted_bytes > 2 * range_bytes:
            # A range of each row of a band waits in the spool.
            goes_down = len(regions) > 1 and regions[0][1] == regions[1][1]
            band = rows if goes_down else regions[0][0]
            range_bytes = sizes.side_by_side(band.stop - band.start, MAX_SPOOL_BYTES)
        pieces = even_cuts(width, min(math.ceil(wanted_bytes / range_bytes), width))
        return [cuts_within(rows, 1), [columns.start + cut for cut in pieces]]

    def _span(self, region: Region) -> tuple[int, int]:
        (rows, columns), itemsize = region, self.dtype.itemsize
        start = rows.start * self._row_bytes + columns.start * itemsize
        stop = (rows.stop - 1) * self._row_bytes + columns.stop * itemsize
        return self.header.size_bytes + start, self.header.size_bytes + stop

    def _read_remote(self, region: Region) -> Block:
        content = read_range(self.file, *self._span(region))
        with self.file.reading():
            return Block(region[0].start, region[1].start, self._cells(content, region))

    def _read_local(self, region: Region) -> Block:
        rows, columns = region
        values = np.empty(region_shape(region), self.header.dtype)
        gap = self._row_bytes - values[0].nbytes
        with self.file.reading(), self.file.open() as stream, checked_on_disk(self.file, stream):
            if 0 < gap <= gap_bytes(True):
                for first in range(
                    0, len(values), step := _LOCAL_BATCH_BYTES // self._row_bytes + 1
                ):
                    batch = values[first : first + step]
                    part = slice(rows.start + first, rows.start + first + len(batch)), columns
                    start, stop = self._span(part)
                    stream.seek(start)
                    batch[:] = self._cells(stream.read(stop - start), part)
            elif 0 < gap <= _MAX_SKIPPED_RATIO * values[0].nbytes:
                _read_rows(stream.fileno(), self._span(region)[0], values, gap)
            else:
                start = self._span(region)[0]
                for number, line in enumerate(values if gap else [values]):
                    stream.seek(start + number * self._row_bytes)
                    if stream.readinto(line.data) < line.nbytes:  # type: ignore[attr-defined]
                        raise EOFError("it ends early")
        record(Traffic(bytes_read=values.nbytes))
        return Block(rows.start, columns.start, values)

    def _cells(self, content: Any, region: Region) -> Tile:
        start, stop = self._span(region)
        if len(content) != stop - start:
            raise EOFError(f"the bytes from {start:,} on are not all there")
        strides = self._row_bytes, self.dtype.itemsize
        return np.ndarray(region_shape(region), self.header.dtype, content, strides=strides)


def _read_rows(descriptor: int, start: int, values: Tile, gap_bytes: int) -> None:
    """Many rows to a call. With one for each row, threads mostly wait for the interpreter."""
    skipped = bytearray(gap_bytes)
    row_bytes = values[0].nbytes + gap_bytes
    # A call takes at most 1,024 buffers, and reads under 2 GiB.
    step = min(max(2**30 // row_bytes, 1), 512)
    for first in range(0, len(values), step):
        buffers = [each for row in values[first : first + step] for each in (row, skipped)]
        wanted = len(buffers) // 2 * row_bytes - gap_bytes
        if os.preadv(descriptor, buffers[:-1], start) < wanted:
            raise EOFError("it ends early")
        start += wanted + gap_bytes


def read_header(stream: IO[bytes]) -> Header:
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    try:
        return Header(*read(stream), stream.tell())
    except (tokenize.TokenError, SyntaxError, TypeError):
        raise ValueError("its header cannot be read") from None


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, _open_npy, is_brief=True)


def _open_npy(file: Location) -> OpenedMatrix:
    with io.BufferedReader(FetchedFile(file), _HEADER_BLOCK_BYTES) as stream:
        stream.peek()  # The request is made outside the lock.
        with _PARSING:
            header = read_header(stream)
    check_supported(f"the matrix file {file}", header.shape, header.dtype)
    header.check_complete(file.size_bytes)
    return OpenedMatrix(NpySource(file, header.shape, header.dtype.newbyteorder("="), header))
