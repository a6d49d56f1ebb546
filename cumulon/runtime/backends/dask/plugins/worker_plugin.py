"""The plugin inside a Dask worker: it holds the agent, and carries commands and tiles to it.

Its handlers run on the worker's event loop, so whatever needs the disk goes to `DiskThreads`.
"""

import asyncio
import os
import pickle
import shutil
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any

import dask
from distributed import Status, Worker, WorkerPlugin
from distributed.comm.core import Comm
from distributed.protocol.serialize import to_serialize

from cumulon.plans.resources import Role
from cumulon.runtime import host
from cumulon.runtime.backends.dask.plugins.messages import (
    LOAD_METRIC,
    NAME,
    PEER_EVENT,
    TENANT_EVENT,
    TenantConfig,
)
from cumulon.runtime.backends.dask.plugins.preemption import CLOSING_SECONDS, PreemptionHandler
from cumulon.runtime.backends.dask.transport.frames import read_mail
from cumulon.runtime.backends.dask.transport.loans import Lender
from cumulon.runtime.backends.dask.transport.parcels import parcel
from cumulon.runtime.backends.dask.transport.peers import DaskPeers
from cumulon.runtime.backends.dask.transport.worker_client import STRIP_BYTES
from cumulon.runtime.protocol import (
    Batch,
    ClusterNode,
    Command,
    Halt,
    ListTiles,
    NodeInfo,
    Outcome,
    Sync,
    Write,
)
from cumulon.runtime.recovery.bursts import BURST_LEVEL
from cumulon.runtime.routes import HERE, Route
from cumulon.runtime.worker.agent import NodeAgent
from cumulon.runtime.worker.arithmetic import describe_arithmetic, processor_name
from cumulon.runtime.worker.disk_threads import DiskThreads
from cumulon.runtime.worker.load_meter import LoadMeter
from cumulon.runtime.worker.pacing import PacedAgent
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.io.traffic import TrafficMeter
from cumulon.tiles.kernels.blas_threads import one_blas_thread
from cumulon.tiles.sparse import AnyTile, rows_of, tile_bytes
from cumulon.tiles.store.tile_store import TileKey, TileMemory

LOAD_SECONDS = 1.0
URGENT_THREADS = 16
MAX_BATCHES = 2**10
"""Threads start only when needed, one for each run."""


async def install(terms: TenantConfig, role: Role, dask_worker: Worker) -> NodeInfo:
    """A registered plugin would also reach workers without cumulon, and stop them starting."""
    worker, slots = dask_worker, dask_worker.state.nthreads
    limit_bytes = worker.memory_manager.memory_limit
    machine = terms.machine or host.worker_machine(slots, limit_bytes, _usable_share(worker))
    if NAME not in worker.plugins:
        memory = TileMemory(machine.tile_memory_bytes, worker.local_directory)
        await worker.plugin_add(CumulonWorkerPlugin(terms, role, memory), NAME, catch_errors=False)
    plugin = worker.plugins[NAME]
    assert isinstance(plugin, CumulonWorkerPlugin)
    plugin.welcome(terms)
    hardware = processor_name(), describe_arithmetic()
    node = ClusterNode(worker.address, role, slots, os.getpid(), *hardware)
    disk_bytes = shutil.disk_usage(worker.local_directory).free
    sizes = machine.memory_bytes, disk_bytes, machine.system_bytes
    return NodeInfo(node, str(worker.name), socket.gethostname(), *sizes)


def _usable_share(worker: Worker) -> float:
    """Of its memory limit, before Dask pauses the worker or its nanny ends it."""
    ended_at = worker.nanny and dask.config.get("distributed.worker.memory.terminate")
    return float(min(worker.memory_manager.memory_pause_fraction or 1, ended_at or 1))


class CumulonWorkerPlugin(WorkerPlugin):
    """All tenants share it. The first one's terms set its memory for tiles."""

    def __init__(self, terms: TenantConfig, role: Role, memory: TileMemory) -> None:
        self._pace, self._is_primary, self._memory = terms.pace, role == "primary", memory
        self._tenants: dict[str, TenantConfig] = {}
        self._strip_cache: dict[tuple[str, TileKey], AnyTile] = {}
        self._lender = Lender()
        self._writes: dict[asyncio.Future[Outcome], str] = {}
        self._metering: asyncio.Task[None] | None = None
        self._handlers: dict[str, Callable[..., Any]] = {
            "cumulon_perform": self._perform,
            "cumulon_tile": self._serve,
            "cumulon_copy": self._take_copy,
            "cumulon_link": self._take_link,
            "cumulon_strip": self._serve_strip,
            "cumulon_hand_back": self._lender.take_back,
            "cumulon_release": self._release,
            "cumulon_check": self._check,
        }

    def setup(self, worker: Worker) -> None:
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._blas = ExitStack()
        self._blas.enter_context(one_blas_thread())
        self._preemption = PreemptionHandler(worker)
        self._peers = peers = DaskPeers(worker, self._is_primary)
        self._disk = DiskThreads()
        self._urgent = ThreadPoolExecutor(URGENT_THREADS, "cumulon-urgent")
        self._batches = ThreadPoolExecutor(MAX_BATCHES, "cumulon-batches")
        parts = worker.address, peers, self._memory, self._disk
        # Each worker of a local cluster has a pace of its own.
        pace = getattr(worker, "pace", self._pace)
        self.agent = PacedAgent(*parts, pace) if pace else NodeAgent(*parts)
        worker.handlers.update(self._handlers)
        worker.stream_handlers.update(
            {PEER_EVENT: peers.on_news, TENANT_EVENT: self._on_tenant_news}
        )

    async def teardown(self, worker: Worker) -> None:
        # This is all that a worker hears of a SIGTERM to its nanny.
        if worker.status is Status.closing and self.agent.runs:
            await self._preemption.say(CLOSING_SECONDS)
        self._preemption.close()
        self._blas.close()
        self._urgent.shutdown(wait=False)
        self._batches.shutdown(wait=False)
        if self._metering:
            self._metering.cancel()
        worker.metrics.pop(LOAD_METRIC, None)
        if worker.status is not Status.closing:
            for name in self._handlers:
                del worker.handlers[name]
        # News may still be on its way, and a message with no handler would end the worker.
        worker.stream_handlers.update({PEER_EVENT: dict, TENANT_EVENT: dict})
        # Last, since a new plugin may set up its handlers while this one waits.
        await self._end_runs(list(self.agent.runs))
        await self._peers.link_pool.close()
        await self._disk.call(self._memory.close, self._memory.has_spilled)

    def welcome(self, terms: TenantConfig) -> None:
        self._tenants[terms.tenant] = terms
        self._poll_for_notices()
        if terms.watches_load and not self._metering:
            self._metering = asyncio.create_task(self._meter_load())

    def _poll_for_notices(self) -> None:
        sources = {terms.notices for terms in self._tenants.values() if terms.notices}
        self._preemption.poll(set() if self._is_primary else sources)

    async def _on_tenant_news(self, ended_runs: Sequence[str], gone: str = "") -> None:
        await self._end_runs(ended_runs)
        if self._tenants.pop(gone, None):
            self._poll_for_notices()
            if not self._tenants and self._worker.plugins.get(NAME) is self:
                await self._worker.plugin_remove(NAME)

    async def _end_runs(self, runs: Sequence[str], keep: int | None = None) -> None:
        self._strip_cache = {
            name: t for name, t in self._strip_cache.items() if name[0] not in runs
        }
        for run in runs:
            self._lender.end_run(run)
            await self._disk.call(partial(self.agent.release, run, keep), self._memory.has_spilled)
        await self._disk.drain()

    async def _meter_load(self) -> None:
        """The worker's heartbeats carry the last reading to the scheduler."""
        meter = LoadMeter(self._worker.state.nthreads, BURST_LEVEL)
        while True:
            await asyncio.sleep(LOAD_SECONDS)
            reading = await asyncio.to_thread(meter.read)
            self._worker.metrics[LOAD_METRIC] = lambda _, reading=reading: reading  # type: ignore[misc]

    async def _perform(self, run: str, pickled: bytes, uploads: Sequence[AnyTile]) -> bytes:
        command: Command = pickle.loads(pickled)
        work = command.work
        if command.is_sparse:
            # Tiles are unpickled on this thread, which can deadlock with an import by a task.
            import_module("scipy.sparse")
        # These must not wait behind a long task.
        is_urgent = isinstance(work, ListTiles | Halt) or (
            isinstance(work, Sync) and work.is_urgent
        )
        slots = self._urgent if is_urgent else self._worker.executor
        if isinstance(work, Batch):
            # In slots, the batches of two runs could each hold a node that the other waits for.
            slots = self._batches
        doing = self._loop.run_in_executor(slots, self.agent.perform, run, command, uploads)
        if isinstance(work, Write) or (isinstance(work, Sync) and work.store):
            self._writes[doing] = run
            doing.add_done_callback(self._writes.pop)
        return pickle.dumps(await asyncio.shield(doing))

    async def _check(self, pickled: bytes) -> tuple[bool, list[int]]:
        """Whether a check of the driver's passes here. It may need a package that is missing."""
        meter, has_passed = TrafficMeter(), False
        with meter.counting(), suppress(Exception):
            await asyncio.to_thread(lambda: pickle.loads(pickled)())
            has_passed = True
        return has_passed, list(meter.take())

    async def _serve(
        self, run: str, key: list[int], upstream: str | None, for_primary: bool, borrows: bool
    ) -> dict[str, Any]:
        try:
            getting = await self._obtain(run, TileKey(*key), Route(self.agent.address, upstream))
            tile = await asyncio.wrap_future(getting)
            if isinstance(self.agent, PacedAgent) and self._is_primary and not for_primary:
                await asyncio.sleep(self.agent.egress.reserve(tile))
            return (borrows and self._lender.lend(run, tile)) or parcel(tile)
        except TileUnavailable as error:
            return {"missing": str(error)}
        except CumulonError as error:
            return {"failure": pickle.dumps(error)}

    async def _take_copy(
        self, run: str, key: list[int], is_first: bool, spacer: Any, tile: AnyTile
    ) -> dict[str, Any]:
        try:
            tiles, copy = self.agent.tiles_of(run), (TileKey(*key), tile)
            receive = partial(tiles.receive, *copy, is_first)
            await self._disk.call(receive, tiles.receiving_uses_disk(*copy))
        except TileUnavailable as error:
            return {"missing": str(error)}
        except CumulonError as error:
            return {"failure": pickle.dumps(error)}
        if isinstance(self.agent, PacedAgent) and is_first:
            await asyncio.sleep(self.agent.ingress.reserve(tile))
        return {}

    async def _take_link(self, comm: Comm, run: str, batch: int, crosses: bool) -> dict[str, Any]:
        try:
            while sent := await read_mail(comm):
                tiles = self.agent.tiles_of(run)
                receive = partial(tiles.receive_in_batch, batch, sent, crosses)
                await self._disk.call(receive, not tiles.has_room_for(sent))
        except TileUnavailable:
            # The rest of the stream must not be taken for calls.
            comm.abort()
        except CumulonError as error:
            await comm.write({"failure": pickle.dumps(error)})
            await comm.close()
        return {}

    async def _serve_strip(
        self, run: str, key: list[int], first_row: int, borrows: bool
    ) -> dict[str, Any]:
        # The tile is cached between its strips, so that it is read from disk only once.
        name = run, TileKey(*key)
        if (tile := self._strip_cache.pop(name, None)) is None:
            tile = (await self._obtain(run, name[1], HERE)).result()
        if borrows and (loan := self._lender.lend(run, tile)):
            return loan
        end = first_row + max(1, tile.shape[0] * STRIP_BYTES // max(tile_bytes(tile), 1))
        if end < tile.shape[0] and run in self.agent.runs:
            self._strip_cache[name] = tile
        return {
            "rows": to_serialize(rows_of(tile, slice(first_row, end))),
            "more": end < tile.shape[0],
        }

    async def _obtain(self, run: str, key: TileKey, route: Route) -> Future[AnyTile]:
        tiles = self.agent.tiles_of(run)
        return await self._disk.call(partial(tiles.obtain, key, route), tiles.store.is_on_disk(key))

    async def _release(self, run: str, keep: int | None) -> None:
        await self._end_runs([run], keep)
        # The driver is about to remove its drafts and packs, which nothing may then write to.
        await asyncio.gather(*(work for work, name in self._writes.items() if name == run))
