"""Shares out a job that reads a sparse input by that input's entries, not by its rows."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import COLUMNS, INNER, ROWS, Job, Read
from cumulon.plans.physical.layout import Block, Unrolled
from cumulon.tiles.grid import even_cuts
from cumulon.tiles.sources import ArraySource

Weights = NDArray[np.float64]

HEAVY_RATIO = 1.25
"""A task with this many times its even share of the entries is cut."""


class Balancer:
    def __init__(self) -> None:
        self._entries: dict[int, Weights] = {}

    def balanced(
        self, run: Unrolled, job: Job, output: int, blocks: list[Block], slots: int
    ) -> list[Block]:
        """Heavy blocks are cut, and none grows, so the memory bound holds. Heaviest first."""
        weights = None if job.is_symmetric or job.fixed_split else self._weights(run, job, output)
        if weights is None or run.layout.split(job).tasks == 1:
            return blocks

        def weight(block: Block) -> float:
            return float(weights[block.part][block.at].sum())

        share = sum(map(weight, blocks)) / min(len(blocks), slots) if blocks else 0
        if all(weight(block) <= HEAVY_RATIO * share for block in blocks):
            return blocks
        # Pieces of half a share let the light blocks fill the gaps.
        pieces = (
            piece for block in blocks for piece in _cut(block, weights[block.part], share / 2)
        )
        return sorted(pieces, key=weight, reverse=True)

    def _weights(self, run: Unrolled, job: Job, output: int) -> Weights | None:
        """By (part, row, column): the entries read for each tile, and one for each of its own."""
        shape, total = run.all_tiles(output).shape, None
        for visit in job.visits if job.aligned_reads is not None else ():
            if not isinstance(visit.step.op, Read):
                continue
            instance = run.history.instances[output].operands[visit.step.op.matrix]
            source = run.history.instances[instance].source
            if (
                isinstance(source, ArraySource)
                and source.density is not None
                and len(source.shape) == 2
            ):
                if instance not in self._entries:
                    self._entries[instance] = source.entries_by_tile(run.grid(instance)).astype(
                        float
                    )
                spread = _along_job_axes(self._entries[instance], visit.axes, shape[0])
                total = spread if total is None else total + spread
        if total is None:
            return None
        rows, columns = map(np.diff, run.grid(output))
        writing = rows[:, None] / len(columns)
        return np.broadcast_to(total + writing, shape)


def _along_job_axes(entries: Weights, axes: tuple[int | None, int | None], parts: int) -> Weights:
    shape, places = [1, 1, 1], []
    for own, axis in enumerate(axes):
        if axis in (ROWS, COLUMNS):
            places.append(1 if axis == ROWS else 2)
        else:
            groups = even_cuts(entries.shape[own], parts if axis == INNER else 1)
            entries = np.add.reduceat(entries, groups[:-1], own)
            places.append(0)
        shape[places[-1]] *= entries.shape[own]
    return (entries if places[0] <= places[1] else entries.T).reshape(shape)


def _cut(block: Block, weights: Weights, most: float) -> Iterator[Block]:
    tiles, load = list[tuple[int, int]](), 0.0
    for tile in block.tiles:
        if tiles and load + weights[tile] > most:
            yield Block.of(block.part, tiles)
            tiles, load = [], 0.0
        tiles.append(tile)
        load += weights[tile]
    yield Block.of(block.part, tiles)
