"""A template with its tiles and splits chosen: tasks, partial sums and read factors."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cumulon.plans.history import History
from cumulon.plans.jobs import Job, Read
from cumulon.plans.template import StoredMatrix, Template
from cumulon.tiles.grid import Grid, Index, Mask, Tiling, even_cuts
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
    tiles: tuple[Index, ...]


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
    def read_factors(self) -> list[dict[int, float]]:
        """For each job, how many times its tasks read each tile of each matrix."""
        return [read_factors(job, self.split(job)) for job in self.template.jobs]

    @cached_property
    def cacheable(self) -> list[set[int]]:
        """For each job, the matrices whose tiles will be read more than once from there on."""
        remaining: defaultdict[int, float] = defaultdict(int)
        backwards = []
        for job, factors in zip(self.template.jobs[::-1], self.read_factors[::-1], strict=True):
            for matrix, factor in factors.items():
                remaining[matrix] += factor * job.runs / self.template.matrices[matrix].runs
            backwards.append({matrix for matrix in factors if remaining[matrix] > 1})
        return backwards[::-1]


@dataclass(frozen=True)
class Unrolled:
    """A layout, asked about the instances of a run instead of the template's matrices."""

    layout: Layout
    history: History

    def stored(self, instance: int) -> StoredMatrix:
        return self.layout.template.matrices[self._matrix(instance)]

    def producer(self, instance: int) -> Job | None:
        return self.layout.template.producer(self._matrix(instance))

    def grid(self, instance: int) -> Grid:
        return self.layout.grid(self._matrix(instance))

    def written_layers(self, instance: int) -> range:
        return self.layout.written_layers(self._matrix(instance))

    def all_tiles(self, instance: int) -> Mask:
        return self.layout.all_tiles(self._matrix(instance))

    def _matrix(self, instance: int) -> int:
        return self.history.instances[instance].matrix


def read_factors(job: Job, split: Split) -> dict[int, float]:
    factors: defaultdict[int, float] = defaultdict(int)
    for visit in job.visits:
        if isinstance(visit.step.op, Read):
            repeats = visit.share
            for spanned, groups in zip(visit.spans, split, strict=True):
                repeats *= 1 if spanned else groups
            factors[visit.step.op.matrix] += repeats
    return dict(factors)


def group_into_blocks(
    wanted: Mask, split: Split, slots: int, symmetric: bool = False
) -> list[Block]:
    """Group the wanted (part, row, column) tiles into tasks, none larger than `split` allows.

    A partial job has holes, so its blocks are halved until every slot has one. In a symmetric job,
    a tile below the diagonal goes with its mirror image.
    """
    if symmetric:
        upper = group_into_blocks(np.triu(wanted | wanted.swapaxes(1, 2)), split, slots)
        return [
            Block(part, tuple(at for at in _with_mirrors(tiles) if wanted[part][at]))
            for part, tiles in upper
        ]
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


def _with_mirrors(tiles: Iterable[Index]) -> Iterable[Index]:
    return dict.fromkeys(at for i, j in tiles for at in ((i, j), (j, i)))
