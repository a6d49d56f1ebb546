"""Cuts a stage's tiles into tasks. A task gets its routes only when it gets a node."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np

from cumulon.plans.jobs import Job
from cumulon.plans.layout import Block, Layout, Unrolled, group_into_blocks
from cumulon.plans.lineage import lineage
from cumulon.runtime.cluster import ClusterNode
from cumulon.runtime.inventory import Inventory
from cumulon.runtime.messages import Collect, Compute, Judge, Load, Sync, Work, Write
from cumulon.runtime.persisted import Persisted
from cumulon.tiles.errors import RunError
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Mask, Region, even_cuts
from cumulon.tiles.store import WHOLE, TileKey

BATCH_BYTES = 32 * 2**20
"""About the most that one task loads, syncs or collects."""


class Task(NamedTuple):
    node: str | None
    """None if any node may run it."""
    writes: list[TileKey]
    work_for: Callable[[str], Work]


class TaskMaker:
    """Its matrices are instances."""

    def __init__(self, run: Unrolled, inventory: Inventory, nodes: Sequence[ClusterNode]) -> None:
        self.run, self._inventory = run, inventory
        self._nodes = {node.address: node for node in nodes}
        self._primaries = [node.address for node in nodes if node.role == "primary"]
        self._next_primary = cycle(self._primaries)
        self._collected: dict[int, Mask] = {}

    def make(self, matrix: int, wanted: Mask) -> list[Task]:
        """The tasks that load or compute the wanted (part, row, column) tiles."""
        job = self.run.producer(matrix)
        if job is None:
            return self._load(matrix, wanted[0])
        slots = sum(node.slots for node in self._nodes.values())
        layers = self.run.written_layers(matrix)
        blocks = group_into_blocks(wanted, self.run.layout.split(job), slots, job.is_symmetric)
        if len(self._primaries) < len(self._nodes) and len(blocks) > 1:
            # In one fixed order the same rows would stay on transient nodes from job to job, never
            # reach the primary store, and cost more after a hit than the optimizer has priced.
            random.Random(matrix - len(self.run.layout.template.inputs) + 1).shuffle(blocks)
        return [
            Task(
                self._primaries[0] if job.on_primary else None,
                [TileKey(matrix, layers[block.part], *index) for index in block.tiles],
                partial(self._compute, job, matrix, block),
            )
            for block in blocks
        ]

    def sync(self, matrix: int) -> list[Task]:
        keys = _keys(matrix, self._inventory.unsynced(matrix))
        return [
            Task(node, batch, partial(self._sync, batch))
            for node, batch in self._batches((next(self._next_primary), key) for key in keys)
        ]

    def judge(self, matrix: int) -> list[Task]:
        node = self._primaries[0]
        return [Task(node, [], _always(Judge(self._inventory.plan_read(node, matrix, 0, 0, True))))]

    def collect(self, matrix: int) -> list[Task]:
        """For the tiles that are whole on the primary store, and were not asked for before."""
        ready = ~self._inventory.unsynced(matrix)
        keys = _keys(matrix, ready & ~self._collected.get(matrix, np.False_))
        self._collected[matrix] = ready
        batches = self._batches((self._inventory.primary_holder(key), key) for key in keys)
        return [Task(node, [], _always(Collect(batch))) for node, batch in batches]

    def write(self, matrix: int, sink: Sink) -> list[Task]:
        return [
            Task(next(self._next_primary), [], partial(self._write, matrix, sink, number, region))
            for number, region in enumerate(sink.regions)
        ]

    def _load(self, matrix: int, wanted: Mask) -> list[Task]:
        source, grid = self.run.history.instances[matrix].source, self.run.grid(matrix)
        keys = _keys(matrix, wanted)
        if isinstance(source, Persisted):
            if not set(source.holders.values()) <= set(self._primaries):
                raise RunError("a primary node that held a persisted matrix was lost")
            nodes = [source.holder_near(grid.region(key.row, key.column)) for key in keys]
        elif grid.counts[0] >= 4 * len(self._primaries):
            # Files are read by rows, so one node takes a whole row of tiles.
            nodes = [self._primaries[key.row % len(self._primaries)] for key in keys]
        else:
            nodes = [next(self._next_primary) for _ in keys]
        batches = self._batches(zip(nodes, keys, strict=True), isinstance(source, Persisted))
        return [Task(node, batch, _always(Load(batch, grid, source))) for node, batch in batches]

    def _compute(self, job: Job, output: int, block: Block, node: str) -> Compute:
        layout, operands = self.run.layout, self.run.history.instances[output].operands
        wanted = ~layout.all_tiles(job.output)
        wanted[block.part][tuple(np.transpose(block.tiles))] = True
        on_primary = self._nodes[node].role == "primary"
        reads = {}
        for matrix, tiles in lineage(job, layout.tiling, wanted).items():
            # The primary store keeps all that it sees: any of it may shorten a recovery.
            cache = on_primary or matrix in layout.cacheable[job.number - 1]
            for row, column in np.argwhere(tiles).tolist():
                read = self._inventory.plan_read(node, operands[matrix], row, column, cache)
                reads[matrix, row, column] = read
        layer = layout.written_layers(job.output)[block.part]
        return Compute(job, layout.tiling, len(wanted), block, output, layer, reads)

    def _sync(self, keys: list[TileKey], node: str) -> Sync:
        tiles = [(key.matrix, key.row, key.column) for key in keys]
        return Sync({tile: self._inventory.plan_read(node, *tile, cache=False) for tile in tiles})

    def _write(self, matrix: int, sink: Sink, number: int, region: Region, node: str) -> Write:
        pieces = [
            (overlap, self._inventory.plan_read(node, matrix, *overlap.tile, cache=False))
            for overlap in self.run.grid(matrix).overlaps(region)
        ]
        return Write(sink, number, self.run.stored(matrix).dtype, pieces)

    def _batches(
        self, placed: Iterable[tuple[str, TileKey]], in_place: bool = False
    ) -> list[tuple[str, list[TileKey]]]:
        """Group one matrix's tiles by node: a batch for each slot, or more if they are large."""
        by_node: defaultdict[str, list[TileKey]] = defaultdict(list)
        for node, key in placed:
            by_node[node].append(key)
        batches = []
        for node, keys in by_node.items():
            matrix = self.run.history.instances[keys[0].matrix].matrix
            share = 0 if in_place else len(keys) / self.run.all_tiles(keys[0].matrix)[0].size
            count = batch_count(self.run.layout, matrix, share, self._nodes[node].slots)
            cuts = even_cuts(len(keys), min(count, len(keys)))
            batches += [(node, keys[start:stop]) for start, stop in pairwise(cuts)]
        return batches


def batch_count(layout: Layout, matrix: int, share: float, slots: int) -> int:
    """How many tasks move `share` of one of the template's matrices."""
    nbytes = share * layout.template.matrices[matrix].nbytes * layout.parts(matrix)
    return max(slots, int(-(-nbytes // BATCH_BYTES)))


def _keys(matrix: int, tiles: Mask) -> list[TileKey]:
    return [TileKey(matrix, WHOLE, row, column) for row, column in np.argwhere(tiles).tolist()]


def _always(work: Work) -> Callable[[str], Work]:
    return lambda _: work
