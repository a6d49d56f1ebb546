"""The formats of a tile. A format never changes a value: every kernel takes them all.

Tiles of a dense matrix are NumPy arrays. Each tile of a sparse matrix is, by its own density, a
NumPy array, a SciPy CSR array or, if it has few entries for its length, a COO array.
In a sparse matrix a zero is an absent entry, and has no sign. Only a semiring tells a *stored* zero
from an absent entry. A tile with stored zeros is never a NumPy array, and other kernels get it
`without_stored_zeros`.
"""

import copy
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from cumulon.tiles.blocks import in_row_order, true_places
from cumulon.tiles.caching import attributes_of
from cumulon.tiles.grid import Region, Shape, Tile, region_shape

AnyTile: TypeAlias = Any
"""A NumPy array or a SciPy sparse array, which share no useful static type."""

MAX_SPARSE_DENSITY = 0.2
"""Above this, BLAS on the whole tile beats a sparse kernel by more than the zeros cost."""
INDEX_BYTES = 4
HYPERSPARSE_RATIO = 16
MIN_HYPERSPARSE_LENGTH = 2048
MIN_LONG_ROWS, MIN_ENTRIES_IN_CSR_ROW = 2**15, 3
"""A CPU cannot predict the ends of shorter rows, which makes CSR's loops slower than COO's."""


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


def is_hypersparse(shape: tuple[int, ...], entries: int) -> bool:
    """Whether CSR, which takes memory even for an empty row, would dwarf the entries."""
    return max(shape) >= max(MIN_HYPERSPARSE_LENGTH, HYPERSPARSE_RATIO * entries)


def suits_coo(shape: tuple[int, ...], entries: int) -> bool:
    has_short_rows = min(shape) >= MIN_LONG_ROWS and entries < MIN_ENTRIES_IN_CSR_ROW * shape[0]
    return has_short_rows or is_hypersparse(shape, entries)


def count_positions(positions: Tile, length: int) -> tuple[Tile, Tile]:
    """The distinct positions along an axis, in order, and how often each occurs."""
    if length > len(positions):
        return np.unique(positions, return_counts=True)
    counts = np.bincount(positions)
    return np.flatnonzero(counts), counts[counts > 0]


def from_entries(values: Tile, rows: Tile, columns: Tile, shape: Shape) -> AnyTile:
    """A COO array."""
    from scipy.sparse import coo_array

    places = rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False)
    return coo_array((values, places), shape=shape)


def sorted_entries(values: Tile, rows: Tile, columns: Tile, shape: Shape) -> AnyTile:
    """A COO array of entries that are sorted by row and then by column, with none repeated."""
    tile = from_entries(values, rows, columns, shape)
    tile.has_canonical_format = True
    return tile


def whole_sparse(matrix: AnyTile) -> AnyTile:
    """A whole SciPy matrix as the driver keeps it: sorted, with repeated entries added up, and as
    CSR unless nearly all its rows are empty. It may change `matrix`, and share its arrays."""
    from scipy.sparse import coo_array

    use_coo = is_hypersparse(matrix.shape[:1], matrix.nnz)
    matrix = coo_array(matrix) if use_coo else as_csr(matrix)
    matrix.sum_duplicates()
    return matrix


def compact(tile: AnyTile) -> AnyTile:
    """A tile of a sparse matrix, in the format that suits its density. A row or a column on
    its own is dense, unless it is hypersparse."""
    max_entries = MAX_SPARSE_DENSITY * tile.shape[0] * tile.shape[1] if min(tile.shape) > 1 else -1
    if not is_sparse(tile):
        entries = int(np.count_nonzero(is_entry := tile != 0))
        if entries <= max_entries or is_hypersparse(tile.shape, entries):
            places = true_places(is_entry)
            return _in_sparse_format(sorted_entries(tile[places], *places, tile.shape))
        # Adding zero takes the sign off -0.0.
        return tile + 0 if tile.dtype.kind == "f" else tile
    is_sorted_coo = tile.format == "coo" and tile.has_canonical_format
    stays_coo = suits_coo if is_sorted_coo else is_hypersparse
    if not (tile.format == "coo" and stays_coo(tile.shape, tile.nnz)):
        if tile.nnz > max_entries >= 0 and np.count_nonzero(dense := as_dense(tile)) > max_entries:
            return dense
        tile = tile.tocsr()
    if not tile.has_canonical_format or has_stored_zeros(tile):
        tile = tile.copy()
        tile.sum_duplicates()
        tile.eliminate_zeros()
    stays_sparse = tile.nnz <= max_entries or is_hypersparse(tile.shape, tile.nnz)
    return _in_sparse_format(tile) if stays_sparse else as_dense(tile)


def compact_with_zeros(tile: AnyTile) -> AnyTile:
    """As `compact`, but stored zeros stay. No entry may repeat."""
    if not has_stored_zeros(tile):
        return compact(tile)
    tile = _in_sparse_format(tile)
    return tile if tile.has_canonical_format else tile.sorted_indices()


def has_stored_zeros(tile: AnyTile) -> bool:
    """The tile remembers the answer, as a loop asks again in each iteration."""
    if not is_sparse(tile):
        return False
    known = attributes_of(tile)
    if "_transpose_of" in known:
        return has_stored_zeros(known["_transpose_of"])
    if "_has_zeros" not in known:
        known["_has_zeros"] = not tile.data.all()
    return bool(known["_has_zeros"])


def without_stored_zeros(tile: AnyTile) -> AnyTile:
    """The tile keeps this copy of itself, which `resident_bytes` allows for."""
    if not has_stored_zeros(tile):
        return tile
    known = attributes_of(tile)
    if "_transpose_of" in known:
        return transposed(without_stored_zeros(known["_transpose_of"]))
    if "_without_zeros" not in known:
        known["_without_zeros"] = compact(tile)
    return known["_without_zeros"]


@lru_cache(64)
def empty_tile(shape: Shape, dtype: np.dtype[Any]) -> AnyTile:
    """Shared by all its readers."""
    nowhere = np.empty(0, np.int32)
    return compact(sorted_entries(np.empty(0, dtype), nowhere, nowhere, shape))


def _in_sparse_format(tile: AnyTile) -> AnyTile:
    if not suits_coo(tile.shape, tile.nnz):
        return tile.tocsr()
    if tile.format == "coo" and tile.has_canonical_format:
        return tile
    # CSR sorts entries faster than COO does, unless most of its rows are empty.
    if not is_hypersparse(tile.shape, tile.nnz) and (tile := tile.tocsr()).has_canonical_format:
        return sorted_entries(tile.data, entry_rows(tile), tile.indices, tile.shape)
    tile = tile.tocoo(copy=True)
    tile.sum_duplicates()
    return tile


def in_standard_layout(tile: AnyTile) -> AnyTile:
    """BLAS rounds by memory layout, and NumPy changes that of an unaligned array, such as one
    straight off the network. So every tile passes through here before any kernel sees it."""
    if is_sparse(tile):
        return _in_sparse_format(tile)
    if not (flags := tile.flags).c_contiguous:
        return in_row_order(tile)
    return tile if flags.aligned else tile.copy()


def transposed(tile: AnyTile) -> AnyTile:
    """`tile.T`, without SciPy's checks of a COO array, which take longer than a small product."""
    if not is_sparse(tile):
        return tile.T
    if (original := attributes_of(tile).get("_transpose_of")) is not None:
        return original
    if tile.format == "coo":
        flipped = copy.copy(tile)
        flipped._shape, flipped.coords = tile.shape[::-1], tile.coords[::-1]
        flipped.has_canonical_format = False
    else:
        flipped = tile.T
    flipped._transpose_of = tile
    return flipped


def region_of(tile: AnyTile, region: Region) -> AnyTile:
    """`tile[region]`, in any format. The slices must lie within the tile."""
    if not is_sparse(tile) or tile.format != "coo":
        return tile[region]
    rows, columns = region
    near = slice(None)
    if tile.has_canonical_format:
        near = slice(*tile.row.searchsorted(np.array([rows.start, rows.stop], tile.row.dtype)))
    down, across = tile.row[near] - rows.start, tile.col[near] - columns.start
    height, width = shape = region_shape(region)
    inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    return from_entries(tile.data[near][inside], down[inside], across[inside], shape)


def rows_of(tile: AnyTile, rows: slice | Tile) -> AnyTile:
    """`tile[rows]`, in any format."""
    if not is_sparse(tile) or tile.format != "coo":
        return tile[rows]
    if not isinstance(rows, slice):
        return tile.tocsr()[rows]
    return region_of(tile, (slice(*rows.indices(tile.shape[0])[:2]), slice(0, tile.shape[1])))


def with_values(pattern: AnyTile, values: Tile) -> AnyTile:
    """A CSR tile with the same entries present as `pattern`."""
    return type(pattern)((values, pattern.indices, pattern.indptr), shape=pattern.shape)


def entry_rows(pattern: AnyTile) -> Tile:
    """The row of each entry of a CSR tile."""
    return np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))


def arrays_of(tile: AnyTile) -> tuple[Tile, ...]:
    if not is_sparse(tile):
        return (tile,)
    if tile.format == "coo":
        return tile.data, tile.col, tile.row
    return tile.data, tile.indices, tile.indptr


def tile_bytes(tile: AnyTile) -> int:
    return sum(array.nbytes for array in arrays_of(tile))


def resident_bytes(tile: AnyTile) -> int:
    """What it may come to take while it is kept in memory."""
    return tile_bytes(tile) * (2 if has_stored_zeros(tile) else 1)


def bytes_per_element(dtype: np.dtype[Any], density: float | None) -> float:
    """Expected, if the entries are spread evenly."""
    if density is None or density > MAX_SPARSE_DENSITY:
        return dtype.itemsize
    return density * (dtype.itemsize + INDEX_BYTES)


def stored_bytes(shape: Shape, dtype: np.dtype[Any], density: float | None) -> int:
    thin = min(shape) == 1
    return round(shape[0] * shape[1] * bytes_per_element(dtype, None if thin else density))
