"""Shares out a job that reads a sparse input by that input's entries, not by its rows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import COLUMNS, INNER, ROWS, Job, Read
from cumulon.plans.physical.layout import Block, Layout
from cumulon.tiles.grid import Tile, even_cuts

Weights = NDArray[np.float64]

HEAVY_RATIO = 1.25
"""A task with this many times its even share of the entries is cut."""


class Balancer:
    def __init__(self, entries_of: Callable[[int], Tile | None]) -> None:
        """`entries_of` gives those of each tile of a matrix, if they are known."""
        self._entries_of = entries_of

    def balanced(self, layout: Layout, job: Job, blocks: list[Block], slots: int) -> list[Block]:
        """Heavy blocks are cut, and none grows, so the memory bound holds. Heaviest first."""
        if (weights := self._weights(layout, job)) is None:
            return blocks
        weight = partial(_weight, weights)
        share = sum(map(weight, blocks)) / min(len(blocks), slots) if blocks else 0
        if all(weight(block) <= HEAVY_RATIO * share for block in blocks):
            return blocks
        # Pieces of half a share let the light blocks fill the gaps.
        pieces = (
            piece for block in blocks for piece in _cut(block, weights[block.part], share / 2)
        )
        return sorted(pieces, key=weight, reverse=True)

    def weights_of(self, layout: Layout, job: Job, blocks: list[Block]) -> list[float]:
        """Their shares of the job's work, in any unit."""
        weights = self._weights(layout, job)
        return [1.0 if weights is None else _weight(weights, block) for block in blocks]

    def _weights(self, layout: Layout, job: Job) -> Weights | None:
        """By (part, row, column): the entries read for each tile, and one for each of its own."""
        if job.is_symmetric or job.fixed_split or layout.split(job).tasks == 1:
            return None
        shape, total = layout.all_tiles(job.output).shape, None
        for visit in job.visits if job.aligned_reads is not None else ():
            op = visit.step.op
            if isinstance(op, Read) and (entries := self._entries_of(op.matrix)) is not None:
                spread = _along_job_axes(entries.astype(float), visit.axes, shape[0])
                total = spread if total is None else total + spread
        if total is None:
            return None
        rows, columns = map(np.diff, layout.grid(job.output))
        writing = rows[:, None] / len(columns)
        return np.broadcast_to(total + writing, shape)


def _weight(weights: Weights, block: Block) -> float:
    return float(weights[block.part][block.at].sum())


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
