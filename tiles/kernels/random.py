"""Random matrices whose every element depends only on seed, shape and position."""

import numpy as np

from cumulon.tiles.grid import Region, Shape, Tile, region_shape

STREAMS = {"uniform": 0, "normal": 1}


def random_tile(distribution: str, seed: int, shape: Shape, region: Region) -> Tile:
    """A region of a standard "uniform" or "normal" matrix.

    Each element takes exactly one draw, so a tile can jump to its place in the stream.
    """
    rows, columns = region
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(STREAMS[distribution], *shape)))
    generator = np.random.Generator(bits)
    tile = np.empty(region_shape(region))
    skipped = shape[1] - tile.shape[1]
    bits.advance(rows.start * shape[1] + columns.start)
    for run in tile if skipped else [tile]:
        generator.random(out=run)
        bits.advance(skipped)
    if distribution == "normal":
        from scipy.special import ndtri

        # The quantile of 0 is infinite.
        ndtri(np.maximum(tile, 2.0**-54, out=tile), out=tile)
    return tile
