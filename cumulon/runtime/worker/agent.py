"""A node's part in its runs: it carries out commands."""

import math
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from cumulon.plans.physical.evaluation import one_ahead
from cumulon.runtime.durable import pack
from cumulon.runtime.durable.outage import is_outage
from cumulon.runtime.durable.store import DurableStore
from cumulon.runtime.persisted import Persisted
from cumulon.runtime.protocol import (
    Assemble,
    Batch,
    Collect,
    Command,
    Compute,
    Delivered,
    Failed,
    Finished,
    FreeTiles,
    Halt,
    Interrupted,
    JobBlock,
    KeepSpare,
    ListTiles,
    Load,
    LoadPersisted,
    Outcome,
    Parse,
    PersistedInput,
    ReadCondition,
    ReplicationTargets,
    Restore,
    Sync,
    Write,
)
from cumulon.runtime.routes import HERE, TileRead
from cumulon.runtime.worker.batches.batch_run import BatchRun
from cumulon.runtime.worker.compute_task import ComputeTask, start_read
from cumulon.runtime.worker.disk_threads import DiskThreads
from cumulon.runtime.worker.mail.inbox import Wait
from cumulon.runtime.worker.persisted_inputs import load_persisted
from cumulon.runtime.worker.run_tiles import (
    MAX_UNCONFIRMED_COPIES,
    Peers,
    RunTiles,
    TileUnavailable,
)
from cumulon.runtime.worker.shuffle import assemble_tiles, parse_on_node
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.errors import CumulonError, RunError
from cumulon.tiles.formats.streaming import TileStream
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.grid import Grid, Tiling
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.spare_copies import SpareCopy
from cumulon.tiles.store.tile_store import WHOLE, Held, TileKey, TileMemory


class NodeAgent:
    """Safe to call from several threads."""

    def __init__(
        self,
        address: str,
        peers: Peers,
        memory: TileMemory | None = None,
        disk: DiskThreads | None = None,
    ) -> None:
        self.address = address
        self.runs: dict[str, RunTiles] = {}
        self._peers, self._memory, self._disk = peers, memory or TileMemory(), disk
        self._ended: set[str] = set()
        self._lock = threading.Lock()

    def tiles_of(self, run: str, working_bytes: float = 0) -> RunTiles:
        """With `working_bytes`, tiles leave so much memory to the run's tasks until it ends."""
        with self._lock:
            if run in self._ended:
                raise TileUnavailable("the run has ended")
            if working_bytes:
                self._memory.reserve(run, working_bytes)
            if run not in self.runs:
                self.runs[run] = RunTiles(self.address, run, self._peers, self._memory, self._disk)
            return self.runs[run]

    def perform(self, run: str, command: Command, uploads: Sequence[AnyTile] = ()) -> Outcome:
        """Never raises: the coordinator decides what follows a failure."""
        steps = self.steps(run, command, uploads)
        while isinstance(step := next(steps), Wait):
            step.block()
        return step

    def steps(
        self, run: str, command: Command, uploads: Sequence[AnyTile] = ()
    ) -> Iterator[Wait | Outcome]:
        """`perform`, with each wait for peers left to the caller. The outcome comes last."""
        yield (yield from self._outcome(run, command, uploads))

    def _outcome(
        self, run: str, command: Command, uploads: Sequence[AnyTile]
    ) -> Generator[Wait, None, Outcome]:
        tiles, work = None, command.work
        try:
            tiles = self.tiles_of(run, command.working_bytes)
            if not isinstance(work, Load | LoadPersisted | Halt) and not (
                isinstance(work, Sync) and work.store
            ):
                tiles.targets = command.targets
            if command.drop:
                tiles.store.drop(command.drop)
            self._memory.spill_excess()
            with np.errstate(all="ignore"), tiles.meter.counting():
                if isinstance(work, Batch):
                    outcome = yield from self._run_batch(tiles, work, command)
                else:
                    outcome = self._work(tiles, command, uploads)
            tiles.confirm_copies()
        except TileUnavailable as error:
            outcome = Interrupted(command.attempt, str(error))
        except CumulonError as error:
            return Failed(command.attempt, error, is_outage(error))
        except Exception as error:
            cause = f"a task failed on {self.address}: {type(error).__name__}: {error}"
            return Failed(command.attempt, RunError(cause))
        if tiles is None or isinstance(work, Halt):
            return outcome
        return replace(
            outcome, crossed_bytes=tiles.take_crossed_bytes(), traffic=tiles.meter.take()
        )

    def answer(self, run: str, command: Command) -> list[Outcome | Delivered]:
        """Carry out any command, `Collect` included, for a driver in the same process."""
        if not isinstance(command.work, Collect):
            return [self.perform(run, command)]
        try:
            tiles = self.tiles_of(run)
            parts = [Delivered(k, 0, tiles.obtain(k, HERE).result()) for k in command.work.keys]
        except TileUnavailable as error:
            return [Interrupted(command.attempt, str(error))]
        return [*parts, Finished(command.attempt)]

    def release(self, run: str, keep: int | None = None) -> None:
        """Free a run's tiles, except the instance `keep`. Its tasks stop at their next read."""
        with self._lock:
            tiles = self.runs.get(run)
            self._memory.reserve(run, 0)
            if keep is None:
                self._ended.add(run)
                self.runs.pop(run, None)
                self._memory.spares.free(run)
        if tiles:
            tiles.has_ended = keep is None
            tiles.inbox.close(math.inf)
            tiles.store.drop({key.matrix for key in tiles.store.tile_keys()} - {keep})

    def _work(
        self, tiles: RunTiles, command: Command, uploads: Sequence[AnyTile]
    ) -> Finished | Interrupted:
        finished, targets = partial(Finished, command.attempt), command.targets
        match command.work:
            case Parse():
                return finished(parsed=parse_on_node(self.address, tiles, command.work))
            case Assemble():
                return finished(repeats=assemble_tiles(tiles, command.work, targets))
            case Load():
                self._load(tiles, command.work, uploads, targets)
            case LoadPersisted(inputs):
                return finished(spares=self._load_persisted(tiles, inputs, targets))
            case KeepSpare(instance, grid):
                tiles.store.spares[instance] = self._spare_copy(tiles.run, grid)
                tiles.store.drop([instance])
            case Halt(batch):
                tiles.inbox.close(batch)
            case Compute(tiling, piece):
                started, task = (
                    time.perf_counter(),
                    self._compute_task(tiles, tiling, piece, targets),
                )
                sent_bytes, waited = task.run(self.address), task.waited_seconds
                busy = time.perf_counter() - started - waited
                return finished(sent_bytes=sent_bytes, busy_seconds=busy, waited_seconds=waited)
            case Restore(wanted, store):
                content = wanted.content if store.is_relayed else store.read_pack(wanted.name)
                if (found := pack.decode(wanted.name, content or b"")) is None:
                    return Interrupted(
                        command.attempt, "a pack is lost", lost_pack=wanted._replace(content=None)
                    )
                for key in (TileKey(wanted.instance, *at) for at in wanted.tiles.tolist()):
                    tiles.put(key, found[key], targets)
            case Sync(store=object_store) as sync:
                durable: DurableStore = object_store or tiles.node_store(targets)
                return finished(pack=durable.put_all(self._tiles_to_sync(tiles, sync)))
            case ReadCondition(read):
                return finished(verdict=bool(start_read(tiles, read)()[0, 0]))
            case Write(sink, number, region, dtype, overlaps):
                coming = one_ahead((at, start_read(tiles, read)) for at, read in overlaps)
                block = assemble(region, dtype, ((at, promise()) for at, promise in coming))
                if sink is None:
                    return finished(block=block)
                sink.write(number, block)
            case FreeTiles(keys):
                tiles.store.remove(keys)
            case ListTiles(verify, last_batch, instance_count):
                tiles.inbox.close(last_batch)
                if instance_count is not None:
                    held = {key.matrix for key in tiles.store.tile_keys()}
                    tiles.store.drop(each for each in held if each >= instance_count)
                # An interrupted task may have left fetches under way.
                tiles.await_arrivals()
                return finished(held=tiles.store.held(verify))
        return finished()

    def _run_batch(
        self, tiles: RunTiles, batch: Batch, command: Command
    ) -> Generator[Wait, None, Finished | Interrupted]:
        def compute(piece: JobBlock) -> None:
            task = self._compute_task(tiles, batch.plan.tiling, piece, ReplicationTargets())
            task.run(self.address)

        run = BatchRun(self.address, tiles, batch, compute)
        try:
            yield from run.steps(command.targets)
        except TileUnavailable as error:
            return Interrupted(command.attempt, str(error), batch=run.report())
        return Finished(command.attempt, batch=run.report())

    def _compute_task(
        self, tiles: RunTiles, tiling: Tiling, piece: JobBlock, targets: ReplicationTargets
    ) -> ComputeTask:
        return ComputeTask(tiles, tiling, piece, targets)

    def _tiles_to_sync(self, tiles: RunTiles, sync: Sync) -> Iterator[tuple[TileKey, AnyTile]]:
        started = ((key, start_read(tiles, read)) for key, read in sync.reads.items())
        for key, promise in one_ahead(started):
            yield key, (tile := promise())
            if sync.store is None:
                tiles.confirm_copies(MAX_UNCONFIRMED_COPIES)
                self._after_sync(tile, sync.reads[key])

    def _after_sync(self, tile: AnyTile, read: TileRead) -> None:
        """A hook for `PacedAgent`."""

    def _load(
        self, tiles: RunTiles, load: Load, uploads: Sequence[AnyTile], targets: ReplicationTargets
    ) -> None:
        if (source := load.source) is None:
            for key, tile in zip(load.keys, uploads, strict=True):
                tiles.put(key, tile, targets)
            return
        regions = [load.grid.region(key.row, key.column) for key in load.keys]
        if isinstance(source, WatchedSource) and source.rereads_cheaply and not targets.mirror:
            # Such a file serves as its own spill, and one too large to hold is read on demand.
            fits = math.prod(source.shape) * source.dtype.itemsize < self._memory.memory_bytes
            for key, region in zip(load.keys, regions, strict=True):
                read = partial(source.read, region)
                tiles.store.put(key, read() if fits else None, read)
        else:
            with closing(TileStream(source, regions, load.read_ahead_bytes)) as stream:
                for number, key in enumerate(load.keys):
                    tiles.require_running()
                    if targets.mirror or not isinstance(source, WatchedSource):
                        tiles.put(key, stream.take(number), targets)
                    else:
                        read = partial(source.read, regions[number])
                        tiles.store.put(key, stream.take(number), read_source=read)

    def _load_persisted(
        self, tiles: RunTiles, inputs: list[PersistedInput], targets: ReplicationTargets
    ) -> Held:
        spares = {}
        for wanted in inputs:
            source = wanted.source
            assert isinstance(source, Persisted)
            tiles.store.spares[wanted.instance] = copy = self._spare_copy(source.run, wanted.grid)
            load_persisted(tiles, self.tiles_of(source.run), wanted, targets)
            if indices := list(copy.tiles):
                spares[wanted.instance] = np.insert(np.array(indices, np.int32), 0, WHOLE, axis=1)
        return spares

    def _spare_copy(self, run: str, grid: Grid) -> SpareCopy:
        with self._lock:
            return (
                SpareCopy(is_freed=True)
                if run in self._ended
                else self._memory.spares.open(run, grid)
            )
