"""The tilings among which the time model chooses."""

import math

from cumulon.plans.template import Template
from cumulon.tiles.errors import TooLargeError, whole_number
from cumulon.tiles.grid import Tiling, even_cuts

TILE_EDGES = (4096, 2048, 1024, 512, 256)
SHARED_OUT_EDGES = (2048, 1024, 512)
THOROUGH_EDGES = tuple(round(4096 / 2 ** (step / 8)) for step in range(33))
MAX_TILES = 1_000_000
"""In one matrix."""


def candidate_tilings(
    template: Template, slots: int, tile: int | None = None, thorough: bool = False
) -> list[Tiling]:
    """For a cluster with so many slots in all. `tile` forces one tiling."""
    lengths = template.lengths
    if tile is not None:
        _require_few_tiles(template, whole_number("tile", tile, 1))
        return [Tiling.fixed(lengths, tile)]
    _require_few_tiles(template, TILE_EDGES[0])
    edges = [edge for edge in TILE_EDGES if _most_tiles(template, edge)[0] <= MAX_TILES]
    tilings = [Tiling.balanced(lengths, edge) for edge in edges]
    for edge in THOROUGH_EDGES if thorough else SHARED_OUT_EDGES:
        if edge < edges[-1]:
            break
        # A multiple of the slots leaves none idle, without making every tile small.
        shared_out = {
            length: even_cuts(length, slots * math.ceil(length / edge / slots))
            for length in lengths
            if length >= slots * edges[-1]
        }
        for others in (2 * edge, TILE_EDGES[0])[: 1 + thorough]:
            tilings.append(Tiling(Tiling.balanced(lengths, others).cuts | shared_out))
    return list(dict.fromkeys(tilings))


def for_any_job(template: Template, tilings: list[Tiling], slots: int) -> Tiling:
    """With no job to time, as when an input is persisted: large tiles, but two for each slot."""
    for tiling in tilings:
        if max(math.prod(tiling.grid(shape).counts) for shape in template.shapes) >= 2 * slots:
            return tiling
    return tilings[-1]


def _most_tiles(template: Template, edge: int) -> tuple[int, tuple[int, int]]:
    return max(
        (math.prod(max(-(-n // edge), 1) for n in shape), shape) for shape in template.shapes
    )


def _require_few_tiles(template: Template, edge: int) -> None:
    count, (rows, columns) = _most_tiles(template, edge)
    if count > MAX_TILES:
        raise TooLargeError(
            f"a {rows:,} x {columns:,} matrix has {count:,} tiles of edge {edge:,}; "
            f"the limit is {MAX_TILES:,}. Use a larger tile"
        )
