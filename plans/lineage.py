"""Which tiles a job needs, and which must be made again. Computed from the plan, never recorded."""

from collections.abc import Callable

import numpy as np

from cumulon.plans.jobs import Gathered, Job, Pipeline, Read
from cumulon.plans.layout import Unrolled
from cumulon.tiles.grid import Mask, Tiling
from cumulon.tiles.store import WHOLE


def lineage(job: Job, tiling: Tiling, wanted: Mask) -> dict[int, Mask]:
    """The (row, column) tiles of each matrix that the wanted (part, row, column) tiles need."""
    needed: dict[int, Mask] = {}
    _trace(job.finish, tiling, wanted, needed)
    return needed


def _trace(pipeline: Pipeline, tiling: Tiling, wanted: Mask, needed: dict[int, Mask]) -> None:
    for _, step in pipeline.sources:
        broadcast = tuple(axis for axis, spans in enumerate(pipeline.spans(step), 1) if not spans)
        tiles: Mask = np.logical_or.reduce(wanted, axis=broadcast, keepdims=True)
        if step.transposed:
            tiles = tiles.swapaxes(1, 2)
        if isinstance(step.op, Read):
            needed[step.op.matrix] = needed.get(step.op.matrix, False) | tiles[0]
        elif isinstance(step.op, Gathered):
            operands = step.op.operands
            masks = step.op.op.lineage(step.frame(tiling, len(tiles)), operands, tiles)
            for operand, mask in zip(operands, masks, strict=True):
                _trace(operand, tiling, mask[None], needed)


def deficient_tiles(run: Unrolled, existing: Callable[[int], Mask]) -> dict[int, Mask]:
    """What must be loaded or computed before the run can go past the last job that has begun.

    `existing(instance)` masks the (layer, row, column) tiles that some node holds. The answer has a
    (part, row, column) mask for each instance that lacks a needed tile, in the order of making.
    """
    history = run.history
    needed = {number: np.ones(run.grid(number).counts, bool) for number in history.bound.values()}
    deficient = {}
    for number in reversed(range(len(history.instances))):
        if number not in needed:
            continue
        held = existing(number)
        missing = needed.pop(number) & ~held[WHOLE] & ~held[run.written_layers(number)]
        if not missing.any():
            continue
        deficient[number] = missing
        if job := run.producer(number):
            for matrix, tiles in lineage(job, run.layout.tiling, missing).items():
                operand = history.instances[number].operands[matrix]
                needed[operand] = needed.get(operand, False) | tiles
    return dict(reversed(deficient.items()))
