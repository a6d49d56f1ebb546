"""Slows a node to a profile's speed, so that a few cores can stand for a cluster.

Only `LocalCluster(pace=...)` uses it. The kernels and transfers are real, on small tiles. A task's
arithmetic takes as long as the time model says, while its reads and their queues are as they come.
"""

import math
import threading
import time
from functools import lru_cache

from cumulon.plans.physical.evaluation import Promise
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.job_form import JobForm
from cumulon.plans.time_model.task_model import TaskModel
from cumulon.plans.time_model.task_sizes import Case, Read, TaskSizes
from cumulon.runtime.protocol import JobBlock, ReplicationTargets
from cumulon.runtime.routes import HeldHere, TileRead, find_read
from cumulon.runtime.worker.agent import NodeAgent
from cumulon.runtime.worker.compute_task import ComputeTask
from cumulon.runtime.worker.disk_threads import DiskThreads
from cumulon.runtime.worker.prefetch import Prefetcher
from cumulon.runtime.worker.run_tiles import Peers, RunTiles
from cumulon.tiles.grid import Index, Tiling
from cumulon.tiles.sparse import AnyTile, tile_bytes
from cumulon.tiles.store.tile_store import TileMemory

SHORTEST_SLEEP_SECONDS = 0.004


@lru_cache(256)
def _task_model(form: JobForm, tiling: Tiling, machine: Machine, *groups: int) -> TaskModel:
    return TaskModel(TaskSizes([Case(form, groups, (Read(),) * form.reads)], tiling), machine)


class PacedLink:
    """A network link that serves its transfers in order."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate, self._free_at, self._lock = bytes_per_second, 0.0, threading.Lock()

    def reserve(self, tile: AnyTile, parts: int = 1) -> float:
        """Queue a transfer, and return the seconds until it is done."""
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + parts * tile_bytes(tile) / self._rate
            return self._free_at - now


class PacedAgent(NodeAgent):
    def __init__(
        self, address: str, peers: Peers, memory: TileMemory, disk: DiskThreads, machine: Machine
    ) -> None:
        super().__init__(address, peers, memory, disk)
        self._machine = machine
        self.egress = PacedLink(machine.egress_bytes_per_second)
        self.ingress = PacedLink(machine.ingress_bytes_per_second)

    def _compute_task(
        self, tiles: RunTiles, tiling: Tiling, piece: JobBlock, targets: ReplicationTargets
    ) -> ComputeTask:
        return _PacedTask(tiles, tiling, piece, targets, self._machine)

    def _after_sync(self, tile: AnyTile, read: TileRead) -> None:
        crossing = sum(route.home is None and bool(route.other) for _, route in read.parts)
        time.sleep(self.ingress.reserve(tile, crossing))


class _PacedTask(ComputeTask):
    """The arithmetic's time is spread over the reads, so that they come when they would."""

    def __init__(
        self,
        tiles: RunTiles,
        tiling: Tiling,
        piece: JobBlock,
        targets: ReplicationTargets,
        machine: Machine,
    ) -> None:
        super().__init__(tiles, tiling, piece, targets)
        block, counts = piece.block, piece.job.tile_counts(tiling)
        groups = [math.ceil(n / len(span)) for n, span in zip(counts, block[1:3], strict=False)]
        model = _task_model(JobForm.of(piece.job), tiling, machine, *groups, piece.parts)
        # The model's task has the longest tiles, and a block without holes.
        grid = tiling.grid(piece.job.shape)
        elements = sum(math.prod(s.stop - s.start for s in grid.region(*at)) for at in block.tiles)
        share = elements / float(model.sizes.block_elements[0])
        self._machine = machine
        self._seconds = share * (float(model.own_seconds[0]) - machine.task_seconds)
        self._reads, self._writes = max(share * float(model.sizes.read_tiles[0]), 1), block.size
        self._reads_done = self._writes_done = 0
        overhead_seconds = piece.overhead_share * machine.task_seconds
        # The first fetches are under way during the task's overhead.
        self._due, self._share_done = time.monotonic() + overhead_seconds, 0.0

    def _read(self, prefetcher: Prefetcher | None, matrix: int, row: int, column: int) -> Promise:
        # A streamed tile takes as long as its file makes it.
        machine, maps = self._machine, self._piece.reads.get(matrix)
        parts = find_read(maps, row, column).parts if maps else []
        received = maps[0].received if maps and isinstance(maps[0], HeldHere) else ()
        remote_parts = sum(
            not self._tiles.store.has(key) or key[1:] in received for key, _ in parts
        )
        per_byte = len(parts) / machine.store_bytes_per_second
        per_byte += remote_parts / machine.network_bytes_per_second
        promise = super()._read(prefetcher, matrix, row, column)

        def paced() -> AnyTile:
            asked = time.monotonic()
            tile = promise()
            self._due += max(time.monotonic() - max(asked, self._due), 0)
            self._reads_done += 1
            seconds = machine.slots * per_byte * tile_bytes(tile)
            seconds += len(parts) * machine.tile_seconds
            self._spend(seconds, min(self._reads_done / self._reads, 1))
            return tile

        return paced

    def _write(self, index: Index, tile: AnyTile) -> None:
        self._writes_done += 1
        self._spend(0, self._writes_done / self._writes)
        if self._writes_done == self._writes:
            time.sleep(max(self._due - time.monotonic(), 0))
        super()._write(index, tile)

    def _spend(self, seconds: float, share_done: float) -> None:
        self._due += seconds + self._seconds * max(share_done - self._share_done, 0)
        self._share_done = max(share_done, self._share_done)
        if (ahead := self._due - time.monotonic()) > SHORTEST_SLEEP_SECONDS:
            time.sleep(ahead)
