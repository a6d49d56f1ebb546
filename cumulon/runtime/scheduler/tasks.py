"""Cuts a stage's tiles into tasks. A task gets its routes only when it gets a node."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.plans.lowering.jobs import Job
from cumulon.plans.physical.bounded_evaluation import TileTooLargeError, sparse_steps
from cumulon.plans.physical.input_access import load_groups
from cumulon.plans.physical.layout import Block, Layout, Unrolled, group_into_blocks
from cumulon.plans.physical.lineage import Box, boxes_read
from cumulon.plans.physical.output_access import in_bands
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.persisted import Persisted
from cumulon.runtime.protocol import (
    ClusterNode,
    Collect,
    Compute,
    FreeTiles,
    JobBlock,
    Load,
    ReadCondition,
    Rereplicate,
    Restore,
    StreamedInput,
    Sync,
    Work,
    Write,
)
from cumulon.runtime.recovery.inventory import Inventory, TileSet
from cumulon.runtime.routes import HERE, RouteMap, TileRead
from cumulon.runtime.scheduler.balancer import Balancer
from cumulon.runtime.scheduler.config import CoordinatorConfig
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import Grid, Mask, Region, even_cuts, overlapping
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.store.tile_store import WHOLE, Held, TileKey

BATCH_BYTES = 32 * 2**20
"""Roughly the most that one task loads, syncs or collects."""
BANDS_IN_TASK_MEMORY = 4
"""So that the bands of a streamed output that wait to be written stay in memory."""
MAX_READ_AHEAD_BYTES = 256 * 2**20


class Task(NamedTuple):
    node: str | None
    """None if any node may run it."""
    work_for: Callable[[str], Work]
    writes: Sequence[TileSet] = ()
    near: str | None = None
    """The node that holds most of what it reads."""
    flops: float = 0
    is_restore: bool = False
    region: tuple[str, int] | None = None
    """The output and the number of the region that it writes."""


class TaskMaker:
    """Here a `matrix` is the number of an instance."""

    def __init__(
        self,
        run: Unrolled,
        inventory: Inventory,
        nodes: Iterable[ClusterNode],
        config: CoordinatorConfig,
    ) -> None:
        self._task_bytes, self._full_slots = config.task_bytes, config.full_slots
        # Half of a node's memory is for tasks and a quarter for tiles, which leaves this much.
        self._read_ahead_bytes = min(config.task_bytes / 2, MAX_READ_AHEAD_BYTES)
        self.run, self._inventory, self._shuffle = run, inventory, config.as_priced
        self._policy, self._balancer = config.policy, Balancer()
        self._streamed_output = config.streamed_output if config.sinks else None
        self.primaries: list[str] = []
        """The nodes that inputs, small jobs and outputs go to. With a bucket, that is all nodes."""
        self.mirrors: dict[str, str] = {}
        self._slots: dict[str, int] = {}
        self._turns = count()
        self._collected: dict[int, Mask] = {}
        for node in nodes:
            self.add_node(node)

    @property
    def has_transient_nodes(self) -> bool:
        return len(self._slots) > len(self.primaries)

    def add_node(self, node: ClusterNode) -> None:
        self._slots[node.address] = node.slots
        if self._policy.uses_bucket:
            self.primaries.insert(
                0 if node.role == "primary" else len(self.primaries), node.address
            )
        elif node.role == "primary":
            self.primaries.append(node.address)
            if len(self.primaries) > 1:
                self.mirrors = dict(pairwise([*self.primaries, self.primaries[0]]))

    def make(self, matrix: int, wanted: Mask) -> list[Task]:
        """The tasks that load or compute the wanted (part, row, column) tiles."""
        job, layout = self.run.producer(matrix), self.run.layout
        if job is None:
            return self._load(matrix, wanted[0])
        split = layout.split(job)
        slots = sum(self._slots.values())
        blocks = group_into_blocks(wanted, split, slots, job.is_symmetric)
        if self._shuffle and self.has_transient_nodes and len(blocks) > 1:
            # In one fixed order the same rows would stay on transient nodes from job to job, never
            # reach the primary store, and cost more after a hit than the optimizer has priced.
            random.Random(matrix - len(layout.template.inputs) + 1).shuffle(blocks)
        blocks = self._balancer.balanced(self.run, job, matrix, blocks, slots)
        if job.output == self._streamed_output:
            blocks = in_bands(job, layout, blocks, self._task_bytes / BANDS_IN_TASK_MEMORY)
        # A job of one task stays where no hit can reach it.
        node = self.primaries[0] if split.tasks == len(blocks) == 1 else None
        layers, flops_per_tile = self.run.written_layers(matrix), job.flops / wanted.size
        tasks = []
        for block in blocks:
            boxes = boxes_read(job, layout, block)
            tasks.append(
                Task(
                    node,
                    partial(self._compute, job, matrix, block, boxes),
                    [TileSet(matrix, (layers[block.part], *block.at))],
                    None if node else self._nearest(job, matrix, boxes),
                    flops_per_tile * block.size,
                )
            )
        return tasks

    def batch_of_jobs(self, matrices: Sequence[int]) -> Task:
        """One task for several jobs of one task each."""
        layout, node = self.run.layout, self.primaries[0]
        pieces, tile_sets = [], []
        for matrix in matrices:
            job = self.run.producer(matrix)
            assert job
            rows, columns = self.run.grid(matrix).counts
            block = Block(0, range(rows), range(columns))
            pieces.append(self._piece(job, matrix, block, boxes_read(job, layout, block), node))
            tile_sets.append(TileSet(matrix, (WHOLE,)))
            self._inventory.add(node, tile_sets[-1])
        flops = sum(piece.job.flops for piece in pieces)
        return Task(node, _fixed(Compute(layout.tiling, pieces)), tile_sets, flops=flops)

    def sync(self, matrix: int, only_parts: bool = False) -> list[Task]:
        """Make a matrix durable. With `only_parts`, only the tiles that are still partial sums."""
        inventory = self._inventory
        wanted = ~inventory.whole(matrix) if only_parts else inventory.not_durable(matrix)
        keys = _keys(matrix, wanted)
        return [
            Task(node, partial(self._sync, batch), [_tile_set(batch)])
            for node, batch in self._batches((self.next_primary(), key) for key in keys)
        ]

    def restore(self, matrix: int, wanted: Mask, store: ObjectStore) -> list[Task]:
        """Bring the wanted (layer, row, column) tiles back from the object store."""
        packs = self._inventory.stored.packs_with(matrix, wanted)
        return [
            self._placed(
                Restore(pack, store), TileSet(matrix, tuple(pack.tiles.T)), at / len(packs)
            )
            for at, pack in enumerate(packs)
        ]

    def second_copies(self, surveys: Mapping[str, Held]) -> list[Task]:
        """Mirror the computed tiles that only one of several primary nodes holds."""
        copies: dict[int, NDArray[np.int32]] = {}
        held = [
            (node, matrix, tiles)
            for node in self.mirrors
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
            for _, batch in self._batches((node, key) for key in lone):
                reads = {key: TileRead([(key, HERE)], "add") for key in batch}
                tasks.append(Task(node, _fixed(Sync(reads))))
        return tasks

    def read_condition(self, matrix: int) -> list[Task]:
        node = self.primaries[0]
        return [Task(node, _fixed(ReadCondition(self._inventory.plan_read(node, matrix, 0, 0))))]

    def collect(self, matrix: int, from_any_node: bool) -> list[Task]:
        """Bring to the driver the whole tiles that were not asked for before."""
        inventory = self._inventory
        ready = inventory.whole(matrix) if from_any_node else ~inventory.not_durable(matrix)
        keys = _keys(matrix, ready & ~self._collected.get(matrix, np.False_))
        self._collected[matrix] = ready
        batches = self._batches((inventory.holder(key), key) for key in keys)
        return [Task(node, _fixed(Collect(batch))) for node, batch in batches]

    def write(self, matrix: int, sink: Sink, number: int, region: Region) -> Task:
        node = self.next_primary()
        if self._policy.uses_bucket:
            rows, columns = map(overlapping, self.run.grid(matrix), region)
            middle = TileKey(matrix, WHOLE, rows[len(rows) // 2], columns[number % len(columns)])
            node = self._inventory.best_copier(middle)
        return Task(node, partial(self._write, matrix, sink, number, region))

    def free(self, keys: list[TileKey]) -> list[Task]:
        by_node: defaultdict[str, list[TileKey]] = defaultdict(list)
        for key in keys:
            for node in self._inventory.remove(key):
                by_node[node].append(key)
        return [Task(node, _fixed(FreeTiles(batch))) for node, batch in by_node.items()]

    def _load(self, matrix: int, wanted: Mask) -> list[Task]:
        source, grid = self.run.history.instances[matrix].source, self.run.grid(matrix)
        if matrix in self._inventory.streamed or not wanted.any():
            return []
        is_bucket = self._policy.uses_bucket
        if isinstance(source, WatchedSource) and (is_bucket or not source.files[0].is_local):
            return self._load_in_bands(matrix, source, wanted)
        keys = _keys(matrix, wanted)
        if isinstance(source, Persisted):
            return self._load_persisted(keys, grid, source)
        if isinstance(source, ArraySource) and source.has_tile_over(grid, self._task_bytes / 2):
            raise TileTooLargeError(self.run.history.instances[matrix].matrix)
        if grid.counts[0] >= 4 * len(self.primaries):
            # Files are read by rows, so one node takes a whole row of tiles.
            nodes = [self.primaries[key.row % len(self.primaries)] for key in keys]
        else:
            nodes = [self.next_primary() for _ in keys]
        batches, ahead_bytes = self._batches(zip(nodes, keys, strict=True)), self._read_ahead_bytes
        return [
            Task(node, _fixed(Load(batch, grid, source, None, ahead_bytes)), [_tile_set(batch)])
            for node, batch in batches
        ]

    def _load_in_bands(self, matrix: int, source: WatchedSource, wanted: Mask) -> list[Task]:
        """Each task reads one stretch of the file, in large ranges."""
        grid, tasks = self.run.grid(matrix), []
        slots = sum(self._slots[node] for node in self.primaries)
        count = max(slots, self._full_slots) if self._policy.uses_bucket else slots
        for at, group in enumerate(groups := load_groups(source, grid, wanted, count)):
            keys = [TileKey(matrix, WHOLE, *index) for index in group]
            load = Load(keys, grid, source, None, self._read_ahead_bytes)
            tasks.append(self._placed(load, _tile_set(keys), at / len(groups)))
        return tasks

    def _placed(self, work: Load | Restore, tiles: TileSet, position: float) -> Task:
        """Neighbouring tiles go to one node, as tasks read them. `position` is from 0 to 1."""
        node = self.primaries[int(position * len(self.primaries))]
        # With a bucket, nodes that are still joining take their share.
        pinned = None if self._policy.uses_bucket else node
        return Task(pinned, _fixed(work), [tiles], node, is_restore=isinstance(work, Restore))

    def _load_persisted(self, keys: list[TileKey], grid: Grid, known: Persisted) -> list[Task]:
        source, tasks = known.on(self._slots), []
        near = (source.holder_near(grid.region(key.row, key.column)) for key in keys)
        nodes = [node if node in self.primaries else self.next_primary() for node in near]
        for node, batch in self._batches(zip(nodes, keys, strict=True), in_place=True):
            rereplicate = None
            if mirror := self.mirrors.get(node):
                read = (at for key in batch for at in source.tiles_in(grid.region(*key[2:])))
                rereplicate = Rereplicate(
                    frozenset(at for at in read if len(source.holders[at]) < 2), mirror
                )
                for at in rereplicate.tiles:
                    known.holders[at] = tuple(dict.fromkeys([*source.holders[at], node, mirror]))
            tasks.append(
                Task(node, _fixed(Load(batch, grid, source, rereplicate)), [_tile_set(batch)])
            )
        return tasks

    def _nearest(self, job: Job, output: int, boxes: list[tuple[int, Box]]) -> str | None:
        """The holder of the largest read that not every task makes."""
        most_bytes, holder = 0.0, None
        for matrix, (rows, columns, _) in boxes:
            tiles = (rows.stop - rows.start) * (columns.stop - columns.start)
            all_tiles, nbytes = self.run.layout.extent(matrix)
            instance = self.run.history.instances[output].operands[matrix]
            is_held = instance not in self._inventory.streamed
            if is_held and tiles < all_tiles and nbytes * tiles / all_tiles > most_bytes:
                most_bytes = nbytes * tiles / all_tiles
                holder = self._inventory.last_holder(instance, rows.start, columns.start)
        return holder

    def _compute(
        self, job: Job, output: int, block: Block, boxes: list[tuple[int, Box]], node: str
    ) -> Compute:
        return Compute(self.run.layout.tiling, [self._piece(job, output, block, boxes, node)])

    def _piece(
        self, job: Job, output: int, block: Block, boxes: list[tuple[int, Box]], node: str
    ) -> JobBlock:
        layout, operands = self.run.layout, self.run.history.instances[output].operands
        # Primary nodes cache all that they read: any of it may shorten a recovery.
        on_primary, cacheable = node in self.primaries, layout.cacheable[job.number - 1]
        reads: dict[int, list[RouteMap]] = {}
        streamed = {m for m, _ in boxes if operands[m] in self._inventory.streamed}
        for matrix, box in boxes:
            if matrix in streamed:
                continue
            cache = self._policy.caches_reads and (on_primary or matrix in cacheable)
            routes = self._inventory.plan_reads(node, operands[matrix], box, cache)
            reads.setdefault(matrix, []).append(routes)
        parts = layout.split(job).inner
        layer = block.part + 1 if parts > 1 else WHOLE
        memory_bytes = self._task_bytes if sparse_steps(job) else math.inf
        streams = {m: self._stream(m, self._read_ahead_bytes / len(streamed)) for m in streamed}
        return JobBlock(job, parts, block, output, layer, reads, memory_bytes, streams)

    def _stream(self, matrix: int, read_ahead_bytes: float) -> StreamedInput:
        source = self.run.history.instances[matrix].source
        assert source
        return StreamedInput(source, self.run.grid(matrix), read_ahead_bytes)

    def _sync(self, keys: list[TileKey], node: str) -> Sync:
        return Sync({k: self._inventory.plan_read(node, k.matrix, k.row, k.column) for k in keys})

    def _write(self, matrix: int, sink: Sink, number: int, region: Region, node: str) -> Write:
        pieces = [
            (overlap, self._inventory.plan_read(node, matrix, *overlap.tile))
            for overlap in self.run.grid(matrix).overlaps(region)
        ]
        return Write(sink, number, region, self.run.stored(matrix).dtype, pieces)

    def next_primary(self) -> str:
        return self.primaries[next(self._turns) % len(self.primaries)]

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
            share = 0 if in_place else len(keys) / self.run.layout.extent(matrix)[0]
            wanted = batch_count(self.run.layout, matrix, share, self._slots[node])
            cuts = even_cuts(len(keys), min(wanted, len(keys)))
            batches += [(node, keys[start:stop]) for start, stop in pairwise(cuts)]
        return batches


def batch_count(layout: Layout, matrix: int, share: float, slots: int) -> int:
    """How many tasks move `share` of one of the template's matrices."""
    nbytes = share * layout.template.matrices[matrix].nbytes * layout.parts(matrix)
    return max(slots, int(-(-nbytes // BATCH_BYTES)))


def _keys(matrix: int, tiles: Mask) -> list[TileKey]:
    return [TileKey(matrix, WHOLE, row, column) for row, column in np.argwhere(tiles).tolist()]


def _tile_set(keys: list[TileKey]) -> TileSet:
    return TileSet(keys[0].matrix, (WHOLE, [key.row for key in keys], [key.column for key in keys]))


def _fixed(work: Work) -> Callable[[str], Work]:
    """For work that does not depend on the node that gets it."""
    return lambda _: work
