"""Makes a tile that is too large to be dense from dense pieces, each made sparse at once."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np

from cumulon.plans.operators.gather import Tiled
from cumulon.plans.operators.sparsify import PIECE_EDGE
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.grid import Grid, Index, Overlap, Region, Shape, Tiling, even_cuts
from cumulon.tiles.sparse import AnyTile, compact, in_standard_layout, region_of


@lru_cache(16)
def tiling_of_pieces(tiling: Tiling, shape: Shape) -> Tiling:
    """With more cuts along the axes of that shape, if it needs them."""
    finer = {}
    for length in (n for n in shape if tiling.edge(n) > PIECE_EDGE):
        tiles = pairwise(tiling.cuts[length])
        cuts = (np.add(a, even_cuts(b - a, -((a - b) // PIECE_EDGE))[1:]) for a, b in tiles)
        finer[length] = 0, *np.concat(list(cuts)).tolist()
    return Tiling(tiling.cuts | finer) if finer else tiling


def place_of_piece(grid: Grid, piece: Region) -> tuple[Index, Region]:
    """The tile that it lies in, and where."""
    row, column = (
        bisect_right(cuts, at.start, 1, len(cuts) - 1) - 1
        for cuts, at in zip(grid, piece, strict=True)
    )
    top, left = grid.rows[row], grid.columns[column]
    rows, columns = piece
    within = (
        slice(rows.start - top, rows.stop - top),
        slice(columns.start - left, columns.stop - left),
    )
    return (row, column), within


def piece_of(tile: Callable[[], AnyTile], region: Region) -> AnyTile:
    return in_standard_layout(region_of(tile(), region))


def from_pieces(
    whole: Tiled, index: Index, pieces: deque[tuple[Overlap, Callable[[], AnyTile]]]
) -> AnyTile:
    """Empties `pieces`, which frees what each was made from."""
    taken = (pieces.popleft() for _ in range(len(pieces)))
    made = ((overlap, compact(promise())) for overlap, promise in taken)
    return assemble(whole.grid.region(*index), whole.dtype, made, sparse=True)
