"""Gives each part of a graph to a node, which then does all the work on that part's tiles."""

import math
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise, product

import numpy as np

from cumulon.plans.lowering.jobs import COLUMNS, INNER, ROWS, Job, Read
from cumulon.plans.operators.graphs.frontiers import Bookkeeping
from cumulon.plans.operators.indexed.picks import Pick
from cumulon.plans.operators.products import Product
from cumulon.plans.operators.reductions import Reduction
from cumulon.plans.operators.selections import Selection
from cumulon.plans.operators.sparsify import Sparsify
from cumulon.plans.physical.layout import Block, Layout, group_into_blocks
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.runtime.scheduler.tasks.placement import Placement
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Cuts, Mask, even_cuts
from cumulon.tiles.parts import PartGraph, group_parts

_ANY_GROUPING = Product, Reduction, Selection, Pick, Sparsify, Bookkeeping
"""Other operators repeat work unless a task's tiles are neighbours."""


class Owners:
    """Only the grouping of tiles depends on the nodes, and so no bit does."""

    def __init__(self, layout: Layout, nodes: Placement, policy: StorePolicy) -> None:
        self._template, self._tiling = layout.template, layout.tiling
        self._nodes, self._policy = nodes, policy

    @property
    def nodes(self) -> list[str]:
        """Those that compute, with the primary ones first."""
        primaries = self._nodes.primaries
        transients = list(dict.fromkeys([*primaries, *self._nodes.slots]))[len(primaries) :]
        return (
            transients if self._policy.storage_primaries and transients else primaries + transients
        )

    def of_tiles(self, length: int) -> list[str]:
        """Along an axis that is as long as a graph in parts."""
        nodes, parts = self.nodes, self._template.parts[length]
        slots = tuple(self._nodes.slots[node] for node in nodes)
        return [nodes[group] for group in _groups(parts, self._tiling.cuts[length], slots)]

    @cached_property
    def axis(self) -> int:
        """Whether a part has its ROWS or its COLUMNS of the graph: what most products leave."""
        runs = Counter({COLUMNS: 0})
        for job in self._template.jobs:
            for step, axes, *_ in job.visits:
                is_graph = all(length in self._template.parts for length in step.shape)
                if isinstance(step.op, Read) and is_graph and INNER in axes:
                    runs[COLUMNS if axes[0] == INNER else ROWS] += job.runs
        return runs.most_common(1)[0][0]

    def follows_parts(self, job: Job) -> bool:
        parts = self._template.parts
        if not parts or len(self.nodes) == 1 or job.is_symmetric or job.fixed_split or job.window:
            return False
        is_along_parts = bool(job.inner_groups) or any(length in parts for length in job.shape)
        return is_along_parts and all(isinstance(g.op, _ANY_GROUPING) for g in job.gathers)

    def blocks(self, layout: Layout, job: Job, wanted: Mask) -> list[tuple[str, Block]]:
        """The wanted tiles of a job that `follows_parts`. No block is larger than its split's."""
        split, slots = layout.split(job), self._nodes.slots
        if job.inner_groups:
            owners = self.of_tiles(job.inner)
            firsts, blocks = (
                even_cuts(len(owners), split.inner),
                group_into_blocks(wanted, split, 1),
            )
            return [(owners[firsts[block.part]], block) for block in blocks]
        axis = next(a for a in (self.axis, 1 - self.axis) if job.shape[a] in self._template.parts)
        owners, own = self.of_tiles(job.shape[axis]), defaultdict[str, list[int]](list)
        for line, node in enumerate(owners):
            own[node].append(line)
        most_lines = math.ceil(len(owners) / split[axis])
        across = list(pairwise(even_cuts(wanted.shape[2 - axis], split[1 - axis])))
        by_line, placed = wanted if axis == ROWS else wanted.swapaxes(1, 2), []
        for node in filter(own.__contains__, self.nodes):
            count = min(max(math.ceil(len(own[node]) / most_lines), slots[node]), len(own[node]))
            shares = np.array_split(own[node], count)
            for part, lines, (start, stop) in product(range(split.inner), shares, across):
                down, along = by_line[part, lines, start:stop].nonzero()
                if down.size:
                    tiles = np.stack([lines[down], along + start], axis=1)
                    placed.append((node, Block.of(part, tiles if axis == ROWS else tiles[:, ::-1])))
        return placed


@lru_cache(16)
def _groups(parts: PartGraph, cuts: Cuts, slots: tuple[int, ...]) -> list[int]:
    return list(group_parts(parts.entries_at(cuts), slots).tolist())
