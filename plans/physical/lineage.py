"""Which tiles a job needs, and which must be made again. Computed from the plan, never recorded."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cumulon.plans.lowering.jobs import (
    COLUMNS,
    INNER,
    ROWS,
    Gathered,
    Job,
    JobAxes,
    Pipeline,
    Read,
    operand_axes,
)
from cumulon.plans.operators.gather import Contraction
from cumulon.plans.physical.layout import Block, Layout, Unrolled
from cumulon.tiles.grid import Mask, Shape, Tiling, even_cuts
from cumulon.tiles.store.tile_store import WHOLE


class Box(NamedTuple):
    """A rectangle of a matrix's tiles, or some of one."""

    rows: slice
    columns: slice
    mask: Mask | None = None

    def rectangles(self) -> list["Box"]:
        """Exactly its tiles, in boxes without masks."""
        if self.mask is None:
            return [self]
        rows, ends = np.diff(self.mask, axis=1, prepend=False, append=False).nonzero()
        spans = (ends + self.columns.start).reshape(-1, 2).tolist()
        tops = (rows[::2] + self.rows.start).tolist()
        return [Box(slice(i, i + 1), slice(*span)) for i, span in zip(tops, spans, strict=True)]


def lineage(job: Job, tiling: Tiling, wanted: Mask) -> dict[int, Mask]:
    """The (row, column) tiles of each matrix that the wanted (part, row, column) tiles need."""
    needed: dict[int, Mask] = {}
    for matrix, tiles in _trace(job, job.finish, tiling, wanted, (ROWS, COLUMNS)):
        needed[matrix] = needed.get(matrix, False) | tiles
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
    job: Job, pipeline: Pipeline, tiling: Tiling, wanted: Mask, axes: JobAxes
) -> Iterator[tuple[int, Mask]]:
    """The pipeline's rows and columns follow those `axes` of `wanted`. No mask is made for the
    operands of a contraction, whose grids may be far larger than any that is stored."""
    inner = INNER if pipeline is job.finish else None
    for _, step in pipeline.sources:
        own, counts = pipeline.axes_of(step, axes), tiling.grid(step.stored_shape).counts
        if isinstance(step.op, Read):
            yield step.op.matrix, _projected(wanted, own, counts)
        elif isinstance(step.op, Gathered) and (touched := step.op.touched):
            operands, tiles = step.op.operands, _projected(wanted, own, counts)
            accesses = step.op.op.accesses(operands)
            masks = touched.lineage(step.frame(tiling), accesses, tiles)
            for access, mask in zip(accesses, masks, strict=True):
                yield from _trace(
                    job, operands[access.operand], tiling, mask[None], (ROWS, COLUMNS)
                )
        elif isinstance(step.op, Gathered) and isinstance(step.op.op, Contraction):
            for access in step.op.op.accesses(step.op.operands):
                operand = step.op.operands[access.operand]
                yield from _trace(job, operand, tiling, wanted, operand_axes(access, own, inner))
        elif isinstance(step.op, Gathered):
            parts = [wanted] if inner is None else wanted[:, None]
            tiles = np.stack([_projected(part, own, counts) for part in parts])
            frame, operands = step.frame(tiling, len(tiles), job.iterations), step.op.operands
            for operand, mask in zip(
                operands, step.op.op.lineage(frame, operands, tiles), strict=True
            ):
                yield from _trace(job, operand, tiling, mask[None], (ROWS, COLUMNS))


def _projected(wanted: Mask, axes: JobAxes, counts: Shape) -> Mask:
    """The tiles that `wanted` reaches of a grid whose rows and columns follow those axes."""
    places = [None if axis is None else (INNER, ROWS, COLUMNS).index(axis) for axis in axes]
    kept = [place for place in places if place is not None]
    tiles: Mask = np.asarray(wanted.any(axis=tuple({0, 1, 2} - set(kept))))
    tiles = tiles if kept == sorted(kept) else tiles.T
    tiles = tiles[tuple(None if place is None else slice(None) for place in places)]
    if INNER in axes:
        along = axes.index(INNER)
        tiles = tiles.repeat(np.diff(even_cuts(counts[along], len(wanted))), along)
    return np.broadcast_to(tiles, counts)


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
