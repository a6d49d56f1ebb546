"""Which tiles a job needs, and which must be made again. Computed from the plan, never recorded."""

from collections.abc import Callable

import numpy as np

from cumulon.plans.jobs import Job, Pipeline
from cumulon.plans.layout import Layout
from cumulon.tiles.grid import Mask, Tiling, even_cuts
from cumulon.tiles.store import WHOLE


def lineage(job: Job, tiling: Tiling, wanted: Mask) -> dict[int, Mask]:
    """The (row, column) tiles of each matrix that the wanted (part, row, column) tiles need."""
    needed: dict[int, Mask] = {}
    for product in job.products:
        tiles_per_part = np.diff(even_cuts(tiling.count(product.inner), len(wanted)))
        _trace(product.left, wanted.any(axis=2).repeat(tiles_per_part, axis=0).T, needed)
        _trace(product.right, wanted.any(axis=1).repeat(tiles_per_part, axis=0), needed)
    _trace(job.finish, np.logical_or.reduce(wanted), needed)
    return needed


def _trace(pipeline: Pipeline, wanted: Mask, needed: dict[int, Mask]) -> None:
    for _, step, matrix in pipeline.reads:
        broadcast = tuple(axis for axis, spans in enumerate(pipeline.spans(step)) if not spans)
        tiles: Mask = np.logical_or.reduce(wanted, axis=broadcast, keepdims=True)
        needed[matrix] = needed.get(matrix, False) | (tiles.T if step.transposed else tiles)


def deficient_tiles(
    layout: Layout, existing: Callable[[int], Mask], reached: int
) -> dict[int, Mask]:
    """What must be loaded or computed before the jobs after number `reached` can run.

    `existing(matrix)` masks the (layer, row, column) tiles that some node holds. The answer has a
    (part, row, column) mask for each matrix that lacks a needed tile, in the order of making.
    """
    template = layout.template
    needed: dict[int, Mask] = {}
    deficient = {}
    for matrix in reversed(range(len(template.inputs) + reached)):
        if template.needed_until[matrix] > reached:
            needed[matrix] = np.ones(layout.grid(matrix).counts, bool)
        if matrix not in needed:
            continue
        held = existing(matrix)
        missing = needed[matrix] & ~held[WHOLE] & ~held[layout.written_layers(matrix)]
        if not missing.any():
            continue
        deficient[matrix] = missing
        if job := template.producer(matrix):
            for operand, tiles in lineage(job, layout.tiling, missing).items():
                needed[operand] = needed.get(operand, False) | tiles
    return dict(reversed(deficient.items()))
