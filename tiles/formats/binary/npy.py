"""NumPy's .npy files: the header is read when opened, the data by the nodes."""

import math
import tokenize
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from cumulon.tiles.formats.opened import FileSource, OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.raw_rows import fetch_from, read_region
from cumulon.tiles.grid import Region, Tile
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import as_matrix, check_supported

_HEADER_BLOCK_BYTES = 2**12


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
    raw_header: bytes

    def read(self, region: Region) -> Tile:
        header = self.header
        with self.file.reading(), self.file.open(block_size=_HEADER_BLOCK_BYTES) as stream:
            # Not parsed again: before Python 3.11.8, threads that parse at once can fail.
            if stream.read(header.size_bytes) != self.raw_header:
                raise self.file.changed()
            fetch = fetch_from(stream) if self.file.is_local else self._fetch_together
            rows, columns = as_matrix(self.shape)
            if not header.fortran_order or rows == 1:
                return read_region(fetch, header.size_bytes, columns, header.dtype, region)
            transposed = read_region(fetch, header.size_bytes, rows, header.dtype, region[::-1])
            return np.ascontiguousarray(transposed.T)

    def _fetch_together(self, starts: list[int], stops: list[int]) -> list[bytes]:
        pieces = self.file.filesystem.cat_ranges([self.file.path] * len(starts), starts, stops)
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
        return list(pieces)


def read_header(stream: IO[bytes]) -> Header:
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    try:
        return Header(*read(stream), stream.tell())
    except (tokenize.TokenError, SyntaxError, TypeError):
        raise ValueError("its header cannot be read") from None


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    return stack_files(files, _open_npy)


def _open_npy(file: Location) -> OpenedMatrix:
    with file.open(block_size=_HEADER_BLOCK_BYTES) as stream:
        header = read_header(stream)
        stream.seek(0)
        raw_header = stream.read(header.size_bytes)
    check_supported(f"the matrix file {file}", header.shape, header.dtype)
    header.check_complete(file.size_bytes)
    return OpenedMatrix(
        NpySource(file, header.shape, header.dtype.newbyteorder("="), header, raw_header)
    )
