"""Sources: the arrays and files from which input tiles are read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Protocol

import numpy as np
import xxhash

from cumulon.tiles.errors import NoLazyFormError, NoLazyTypeError
from cumulon.tiles.grid import Grid, Region, Shape, Tile
from cumulon.tiles.sparse import (
    INDEX_BYTES,
    AnyTile,
    arrays_of,
    compact_with_zeros,
    is_sparse,
    region_of,
    tile_bytes,
)

HASHED_ROWS = 2**20


class Source(Protocol):
    """An array of 0 to 2 dimensions, read by regions of its `as_matrix` shape."""

    on_driver: ClassVar[bool]
    """True if the driver holds the data and sends it out; otherwise nodes read it themselves."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def density(self) -> float | None:
        """The share of entries that are not zero, if the matrix is sparse; otherwise None."""

    def read(self, region: Region) -> AnyTile: ...


class InputSource(Source, Protocol):
    def identity(self) -> str:
        """Changes with the contents, so that a resumed run can refuse other data."""


@dataclass(frozen=True, eq=False)
class ArraySource:
    """A NumPy array, or a SciPy array as `whole_sparse` gives it."""

    array: Any
    stands_for: str | None = None
    """The identity of the file that it is a copy of."""
    on_driver: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(length) for length in self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        native: np.dtype[Any] = self.array.dtype.newbyteorder("=")
        return native

    @property
    def density(self) -> float | None:
        if isinstance(self.array, np.ndarray):
            return None
        return int(self.array.nnz) / max(math.prod(self.shape), 1)

    def identity(self) -> str:
        """A hash of the contents."""
        if self.stands_for:
            return self.stands_for
        checksum = xxhash.xxh3_128()
        for part in _as_hashed(self.array):
            checksum.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        return checksum.hexdigest()

    def read(self, region: Region) -> AnyTile:
        if isinstance(self.array, np.ndarray):
            return np.array(
                self.array.reshape(as_matrix(self.shape))[region], self.dtype, order="C"
            )
        return compact_with_zeros(region_of(self.array, region))

    def has_tile_over(self, grid: Grid, most_bytes: float) -> bool:
        """Whether the entries of a sparse matrix crowd into a tile that takes more than that."""
        if self.density is None or tile_bytes(self.array) <= most_bytes:
            return False
        dense_bytes = np.outer(*map(np.diff, grid)) * self.dtype.itemsize
        if dense_bytes.max() <= most_bytes:
            return False
        sparse_bytes = self.entries_by_tile(grid) * (self.dtype.itemsize + INDEX_BYTES)
        return bool(np.minimum(sparse_bytes, dense_bytes).max() > most_bytes)

    def entries_by_tile(self, grid: Grid) -> Tile:
        """Of a sparse matrix."""
        array = self.array
        if array.format == "coo":
            starts, columns = array.row.searchsorted(grid.rows), array.col
        else:
            starts, columns = array.indptr[list(grid.rows)], array.indices
        return np.array([np.histogram(columns[a:b], grid.columns)[0] for a, b in pairwise(starts)])


def _as_hashed(array: AnyTile) -> Iterator[Tile]:
    """A sparse matrix has the hash of its CSR form, whichever format holds it."""
    if not is_sparse(array) or array.format == "csr":
        yield from arrays_of(array)
        return
    yield from (array.data, array.col)
    for first in range(0, array.shape[0] + 1, HASHED_ROWS):
        rows = np.arange(first, min(first + HASHED_ROWS, array.shape[0] + 1), dtype=array.row.dtype)
        yield array.row.searchsorted(rows).astype(array.col.dtype)


def as_matrix(shape: tuple[int, ...]) -> Shape:
    """Vectors are held as one row and scalars as 1 x 1, which is how they broadcast."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


def check_supported(what: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise NoLazyTypeError(
            f"{what} holds {dtype.name} values; cumulon takes booleans, integers and "
            "real numbers of up to 64 bits"
        )
    if len(shape) > 2:
        raise NoLazyFormError(f"{what} has {len(shape)} dimensions; cumulon takes at most 2")
