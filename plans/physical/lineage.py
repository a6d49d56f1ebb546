"""Which tiles a job needs, and which must be made again. Computed from the plan, never recorded."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cumulon.plans.lowering.jobs import COLUMNS, INNER, ROWS, Gathered, Job, Pipeline, Read
from cumulon.plans.physical.layout import Block, Layout, Unrolled
from cumulon.tiles.grid import Mask, Tiling, even_cuts
from cumulon.tiles.store.tile_store import WHOLE


class Box(NamedTuple):
    """A rectangle of a matrix's tiles, or some of one."""

    rows: slice
    columns: slice
    mask: Mask | None = None


def lineage(job: Job, tiling: Tiling, wanted: Mask) -> dict[int, Mask]:
    """The (row, column) tiles of each matrix that the wanted (part, row, column) tiles need."""
    needed: dict[int, Mask] = {}
    _trace(job.finish, tiling, wanted, needed, job.iterations)
    return needed


def boxes_read(job: Job, layout: Layout, block: Block) -> list[tuple[int, Box]]:
    """The lineage of one task. It is mostly rectangles, which take no work on the tiles to find."""
    tiling, parts = layout.tiling, layout.split(job).inner
    if job.aligned_reads is None or block.mask is not None:
        wanted = np.zeros((parts, *tiling.grid(job.shape).counts), bool)
        wanted[block.part][block.at] = True
        masks = lineage(job, tiling, wanted).items()
        return [(matrix, _bounding_box(tiles)) for matrix, tiles in masks if tiles.any()]

    def span(length: int, axis: int | None) -> slice:
        if axis in (ROWS, COLUMNS):
            tiles = block.rows if axis == ROWS else block.columns
            return slice(tiles.start, tiles.stop)
        cuts = even_cuts(tiling.count(length), parts if axis == INNER else 1)
        return slice(cuts[block.part], cuts[block.part + 1]) if axis == INNER else slice(*cuts)

    return [
        (matrix, Box(span(shape[0], axes[0]), span(shape[1], axes[1])))
        for matrix, shape, axes in job.aligned_reads
    ]


def _bounding_box(tiles: Mask) -> Box:
    found = (np.flatnonzero(tiles.any(axis=1 - axis)) for axis in (0, 1))
    rows, columns = (slice(int(at[0]), int(at[-1]) + 1) for at in found)
    return Box(rows, columns, tiles[rows, columns])


def _trace(
    pipeline: Pipeline,
    tiling: Tiling,
    wanted: Mask,
    needed: dict[int, Mask],
    iterations: tuple[int, ...],
) -> None:
    for _, step in pipeline.sources:
        broadcast = tuple(axis for axis, spans in enumerate(pipeline.spans(step), 1) if not spans)
        tiles: Mask = np.logical_or.reduce(wanted, axis=broadcast, keepdims=True)
        if step.transposed:
            tiles = tiles.swapaxes(1, 2)
        if isinstance(step.op, Read):
            needed[step.op.matrix] = needed.get(step.op.matrix, False) | tiles[0]
        elif isinstance(step.op, Gathered):
            operands = step.op.operands
            masks = step.op.op.lineage(step.frame(tiling, len(tiles), iterations), operands, tiles)
            for operand, mask in zip(operands, masks, strict=True):
                _trace(operand, tiling, mask[None], needed, iterations)


def deficient_tiles(run: Unrolled, existing: Callable[[int], Mask]) -> dict[int, Mask]:
    """What must be loaded or computed before the run can go past the last job that has begun.

    `existing(instance)` masks the (layer, row, column) tiles that some node holds. The answer has a
    (part, row, column) mask for each instance that lacks a needed tile, in the order of making.
    """
    found = {number: missing for number, _, _, missing in _walk(run, existing) if missing.any()}
    return dict(reversed(found.items()))


def needed_existing_tiles(
    run: Unrolled, existing: Callable[[int], Mask], also: Iterable[int] = ()
) -> dict[int, Mask]:
    """The (layer, row, column) tiles that exist and that the run will still read, newest first.

    The instances `also` count as still to be read.
    """
    found = {}
    for number, needed, held, _ in _walk(run, existing, also):
        found[number] = held & needed
        found[number][WHOLE + 1 :] &= ~held[WHOLE]
    return found


def _walk(
    run: Unrolled, existing: Callable[[int], Mask], also: Iterable[int] = ()
) -> Iterator[tuple[int, Mask, Mask, Mask]]:
    """Backwards through the instances in question: what is needed of each, held, and missing."""
    history = run.history
    needed = {m: np.ones(run.grid(m).counts, bool) for m in (*history.bound.values(), *also)}
    while needed:
        number = max(needed)
        wanted, held = needed.pop(number), existing(number)
        missing = wanted & ~held[WHOLE] & ~held[run.written_layers(number)]
        yield number, wanted, held, missing
        if missing.any() and (job := run.producer(number)):
            for matrix, tiles in lineage(job, run.layout.tiling, missing).items():
                operand = history.instances[number].operands[matrix]
                needed[operand] = needed.get(operand, False) | tiles
