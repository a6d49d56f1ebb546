"""Cuts a dense tile into blocks that stay in a core's cache from one pass to the next.

The cuts follow from the tile's shape and order alone, so a sum of blocks has the same bits on any
node.
"""

import numpy as np

from cumulon.tiles.grid import Region, Shape, Tile

BLOCK_ELEMENTS = 2**17
"""Smaller blocks are no faster on one core, and between two calls of NumPy a node's slots wait for
each other's interpreter lock."""
CROSSWISE_ELEMENTS, CROSSWISE_ROWS = 2**15, 128
"""A block that is read across its rows uses only some of the cache's sets."""


def block_shape(shape: Shape, crosswise: bool = False) -> Shape:
    """For a tile in C order: whole rows, if they fit. `crosswise` suits both orders at once."""
    rows, columns = shape
    elements = CROSSWISE_ELEMENTS if crosswise else BLOCK_ELEMENTS
    width = min(columns, elements // min(rows, CROSSWISE_ROWS if crosswise else 1))
    return min(rows, elements // width), width


def block_regions(shape: Shape, block: Shape) -> list[Region]:
    """Row by row. No slice reaches past the tile."""
    down, across = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, block, strict=True)
    )
    return [(rows, columns) for rows in down for columns in across]


def is_column_major(tile: Tile) -> bool:
    return min(tile.shape) > 1 and tile.strides[0] < tile.strides[1]


def true_places(mask: Tile) -> tuple[Tile, Tile]:
    """As `nonzero`, which is slow on two dimensions."""
    if not is_column_major(mask):
        return np.divmod(np.flatnonzero(mask), mask.shape[1])
    columns, rows = np.divmod(np.flatnonzero(mask.T), len(mask))
    order = rows.argsort(kind="stable")
    return rows[order], columns[order]


def in_row_order(tile: Tile) -> Tile:
    """The tile, or a copy in C order. NumPy's own copy misses the cache along a long row."""
    if tile.size <= CROSSWISE_ELEMENTS or not is_column_major(tile):
        return np.ascontiguousarray(tile)
    copy = np.empty(tile.shape, tile.dtype)
    for region in block_regions(tile.shape, block_shape(tile.shape, crosswise=True)):
        copy[region] = tile[region]
    return copy
