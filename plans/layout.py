"""A template with its tiles and splits chosen: tasks, partial sums and read factors."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cumulon.plans.jobs import Job, Read
from cumulon.plans.template import Template
from cumulon.tiles.grid import Grid, Mask, Tiling, even_cuts
from cumulon.tiles.store import WHOLE


class Split(NamedTuple):
    """Into how many groups a job's tiles fall along each axis. Each combination is a task."""

    rows: int
    columns: int
    inner: int
    """Above 1, tasks leave partial sums. Only this number can change the result's bits."""

    @property
    def tasks(self) -> int:
        return self.rows * self.columns * self.inner


class Block(NamedTuple):
    """The output tiles of one task."""

    part: int
    """Which group of the inner dimension, from 0."""
    tiles: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Layout:
    template: Template
    tiling: Tiling
    splits: tuple[Split, ...]

    def split(self, job: Job) -> Split:
        return self.splits[job.number - 1]

    def grid(self, matrix: int) -> Grid:
        return self.tiling.grid(self.template.matrices[matrix].shape)

    def parts(self, matrix: int) -> int:
        """How many partial sums make up each tile of a matrix."""
        job = self.template.producer(matrix)
        return self.split(job).inner if job else 1

    def written_layers(self, matrix: int) -> range:
        """The layers that tasks write, by part: the whole tile, or its partial sums."""
        parts = self.parts(matrix)
        return range(WHOLE, WHOLE + 1) if parts == 1 else range(WHOLE + 1, WHOLE + 1 + parts)

    def all_tiles(self, matrix: int) -> Mask:
        """A mask over (part, row, column) of all that is written for a matrix."""
        return np.ones((self.parts(matrix), *self.grid(matrix).counts), bool)

    @cached_property
    def read_factors(self) -> list[dict[int, int]]:
        """For each job, how many times its tasks read each tile of each matrix."""
        return [read_factors(job, self.split(job)) for job in self.template.jobs]

    @cached_property
    def cacheable(self) -> list[set[int]]:
        """For each job, the matrices whose tiles will be read more than once from there on."""
        remaining: defaultdict[int, int] = defaultdict(int)
        backwards = []
        for factors in reversed(self.read_factors):
            for matrix, factor in factors.items():
                remaining[matrix] += factor
            backwards.append({matrix for matrix in factors if remaining[matrix] > 1})
        return backwards[::-1]


def read_factors(job: Job, split: Split) -> dict[int, int]:
    factors: defaultdict[int, int] = defaultdict(int)
    for step, spans in job.steps():
        if isinstance(step.op, Read):
            repeats = 1
            for spanned, groups in zip(spans, split, strict=True):
                repeats *= 1 if spanned else groups
            factors[step.op.matrix] += repeats
    return dict(factors)


def group_into_blocks(wanted: Mask, split: Split, slots: int) -> list[Block]:
    """Group the wanted (part, row, column) tiles into tasks, none larger than `split` allows.

    A partial job has holes, so its blocks are halved until every slot has one.
    """
    _, rows, columns = wanted.shape
    blocks = []
    for part, layer in enumerate(wanted):
        for top, bottom in pairwise(even_cuts(rows, split.rows)):
            for left, right in pairwise(even_cuts(columns, split.columns)):
                found = np.argwhere(layer[top:bottom, left:right]).tolist()
                if found:
                    blocks.append(Block(part, tuple((top + i, left + j) for i, j in found)))
    while 0 < len(blocks) < min(slots, split.tasks):
        part, tiles = largest = max(blocks, key=lambda block: len(block.tiles))
        if len(tiles) == 1:
            break
        at, half = blocks.index(largest), len(tiles) // 2
        blocks[at : at + 1] = Block(part, tiles[:half]), Block(part, tiles[half:])
    return blocks
