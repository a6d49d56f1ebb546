"""The two formats of a tile. A format never changes a value: every kernel takes both.

Tiles of a dense matrix are NumPy arrays. Each tile of a sparse matrix is an array or a SciPy
sparse array, by its own density. In a sparse matrix a zero is an absent entry, and has no sign.
"""

from typing import Any, TypeAlias

import numpy as np

from cumulon.tiles.grid import Shape, Tile

AnyTile: TypeAlias = Any
"""A NumPy array or a SciPy sparse array, which share no useful static type."""

MAX_SPARSE_DENSITY = 0.2
"""Above this, BLAS on the whole tile beats a sparse kernel by more than the zeros cost."""
INDEX_BYTES = 4


def is_sparse(tile: AnyTile) -> bool:
    return not isinstance(tile, np.ndarray)


def can_be_sparse(dtype: np.dtype[Any]) -> bool:
    """SciPy has no half precision."""
    return dtype != np.float16


def as_dense(tile: AnyTile) -> Tile:
    dense: Tile = tile.toarray(order="C") if is_sparse(tile) else tile
    return dense


def as_csr(tile: AnyTile) -> AnyTile:
    from scipy.sparse import csr_array

    return csr_array(tile)


def compact(tile: AnyTile) -> AnyTile:
    """A tile of a sparse matrix, in the one form that its values call for. Rows and columns on
    their own are always dense, so that they broadcast."""
    most_entries = MAX_SPARSE_DENSITY * tile.shape[0] * tile.shape[1] if min(tile.shape) > 1 else -1
    if not is_sparse(tile):
        if np.count_nonzero(tile) <= most_entries:
            return as_csr(tile)
        # Adding zero takes the sign off -0.0.
        return tile + 0 if tile.dtype.kind == "f" else tile
    tile = tile.tocsr()
    if not (tile.has_canonical_format and tile.data.all()):
        tile = tile.copy()
        tile.sum_duplicates()
        tile.eliminate_zeros()
    return tile if tile.nnz <= most_entries else as_dense(tile)


def in_standard_layout(tile: AnyTile) -> AnyTile:
    """BLAS rounds by memory layout, and NumPy changes that of an unaligned array, such as one
    straight off the network. So every tile passes through here before any kernel sees it."""
    if is_sparse(tile):
        return tile.tocsr()
    return np.require(tile, requirements=["C_CONTIGUOUS", "ALIGNED"])


def with_values(pattern: AnyTile, values: Tile) -> AnyTile:
    """A CSR tile with the same entries present as `pattern`."""
    return type(pattern)((values, pattern.indices, pattern.indptr), shape=pattern.shape)


def entry_rows(pattern: AnyTile) -> Tile:
    """The row of each entry of a CSR tile."""
    return np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))


def arrays_of(tile: AnyTile) -> tuple[Tile, ...]:
    return (tile.data, tile.indices, tile.indptr) if is_sparse(tile) else (tile,)


def tile_bytes(tile: AnyTile) -> int:
    return sum(array.nbytes for array in arrays_of(tile))


def bytes_per_element(dtype: np.dtype[Any], density: float | None) -> float:
    """Expected, if the entries are spread evenly."""
    if density is None or density > MAX_SPARSE_DENSITY:
        return dtype.itemsize
    return density * (dtype.itemsize + INDEX_BYTES)


def stored_bytes(shape: Shape, dtype: np.dtype[Any], density: float | None) -> int:
    thin = min(shape) == 1
    return round(shape[0] * shape[1] * bytes_per_element(dtype, None if thin else density))
