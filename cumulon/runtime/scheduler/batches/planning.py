"""Gives each task of a batch its node, for all iterations, and says who reads what."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.ir.expression import post_order
from cumulon.plans.lowering.jobs import Job
from cumulon.plans.lowering.template import Instruction, LoopEnd, LoopStart
from cumulon.plans.physical.batch_extent import BatchExtent
from cumulon.plans.physical.layout import Block, group_into_blocks
from cumulon.plans.physical.lineage import Box, boxes_read
from cumulon.plans.time_model.short_jobs import overhead_share
from cumulon.runtime.protocol import Batch, BatchOutput, BatchPlan, BatchRead, BatchTask
from cumulon.runtime.recovery.inventory import Inventory
from cumulon.runtime.scheduler.tasks.maker import TaskMaker
from cumulon.runtime.scheduler.tasks.placement import largest_own_read
from cumulon.tiles.grid import Index, Mask

SLACK_RATIO = 1.1
"""A node takes up to so many times its share of a job, if it holds the tiles."""
SMALL_BYTES = 2**18
MAX_REPLICAS = 8
"""More nodes would send each other too many messages for the operands."""
_VERDICT = Box(slice(0, 1), slice(0, 1))


def renamings(steps: Sequence[Instruction]) -> dict[int, list[int]]:
    """For the variables and results of loops: the matrices whose instances they are given."""
    found = defaultdict[int, list[int]](list)
    for step in steps:
        pairs: list[tuple[int, int]] = []
        if isinstance(step, LoopStart):
            pairs += zip(step.loop.variables, step.loop.initial, strict=True)
        elif isinstance(step, LoopEnd):
            following, results = step.loop.following, step.loop.results.items()
            pairs += zip(step.loop.variables, following, strict=True)
            pairs += [(m, following[slot]) for slot, m in results if slot < len(following)]
        for name, matrix in pairs:
            found[name].append(matrix)
    return dict(found)


class BatchPlanner:
    """For one batch. Nodes are numbered as in `BatchPlan.nodes`."""

    def __init__(
        self,
        maker: TaskMaker,
        inventory: Inventory,
        extent: BatchExtent,
        are_short: Mask,
        round_alike: bool,
    ) -> None:
        """With `round_alike`, any node gives the same bits."""
        self._maker, self._inventory, self._extent = maker, inventory, extent
        self._layout, self._history, self._are_short = (
            maker.run.layout,
            maker.run.history,
            are_short,
        )
        primaries, slots = maker.nodes.primaries, maker.nodes.slots
        self._nodes = list(dict.fromkeys([*primaries, *slots]))
        self._numbers = {address: number for number, address in enumerate(self._nodes)}
        self._slots = [slots[address] for address in self._nodes]
        self._steps = self._layout.template.script[extent.positions.start : extent.positions.stop]
        self._jobs = {step.output: step for step in self._steps if isinstance(step, Job)}
        self._replicated = self._worth_replicating() if round_alike else set()
        self._renamings = renamings(self._steps)
        self._sources: dict[int, list[int]] = {}
        self._writers: dict[int, NDArray[np.int32]] = {}
        self._readers: defaultdict[int, set[tuple[int, ...]]] = defaultdict(set)

    def batches(self, number: int) -> dict[str, Batch]:
        """For each node that takes part."""
        tasks: defaultdict[int, dict[int, list[BatchTask]]] = defaultdict(dict, {0: {}})
        for job in self._jobs.values():
            for node, task in self._tasks_of(job):
                tasks[node].setdefault(job.number, []).append(task)
        ends = (step.loop.verdict for step in self._steps if isinstance(step, LoopEnd))
        matrices = [matrix for matrix in ends if matrix is not None]
        verdicts = {n: {m: self._read(n, m, [_VERDICT]) for m in matrices} for n in tasks}
        outputs = {
            matrix: BatchOutput(
                self._layout.written_layers(matrix),
                job.merge or "add",
                self._writers[matrix],
                np.array(sorted(self._readers[matrix]), np.int32).reshape(-1, 5),
                self._layout.extent(matrix)[1] * self._layout.parts(matrix) <= SMALL_BYTES,
                matrix in self._replicated,
            )
            for matrix, job in self._jobs.items()
        }
        cursor, primaries = self._history.part(self._extent.positions), self._maker.nodes.primaries
        plan = BatchPlan(
            number, self._nodes, len(primaries), self._layout.tiling, cursor, self._extent, outputs
        )
        return {self._nodes[n]: Batch(plan, tasks[n], verdicts[n], self._slots[n]) for n in tasks}

    def _worth_replicating(self) -> set[int]:
        """In a loop that all nodes share, a small job is sooner done by each than sent to each."""
        layout, jobs = self._layout, [job for job in self._jobs.values() if job.runs > 1]
        most_tasks = max((layout.split(job).tasks for job in jobs), default=0)
        if not (1 < len(self._nodes) <= MAX_REPLICAS and most_tasks >= sum(self._slots)):
            return set()

        def is_small(job: Job) -> bool:
            sizes = (layout.extent(m)[1] * layout.parts(m) for m in (*job.reads, job.output))
            return sum(sizes) <= SMALL_BYTES

        alone = (job for job in jobs if not self._maker.owners.follows_parts(job))
        return {job.output for job in alone if layout.split(job).tasks == 1 and is_small(job)}

    def _tasks_of(self, job: Job) -> list[tuple[int, BatchTask]]:
        layout, maker, slots = self._layout, self._maker, sum(self._slots)
        wanted, split = layout.all_tiles(job.output), layout.split(job)
        if owned := maker.owners.follows_parts(job) and maker.owners.blocks(layout, job, wanted):
            blocks = [block for _, block in owned]
        else:
            blocks = group_into_blocks(wanted, split, slots, job.is_symmetric)
            blocks = maker.balancer.balanced(layout, job, blocks, slots)
        boxes = [boxes_read(job, layout, block) for block in blocks]
        nodes = [self._numbers[n] for n, _ in owned] if owned else self._place(job, blocks, boxes)
        self._writers[job.output] = writers = np.zeros(wanted.shape, np.int32)
        share = float(overhead_share(len(blocks))) if self._are_short[job.number - 1] else 1
        placed = list(zip(nodes, blocks, boxes, strict=True))
        for node, block, _ in placed:
            writers[block.part][block.at] = node
        if job.output in self._replicated:
            placed = [(node, blocks[0], boxes[0]) for node in range(len(self._nodes))]
        cacheable, tasks = layout.cacheable[job.number - 1], []
        streams = maker.streams(self._inventory.streamed.intersection(job.reads))
        for node, block, own_boxes in placed:
            by_matrix = defaultdict[int, list[Box]](list)
            for matrix, box in own_boxes:
                by_matrix[matrix].append(box)
            is_primary = node < len(maker.nodes.primaries)
            # A window's box has all that any iteration may read, so it is not fetched ahead.
            cached = () if job.window else job.reads if is_primary else cacheable
            reads = {
                m: self._read(node, m, each, m in cached, job.runs > 1)
                for m, each in by_matrix.items()
                if m not in streams
            }
            piece = maker.bare_piece(job, block)._replace(overhead_share=share, streams=streams)
            tasks.append((node, BatchTask(piece, reads)))
        return tasks

    def _place(
        self, job: Job, blocks: list[Block], boxes: list[list[tuple[int, Box]]]
    ) -> list[int]:
        """A job of one task stays where no hit can reach it."""
        if len(blocks) == 1:
            return [0]
        reads = (largest_own_read(self._layout, job, each) for each in boxes)
        near = [read and self._holder(*read) for read in reads]
        return share_out(
            self._maker.balancer.weights_of(self._layout, job, blocks), near, self._slots
        )

    def _holder(self, matrix: int, at: Index) -> int | None:
        for source in self._sources_of(matrix):
            if source in self._writers:
                return int(self._writers[source][-1][at])
        for instance in self._earlier(matrix):
            if address := self._inventory.last_holder(instance, *at):
                return self._numbers[address]
        return None

    def _read(
        self, node: int, matrix: int, boxes: list[Box], cache: bool = False, repeats: bool = False
    ) -> BatchRead:
        sources = self._sources_of(matrix)
        made, sent = (self._jobs.keys() & sources) - self._replicated, boxes
        if made and self._layout.template.parts:
            sent = [rectangle for box in boxes for rectangle in box.rectangles()]
        for source in made:
            self._readers[source] |= {(node, r.start, r.stop, c.start, c.stop) for r, c, _ in sent}
        # What the batch replaces is not worth keeping.
        stays = sources == [matrix] and matrix not in self._jobs
        cache = cache and stays and self._maker.policy.caches_reads
        address, plan_reads = self._nodes[node], self._inventory.plan_reads
        earlier = {
            instance: [plan_reads(address, instance, box, cache) for box in boxes]
            for instance in self._earlier(matrix)
        }
        return BatchRead(sent, earlier, stays and repeats)

    def _sources_of(self, matrix: int) -> list[int]:
        """Itself, and those whose instances it may come to name."""
        if matrix not in self._sources:
            self._sources[matrix] = post_order([matrix], lambda m: self._renamings.get(m, ()))
        return self._sources[matrix]

    def _earlier(self, matrix: int) -> list[int]:
        bound: Mapping[int, int] = self._history.bound
        return list(dict.fromkeys(bound[m] for m in self._sources_of(matrix) if m in bound))


def share_out(
    weights: Sequence[float], near: Sequence[int | None], slots: Sequence[int]
) -> list[int]:
    """A node for each task: the near one while it has room, and otherwise the least busy slot."""
    most = SLACK_RATIO * max(sum(weights) / sum(slots), *weights)
    loads = [[0.0] * count for count in slots]
    nodes = [-1] * len(weights)
    heaviest_first = sorted(range(len(weights)), key=lambda task: -weights[task])
    for task in heaviest_first:
        if (node := near[task]) is not None and loads[node][0] + weights[task] <= most:
            heapq.heapreplace(loads[node], loads[node][0] + weights[task])
            nodes[task] = node
    free = sorted((load, node) for node, own in enumerate(loads) for load in own)
    for task in heaviest_first:
        if nodes[task] < 0:
            load, nodes[task] = free[0]
            heapq.heapreplace(free, (load + weights[task], nodes[task]))
    return nodes
