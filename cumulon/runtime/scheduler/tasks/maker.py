"""Cuts a stage's tiles into tasks."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.bounded_evaluation import sparse_steps
from cumulon.plans.physical.input_access import spent_inputs
from cumulon.plans.physical.layout import Block, Unrolled, group_into_blocks
from cumulon.plans.physical.lineage import Box, boxes_read
from cumulon.plans.physical.output_access import in_bands
from cumulon.runtime.protocol import (
    ClusterNode,
    Collect,
    Compute,
    FreeTiles,
    JobBlock,
    ReadCondition,
    StreamedInput,
    Sync,
    Write,
)
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.routes import HERE, RouteMap, TileRead
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.runtime.scheduler.tasks.balancer import Balancer
from cumulon.runtime.scheduler.tasks.loads import LoadTasks
from cumulon.runtime.scheduler.tasks.occupancy import Occupancy
from cumulon.runtime.scheduler.tasks.owners import Owners
from cumulon.runtime.scheduler.tasks.placement import Placement, largest_own_read
from cumulon.runtime.scheduler.tasks.task import Task, fixed, keys_of, tile_set_of
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Mask, Region, overlapping
from cumulon.tiles.store.tile_store import WHOLE, Held, TileKey

BANDS_IN_TASK_MEMORY = 4
"""So that the bands of a streamed output that wait to be written stay in memory."""


class TaskMaker:
    """Here a `matrix` is the number of an instance."""

    def __init__(
        self,
        run: Unrolled,
        inventory: Inventory,
        nodes: Iterable[ClusterNode],
        config: CoordinatorConfig,
        occupancy: Occupancy,
    ) -> None:
        self.run, self._inventory, self._shuffle = run, inventory, config.as_priced
        self._task_bytes, self._read_ahead_bytes = config.task_bytes, config.read_ahead_bytes
        self.occupancy = occupancy
        self.policy, self.balancer = config.policy, Balancer(occupancy.entries)
        self._streamed_output = config.streamed_output if config.sinks else None
        self._spent = spent_inputs(run.layout)
        self._collected: dict[int, Mask] = {}
        self.nodes = Placement(run, nodes, config.policy.uses_bucket, config.shared_cores)
        self.owners = Owners(run.layout, self.nodes, config.policy)
        self.loads = LoadTasks(run, inventory, self.nodes, config, occupancy.shuffles, self.owners)

    def make(self, matrix: int, wanted: Mask) -> list[Task]:
        """The tasks that load or compute the wanted (part, row, column) tiles."""
        job, layout = self.run.producer(matrix), self.run.layout
        if job is None:
            return self.loads.load(matrix, wanted[0])
        split, wanted = layout.split(job), wanted & ~self._inventory.empty(matrix)
        if self.owners.follows_parts(job) and job.output != self._streamed_output:
            return self._on_owners(job, matrix, wanted)
        slots = sum(self.nodes.slots.values())
        blocks = group_into_blocks(wanted, split, slots, job.is_symmetric)
        if self._shuffle and self.nodes.has_transient_nodes and len(blocks) > 1:
            # In one fixed order the same rows would stay on transient nodes from job to job, never
            # reach the primary store, and cost more after a hit than the optimizer has priced.
            random.Random(matrix - len(layout.template.inputs) + 1).shuffle(blocks)
        blocks = self.balancer.balanced(layout, job, blocks, slots)
        if is_banded := job.output == self._streamed_output:
            blocks = in_bands(job, layout, blocks, self._task_bytes / BANDS_IN_TASK_MEMORY)
        # A job of one task stays where no hit can reach it.
        node = self.nodes.primaries[0] if split.tasks == len(blocks) == 1 else None
        tile_flops = job.flops / wanted.size
        tasks = [self._task(job, matrix, block, tile_flops, node) for block in blocks]
        if is_banded:
            near_by_row = dict[int, str | None]()
            for at, (block, task) in enumerate(zip(blocks, tasks, strict=True)):
                # Otherwise one node's columns would run ahead, and wait to be written.
                near = near_by_row.setdefault(block.rows[0], task.near)
                share = split.tasks * block.size / wanted.size
                tasks[at] = task._replace(near=near, share=share, pieces=1)
        return tasks

    def regroup_parts(self) -> list[Task]:
        """Bring the parts of graphs to the nodes that own them now."""
        tasks = []
        for matrix, moved in self.loads.with_other_owners().items():
            tasks += self.free(keys_of(matrix, moved))
            tasks += (task._replace(share=0) for task in self.loads.load(matrix, moved))
        return tasks

    def bare_piece(self, job: Job, block: Block) -> JobBlock:
        """All that is the same in each run of the job."""
        parts = self.run.layout.split(job).inner
        layer = block.part + 1 if parts > 1 else WHOLE
        memory_bytes = self._task_bytes if sparse_steps(job) else math.inf
        spent = frozenset(m for m, last in self._spent.items() if last is job)
        cores = self.nodes.cores_when_alone(self.nodes.primaries[0]) if job.on_primary else 1
        return JobBlock(job, parts, block, -1, layer, {}, memory_bytes, spent=spent, cores=cores)

    def streams(self, inputs: Collection[int]) -> dict[int, StreamedInput]:
        """For a task that reads these from their files."""
        return {
            m: StreamedInput(source, self.run.grid(m), self._read_ahead_bytes / len(inputs))
            for m in inputs
            if (source := self.run.history.instances[m].source) is not None
        }

    def sync(self, matrix: int, only_parts: bool = False) -> list[Task]:
        """Make a matrix durable. With `only_parts`, only the tiles that are still partial sums."""
        inventory = self._inventory
        wanted = ~inventory.whole(matrix) if only_parts else inventory.not_durable(matrix)
        keys = keys_of(matrix, wanted)
        return [
            Task(node, partial(self._sync, batch), [tile_set_of(batch)])
            for node, batch in self.nodes.batches((self.nodes.next_primary(), key) for key in keys)
        ]

    def second_copies(self, surveys: Mapping[str, Held]) -> list[Task]:
        """Mirror the computed tiles that only one of several primary nodes holds."""
        copies: dict[int, NDArray[np.int32]] = {}
        held = [
            (node, matrix, tiles)
            for node in self.nodes.mirrors
            for matrix, tiles in surveys.get(node, {}).items()
            if self._inventory.knows(matrix) and self.run.producer(matrix)
        ]
        for _, matrix, tiles in held:
            if matrix not in copies:
                copies[matrix] = np.zeros_like(self._inventory.existing(matrix), np.int32)
            copies[matrix][*tiles.T] += 1
        tasks = []
        for node, matrix, tiles in held:
            lone = (TileKey(matrix, *at) for at in tiles[copies[matrix][*tiles.T] == 1].tolist())
            for _, batch in self.nodes.batches((node, key) for key in lone):
                reads = {key: TileRead([(key, HERE)], "add") for key in batch}
                tasks.append(Task(node, fixed(Sync(reads))))
        return tasks

    def read_condition(self, matrix: int) -> list[Task]:
        node = self.nodes.primaries[0]
        return [Task(node, fixed(ReadCondition(self._inventory.plan_read(node, matrix, 0, 0))))]

    def collect(self, matrix: int, from_any_node: bool) -> list[Task]:
        """Bring to the driver the whole tiles that were not asked for before."""
        inventory = self._inventory
        ready = inventory.whole(matrix) if from_any_node else ~inventory.not_durable(matrix)
        ready = ready & ~inventory.empty(matrix)
        keys = keys_of(matrix, ready & ~self._collected.get(matrix, np.False_))
        self._collected[matrix] = ready
        batches = self.nodes.batches((inventory.holder(key), key) for key in keys)
        return [Task(node, fixed(Collect(batch))) for node, batch in batches]

    def write(self, matrix: int, sink: Sink, number: int, region: Region) -> Task:
        node = self.nodes.next_primary()
        if self.policy.uses_bucket:
            rows, columns = map(overlapping, self.run.grid(matrix), region)
            middle = TileKey(matrix, WHOLE, rows[len(rows) // 2], columns[number % len(columns)])
            if not self._inventory.empty(matrix)[middle.at]:
                node = self._inventory.best_copier(middle)
        return Task(node, partial(self._write, matrix, sink, number, region))

    def free(self, keys: list[TileKey]) -> list[Task]:
        by_node: defaultdict[str, list[TileKey]] = defaultdict(list)
        for key in keys:
            for node in self._inventory.remove(key):
                by_node[node].append(key)
        return [Task(node, fixed(FreeTiles(batch))) for node, batch in by_node.items()]

    def _on_owners(self, job: Job, output: int, wanted: Mask) -> list[Task]:
        layout = self.run.layout
        tile_flops, tile_share = job.flops / wanted.size, layout.split(job).tasks / wanted.size
        return [
            self._task(job, output, b, tile_flops, share=tile_share * b.size)._replace(near=owner)
            for owner, b in self.owners.blocks(layout, job, wanted)
        ]

    def _task(
        self,
        job: Job,
        output: int,
        block: Block,
        tile_flops: float,
        node: str | None = None,
        share: float = 1,
    ) -> Task:
        boxes = boxes_read(job, self.run.layout, block)
        pieces = math.ceil(block.size / 2) if job.is_symmetric else block.size

        def cut(first: int) -> list[Task]:
            return [
                self._task(job, output, each, tile_flops, node, share * each.size / block.size)
                for each in _in_two(block, first / pieces, job.is_symmetric)
            ]

        return Task(
            node,
            partial(self._compute, job, output, block, boxes),
            [TileSet(output, (self.run.written_layers(output)[block.part], *block.at))],
            None if node else self._nearest(job, output, boxes),
            tile_flops * block.size,
            share,
            job=job.number,
            pieces=pieces,
            cut=cut,
        )

    def _nearest(self, job: Job, output: int, boxes: list[tuple[int, Box]]) -> str | None:
        operands, inventory = self.run.history.instances[output].operands, self._inventory
        held = [
            (matrix, box) for matrix, box in boxes if operands[matrix] not in inventory.streamed
        ]
        if (read := largest_own_read(self.run.layout, job, held)) is None:
            return None
        return inventory.last_holder(operands[read[0]], *read[1])

    def _compute(
        self, job: Job, output: int, block: Block, boxes: list[tuple[int, Box]], node: str
    ) -> Compute:
        return Compute(self.run.layout.tiling, self._piece(job, output, block, boxes, node))

    def _piece(
        self, job: Job, output: int, block: Block, boxes: list[tuple[int, Box]], node: str
    ) -> JobBlock:
        layout, operands = self.run.layout, self.run.history.instances[output].operands
        # Primary nodes cache all that they read: any of it may shorten a recovery.
        on_primary, cacheable = node in self.nodes.primaries, layout.cacheable[job.number - 1]
        reads: dict[int, list[RouteMap]] = {}
        streamed = {m for m, _ in boxes if operands[m] in self._inventory.streamed}
        for matrix, box in boxes:
            if matrix in streamed:
                continue
            cache = self.policy.caches_reads and (on_primary or matrix in cacheable)
            routes = self._inventory.plan_reads(node, operands[matrix], box, cache)
            reads.setdefault(matrix, []).append(routes)
        streams = self.streams(streamed)
        return self.bare_piece(job, block)._replace(output=output, reads=reads, streams=streams)

    def _sync(self, keys: list[TileKey], node: str) -> Sync:
        return Sync({k: self._inventory.plan_read(node, k.matrix, k.row, k.column) for k in keys})

    def _write(self, matrix: int, sink: Sink, number: int, region: Region, node: str) -> Write:
        # Several regions may need a tile of a streamed output, and it should cross only once.
        cache = not self.policy.uses_bucket
        pieces = [
            (overlap, self._inventory.plan_read(node, matrix, *overlap.tile, cache))
            for overlap in self.run.grid(matrix).overlaps(region)
        ]
        return Write(sink, number, region, self.run.stored(matrix).dtype, pieces)


def _in_two(block: Block, share: float, is_symmetric: bool) -> list[Block]:
    """Across the longer side, so that each part reads less. Mirror images stay together."""
    step = 1 if len(block.rows) >= len(block.columns) else -1
    places = {at: (min(at), max(at)) if is_symmetric else at[::step] for at in block.tiles}
    in_order = sorted(set(places.values()))
    middle = in_order[min(max(round(share * len(in_order)), 1), len(in_order) - 1)]
    return [
        Block.of(block.part, [at for at, place in places.items() if (place < middle) == is_first])
        for is_first in (True, False)
    ]
