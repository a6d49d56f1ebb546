"""Computes a block of tiles within a memory limit, whatever their sizes turn out to be."""

import math
from collections.abc import Callable

from cumulon.plans.lowering.jobs import Job, Step
from cumulon.plans.physical.evaluation import Request, compute_block
from cumulon.plans.physical.layout import Block
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.grid import Index, Tiling
from cumulon.tiles.memory_limit import OverLimitError, memory_limit, release_tile
from cumulon.tiles.sparse import AnyTile


class TileTooLargeError(TooLargeError):
    """Even one tile does not fit in a task's memory. Only a finer tiling can help."""

    def __init__(self, matrix: int) -> None:
        super().__init__(matrix)
        self.matrix = matrix
        """The template's matrix that was being made or loaded."""


def sparse_steps(job: Job) -> list[Step]:
    """Those whose size depends on the data. A job on a primary node makes its operands dense."""
    steps = () if job.on_primary else (visit.step for visit in job.visits)
    return [step for step in steps if step.density is not None]


def compute_within(
    memory_bytes: float,
    job: Job,
    tiling: Tiling,
    parts: int,
    block: Block,
    new_request: Callable[[Block], Request],
    keep: Callable[[Index, AnyTile], None],
) -> None:
    """Give each tile of the block to `keep`. If the block would pass `memory_bytes`, what is left
    of it is done in two halves. A tile's bits do not depend on its block."""
    if math.isinf(memory_bytes):
        for index, tile in compute_block(job, tiling, parts, block, new_request(block)):
            keep(index, tile)
        return
    blocks = [block]
    while blocks:
        block, done = blocks.pop(), set[Index]()
        try:
            with memory_limit(memory_bytes):
                for index, tile in compute_block(job, tiling, parts, block, new_request(block)):
                    keep(index, release_tile(tile))
                    done.add(index)
                    del tile
        except OverLimitError:
            if block.size == 1:
                raise TileTooLargeError(job.output) from None
            left = [index for index in block.tiles if index not in done]
            blocks += (Block.of(block.part, half) for half in _halves(left, job.is_symmetric))


def _halves(tiles: list[Index], is_symmetric: bool) -> list[list[Index]]:
    """Cut across the longer side, so that each half also reads less. In a symmetric job a tile
    stays with its mirror image for as long as it can."""
    places = {at: (min(at), max(at)) if is_symmetric else at for at in tiles}
    if len(set(places.values())) == 1:
        return [[at] for at in tiles]
    lines = [sorted({place[axis] for place in places.values()}) for axis in (0, 1)]
    axis = int(len(lines[1]) > len(lines[0]))
    middle = lines[axis][len(lines[axis]) // 2]
    return [[at for at in tiles if (places[at][axis] < middle) == first] for first in (False, True)]
