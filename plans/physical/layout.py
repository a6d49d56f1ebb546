"""A template with its tiles and splits chosen: tasks, partial sums and read factors."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise, product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from cumulon.plans.lowering.jobs import Job, Read
from cumulon.plans.lowering.template import StoredMatrix, Template
from cumulon.plans.physical.run_history import RunHistory
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Grid, Index, Mask, Tiling, even_cuts
from cumulon.tiles.store.tile_store import WHOLE

TINY_BYTES = 2**20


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
    """The output tiles of one task: a rectangle, or some of one."""

    part: int
    """Which group of the inner dimension, from 0."""
    rows: range
    columns: range
    mask: Mask | None = None

    @classmethod
    def of(cls, part: int, tiles: ArrayLike) -> "Block":
        at = np.asarray(tiles)
        first, stop = at.min(axis=0), at.max(axis=0) + 1
        mask = np.zeros(stop - first, bool)
        mask[tuple((at - first).T)] = True
        rows, columns = map(range, first.tolist(), stop.tolist())
        return cls(part, rows, columns, None if mask.all() else mask)

    @property
    def tiles(self) -> list[Index]:
        if self.mask is None:
            return list(product(self.rows, self.columns))
        return [(self.rows[i], self.columns[j]) for i, j in np.argwhere(self.mask).tolist()]

    @property
    def size(self) -> int:
        if self.mask is None:
            return len(self.rows) * len(self.columns)
        return int(np.count_nonzero(self.mask))

    @property
    def at(self) -> tuple[Any, Any]:
        """A NumPy index of its tiles."""
        rows, columns = self.rows, self.columns
        if self.mask is None:
            return slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        i, j = self.mask.nonzero()
        return i + rows.start, j + columns.start


@dataclass(frozen=True, eq=False)
class Layout:
    template: Template
    tiling: Tiling
    splits: tuple[Split, ...]
    _extents: dict[int, tuple[int, int]] = field(default_factory=dict, init=False, repr=False)

    def split(self, job: Job) -> Split:
        return self.splits[job.number - 1]

    def grid(self, matrix: int) -> Grid:
        return self.tiling.grid(self.template.matrices[matrix].shape)

    def extent(self, matrix: int) -> tuple[int, int]:
        """Its tiles and its bytes."""
        if matrix not in self._extents:
            rows, columns = self.grid(matrix).counts
            self._extents[matrix] = rows * columns, self.template.matrices[matrix].nbytes
        return self._extents[matrix]

    def is_tiny(self, job: Job) -> bool:
        """Several such jobs can go in one task, which holds all their results."""
        return self.split(job).tasks == 1 and self.extent(job.output)[1] <= TINY_BYTES

    def parts(self, matrix: int) -> int:
        """How many partial sums make up each tile of a matrix."""
        return self.all_parts[matrix]

    @cached_property
    def all_parts(self) -> tuple[int, ...]:
        inputs = len(self.template.inputs)
        of_loops = len(self.template.matrices) - inputs - len(self.splits)
        return (1,) * inputs + tuple([split.inner for split in self.splits]) + (1,) * of_loops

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
        return list(map(read_factors_of(self.template), count(1), self.splits))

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
    history: RunHistory

    def stored(self, instance: int) -> StoredMatrix:
        return self.layout.template.matrices[self._matrix(instance)]

    def producer(self, instance: int) -> Job | None:
        return self.history.instances[instance].job

    def grid(self, instance: int) -> Grid:
        return self.layout.grid(self._matrix(instance))

    def written_layers(self, instance: int) -> range:
        return self.layout.written_layers(self._matrix(instance))

    def all_tiles(self, instance: int) -> Mask:
        return self.layout.all_tiles(self._matrix(instance))

    def _matrix(self, instance: int) -> int:
        return self.history.instances[instance].matrix


ReadFactors = Callable[[int, Split], dict[int, float]]
_READ_FACTORS: WeakKeyDictionary[Template, ReadFactors] = WeakKeyDictionary()


def read_factors_of(template: Template) -> ReadFactors:
    """By a job's number and split. Layouts share the results, since most of their splits agree."""
    if template not in _READ_FACTORS:
        jobs = template.jobs
        _READ_FACTORS[template] = cache(lambda n, split: _read_factors(jobs[n - 1], split))
    return _READ_FACTORS[template]


def _read_factors(job: Job, split: Split) -> dict[int, float]:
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

    A partial job has holes, so its blocks are cut to one slot's share, and the largest go first.
    In a symmetric job, a tile below the diagonal goes with its mirror image.
    """
    if symmetric:
        blocks = []
        for upper in group_into_blocks(np.triu(wanted | wanted.swapaxes(1, 2)), split, slots):
            both = (at for i, j in upper.tiles for at in ((i, j), (j, i)))
            blocks.append(Block.of(upper.part, [at for at in both if wanted[upper.part][at]]))
        return blocks
    row_groups, column_groups = (
        [range(*ends) for ends in pairwise(even_cuts(tiles, groups))]
        for tiles, groups in zip(wanted.shape[1:], split, strict=False)
    )
    blocks = [Block(*cell) for cell in product(range(len(wanted)), row_groups, column_groups)]
    if wanted.all():
        return blocks
    found = ((block, wanted[block.part][block.at]) for block in blocks)
    blocks = [b if mask.all() else b._replace(mask=mask) for b, mask in found if mask.any()]
    share = math.ceil(np.count_nonzero(wanted) / max(min(slots, split.tasks), 1))
    pieces = (piece for block in blocks for piece in _cut(block, share))
    return sorted(pieces, key=lambda block: -block.size)


def _cut(block: Block, most_tiles: int) -> list[Block]:
    if block.size <= most_tiles:
        return [block]
    tiles = block.tiles
    starts = range(0, len(tiles), most_tiles)
    return [Block.of(block.part, tiles[at : at + most_tiles]) for at in starts]
