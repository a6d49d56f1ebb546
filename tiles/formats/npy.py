"""NumPy's .npy files: the header is read when opened, the data by the nodes."""

import math
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.lib import format as npy

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import reading
from cumulon.tiles.grid import Region, Tile
from cumulon.tiles.sources import ArraySource, check_supported


@dataclass(frozen=True)
class NpySource:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_driver: ClassVar[bool] = False
    density: ClassVar[None] = None

    def read(self, region: Region) -> Tile:
        with reading(self.path, "matrix file"):
            mapped = ArraySource(np.load(self.path, mmap_mode="r", allow_pickle=False))
            if (mapped.shape, mapped.dtype) != (self.shape, self.dtype):
                raise BadValueError(f"the matrix file {self.path} has changed since it was loaded")
            return mapped.read(region)


def open_npy(path: Path) -> NpySource:
    if path.suffix.lower() == ".gz":
        raise BadValueError(f"the matrix file {path} is gzipped; unzip it, so that nodes can seek")
    with path.open("rb") as file:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        try:
            shape, _, dtype = read_header(file)
        except (tokenize.TokenError, SyntaxError, TypeError):
            raise ValueError("its header cannot be read") from None
        data_bytes = path.stat().st_size - file.tell()
    check_supported(f"the matrix file {path}", shape, dtype)
    needed_bytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or data_bytes < needed_bytes:
        raise ValueError(f"shape {shape} needs {needed_bytes:,} bytes, and it has {data_bytes:,}")
    return NpySource(path.resolve(), shape, dtype.newbyteorder("="))
