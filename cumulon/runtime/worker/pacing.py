"""Stretches a node's work to a profile's speed, so that a few cores can stand for a cluster.

The kernels and transfers are real, on small tiles. What a task computes is charged as the time
model would; what it reads, where from and how long it queues for a primary node are as they come.
"""

import math
import threading
import time
from functools import lru_cache

from cumulon.plans.physical.evaluation import Promise
from cumulon.plans.resources import Machine
from cumulon.plans.time_model.job_form import JobForm
from cumulon.plans.time_model.task_model import TaskModel
from cumulon.runtime.protocol import Piece
from cumulon.tiles.grid import Tiling
from cumulon.tiles.sparse import AnyTile, tile_bytes

SHORTEST_SLEEP_SECONDS = 0.004


class TaskPace:
    """That of an unpaced task."""

    def reading(self, promise: Promise, parts: int, remote_parts: int) -> Promise:
        return promise

    def writing(self) -> None:
        """Call before each output tile is stored."""


class Pace:
    """That of an unpaced node."""

    def task(self, piece: Piece, tiling: Tiling) -> TaskPace:
        return TaskPace()

    def sending_seconds(self, tile: AnyTile) -> float:
        """How long a primary node must hold back a tile for a transient one."""
        return 0

    def taking_seconds(self, tile: AnyTile, parts: int = 1) -> float:
        """How long it takes to store one that a sync or a transient node's write brings."""
        return 0


class _Link:
    """First come, first served."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate, self._free_at, self._lock = bytes_per_second, 0.0, threading.Lock()

    def seconds_for(self, nbytes: float) -> float:
        with self._lock:
            self._free_at = max(self._free_at, now := time.monotonic()) + nbytes / self._rate
            return self._free_at - now


class ProfilePace(Pace):
    def __init__(self, machine: Machine) -> None:
        self._machine, self._model = machine, lru_cache(256)(TaskModel)
        self._egress = _Link(machine.egress_bytes_per_second)
        self._ingress = _Link(machine.ingress_bytes_per_second)

    def task(self, piece: Piece, tiling: Tiling) -> TaskPace:
        block, counts = piece.block, piece.job.tile_counts(tiling)
        groups = [math.ceil(n / len(span)) for n, span in zip(counts, block[1:3], strict=False)]
        model = self._model(JobForm.of(piece.job), tiling, self._machine, *groups, piece.parts)
        # The model's task has the longest tiles, and a block without holes.
        grid, machine = tiling.grid(piece.job.shape), self._machine
        elements = sum(math.prod(s.stop - s.start for s in grid.region(*at)) for at in block.tiles)
        share = elements / float(model.block_elements[0])
        seconds = share * (float(model.own_seconds[0]) - machine.task_seconds)
        return _ProfileTaskPace(machine, seconds, share * model.tiles_read(), block.size)

    def sending_seconds(self, tile: AnyTile) -> float:
        return self._egress.seconds_for(tile_bytes(tile))

    def taking_seconds(self, tile: AnyTile, parts: int = 1) -> float:
        return self._ingress.seconds_for(parts * tile_bytes(tile))


class _ProfileTaskPace(TaskPace):
    """The arithmetic is spread over the reads, so that they come when they would."""

    def __init__(self, machine: Machine, seconds: float, reads: float, writes: int) -> None:
        self._machine, self._seconds = machine, seconds
        self._reads, self._writes = max(reads, 1), writes
        self._read = self._written = 0
        # The first fetches are under way during the task's overhead.
        self._due, self._share_done = time.monotonic() + machine.task_seconds, 0.0

    def reading(self, promise: Promise, parts: int, remote_parts: int) -> Promise:
        machine = self._machine

        def paced() -> AnyTile:
            asked = time.monotonic()
            tile = promise()
            self._due += max(time.monotonic() - max(asked, self._due), 0)
            self._read += 1
            per_byte = parts / machine.store_bytes_per_second
            per_byte += remote_parts / machine.network_bytes_per_second
            seconds = machine.slots * per_byte * tile_bytes(tile) + parts * machine.tile_seconds
            self._spend(seconds, min(self._read / self._reads, 1))
            return tile

        return paced

    def writing(self) -> None:
        self._written += 1
        self._spend(0, self._written / self._writes)
        if self._written == self._writes:
            time.sleep(max(self._due - time.monotonic(), 0))

    def _spend(self, seconds: float, share_done: float = 0) -> None:
        self._due += seconds + self._seconds * max(share_done - self._share_done, 0)
        self._share_done = max(share_done, self._share_done)
        if (ahead := self._due - time.monotonic()) > SHORTEST_SLEEP_SECONDS:
            time.sleep(ahead)
