"""The parts that live inside Dask's scheduler and workers, and the calls that reach them.

All use of Dask's private API is here: `handlers`, `stream_handlers`, `rpc`, `worker_send`,
`last_seen` and `remove_worker`.
"""

import asyncio
import pickle
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from distributed import Client, Scheduler, SchedulerPlugin, Worker, WorkerPlugin
from distributed.protocol.serialize import to_serialize
from threadpoolctl import threadpool_limits

from cumulon.plans.machine import Machine
from cumulon.runtime.agent import NodeAgent
from cumulon.runtime.holding import TileUnavailable
from cumulon.runtime.messages import Command, Delivered, Outcome, Survey, Write
from cumulon.runtime.pacing import ProfilePace
from cumulon.runtime.routes import HERE, Route
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.sparse import AnyTile, tile_bytes
from cumulon.tiles.store import TileKey

NAME = "cumulon"
LOSS_TOPIC = "cumulon-node-lost"
STRIP_BYTES = 8 * 2**20
"""Outputs travel in strips, whose buffers the driver reuses; whole tiles need fresh pages."""
WATCH_SECONDS = 0.25
_PEER_NEWS = "cumulon-peer-news"
_SPACER = np.zeros(1)


class MembershipPlugin(SchedulerPlugin):
    """Gives up frozen workers, and tells drivers and workers who has gone. Dask would take five
    minutes for the one, and a call to a dead peer 30 s to fail."""

    name = NAME
    idempotent = True

    def __init__(self, frozen_seconds: float) -> None:
        self._frozen_seconds = frozen_seconds

    async def start(self, scheduler: Scheduler) -> None:
        self._watching = asyncio.ensure_future(self._watch(scheduler))

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        # A new worker may get the port of a dead one.
        self._tell_workers(scheduler, worker, alive=True)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        scheduler.log_event(LOSS_TOPIC, worker)
        self._tell_workers(scheduler, worker, alive=False)

    def _tell_workers(self, scheduler: Scheduler, peer: str, alive: bool) -> None:
        for address in set(scheduler.workers) - {peer}:
            scheduler.worker_send(address, {"op": _PEER_NEWS, "peer": peer, "alive": alive})

    async def _watch(self, scheduler: Scheduler) -> None:
        """Counts its own rounds, so that a pause of the whole computer is held against nobody."""
        silences: dict[str, tuple[float, int]] = {}
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            earlier, silences = silences, {}
            for address, worker in list(scheduler.workers.items()):
                seen, rounds = earlier.get(address, (0, 0))
                silences[address] = worker.last_seen, (rounds + 1) * (seen == worker.last_seen)
                if silences[address][1] * WATCH_SECONDS >= self._frozen_seconds:
                    await scheduler.remove_worker(address, stimulus_id=f"frozen-{time.time()}")


class NodePlugin(WorkerPlugin):
    """Gives a worker its agent, and carries commands and tiles to it."""

    name = NAME
    idempotent = True

    def __init__(self, store_bytes: float, pace: Machine | None) -> None:
        self._store_bytes, self._pace = store_bytes, pace

    def setup(self, worker: Worker) -> None:
        threadpool_limits(1, "blas")
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._dead: set[str] = set()
        self._calls: defaultdict[str, set[asyncio.Future[Any]]] = defaultdict(set)
        self._in_strips: dict[tuple[str, TileKey], AnyTile] = {}
        self._writes: dict[asyncio.Future[Outcome], str] = {}
        self.agent = NodeAgent(
            worker.address, self, self._store_bytes, ProfilePace(self._pace) if self._pace else None
        )
        self._is_primary = str(worker.name).startswith("primary")
        worker.handlers["cumulon_perform"] = self._perform
        worker.handlers["cumulon_tile"] = self._serve
        worker.handlers["cumulon_copy"] = self._take_copy
        worker.handlers["cumulon_strip"] = self._serve_strip
        worker.handlers["cumulon_release"] = self._release
        worker.stream_handlers[_PEER_NEWS] = self._hear

    def fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> Future[AnyTile]:
        asking = self._ask(
            peer,
            "cumulon_tile",
            run=run,
            key=list(key),
            upstream=upstream,
            for_primary=self._is_primary,
        )
        return asyncio.run_coroutine_threadsafe(asking, self._loop)

    def push(
        self, peer: str, run: str, key: TileKey, tile: AnyTile, is_first: bool
    ) -> Future[None]:
        asking = self._ask(
            peer, "cumulon_copy", run=run, key=list(key), is_first=is_first, **_parcel(tile)
        )
        return asyncio.run_coroutine_threadsafe(asking, self._loop)

    def _hear(self, peer: str, alive: bool) -> None:
        if alive:
            self._dead.discard(peer)
        else:
            self._dead.add(peer)
            for call in self._calls[peer]:
                call.cancel()

    async def _perform(self, run: str, pickled: bytes, uploads: Sequence[AnyTile]) -> bytes:
        command: Command = pickle.loads(pickled)
        # A survey must not wait behind a straggler.
        slots = None if isinstance(command.work, Survey) else self._worker.executor
        work = self._loop.run_in_executor(slots, self.agent.perform, run, command, uploads)
        if isinstance(command.work, Write):
            self._writes[work] = run
            work.add_done_callback(self._writes.pop)
        return pickle.dumps(await asyncio.shield(work))

    async def _serve(
        self, run: str, key: list[int], upstream: str | None, for_primary: bool
    ) -> dict[str, Any]:
        try:
            route = Route(self.agent.address, upstream)
            getting = self.agent.holding(run).obtain(TileKey(*key), route)
            tile = await asyncio.wrap_future(getting)
            if self._pace and self._is_primary and not for_primary:
                await asyncio.sleep(self.agent.pace.sending_seconds(tile))
            return _parcel(tile)
        except TileUnavailable as error:
            return {"missing": str(error)}
        except CumulonError as error:
            return {"failure": pickle.dumps(error)}

    async def _take_copy(
        self, run: str, key: list[int], is_first: bool, spacer: Any, tile: AnyTile
    ) -> dict[str, Any]:
        try:
            self.agent.holding(run).receive(TileKey(*key), tile, is_first)
        except TileUnavailable as error:
            return {"missing": str(error)}
        except CumulonError as error:
            return {"failure": pickle.dumps(error)}
        if self._pace and is_first:
            await asyncio.sleep(self.agent.pace.taking_seconds(tile))
        return {}

    def _serve_strip(self, run: str, key: list[int], first_row: int) -> dict[str, Any]:
        # It may come from disk, which once is enough.
        name = run, TileKey(*key)
        if (tile := self._in_strips.pop(name, None)) is None:
            tile = self.agent.holding(run).obtain(name[1], HERE).result()
        end = first_row + max(1, tile.shape[0] * STRIP_BYTES // max(tile_bytes(tile), 1))
        if end < tile.shape[0]:
            self._in_strips[name] = tile
        return {"rows": to_serialize(tile[first_row:end]), "more": end < tile.shape[0]}

    async def _release(self, run: str, keep: int | None) -> None:
        self._in_strips = {name: t for name, t in self._in_strips.items() if name[0] != run}
        self.agent.release(run, keep)
        # The driver is about to remove its drafts, which nothing may then write to.
        await asyncio.gather(*(work for work, name in self._writes.items() if name == run))

    async def _ask(self, peer: str, handler: str, **arguments: Any) -> Any:
        if peer in self._dead:
            raise TileUnavailable(f"{peer} is gone")
        call = asyncio.ensure_future(getattr(self._worker.rpc(peer), handler)(**arguments))
        self._calls[peer].add(call)
        try:
            answer = await call
        except (OSError, asyncio.CancelledError) as error:
            raise TileUnavailable(f"{peer} did not answer: {error!r}") from None
        finally:
            self._calls[peer].discard(call)
        if "missing" in answer:
            raise TileUnavailable(answer["missing"])
        if "failure" in answer:
            raise pickle.loads(answer["failure"])
        return answer.get("tile")


def _parcel(tile: AnyTile) -> dict[str, Any]:
    """Dask reads a message's first array in behind its header, unaligned, so that it would have to
    be copied. Later arrays get buffers of their own."""
    return {"spacer": to_serialize(_SPACER), "tile": to_serialize(tile)}


async def perform(client: Client, run: str, command: Command, uploads: list[AnyTile]) -> Outcome:
    """A call straight to the worker is much quicker than a Dask task. Nor can the scheduler
    then blame a task for the nodes that die under it."""
    answer = await client.rpc(command.node).cumulon_perform(
        run=run, pickled=pickle.dumps(command), uploads=list(map(to_serialize, uploads))
    )
    outcome: Outcome = pickle.loads(answer)
    return outcome


async def strips(client: Client, node: str, run: str, key: TileKey) -> AsyncIterator[Delivered]:
    """Pull an output tile straight from a node."""
    first_row, more = 0, True
    while more:
        answer = await client.rpc(node).cumulon_strip(run=run, key=list(key), first_row=first_row)
        yield Delivered(key, first_row, answer["rows"])
        first_row, more = first_row + answer["rows"].shape[0], answer["more"]


async def release(client: Client, node: str, run: str, keep: int | None) -> None:
    await client.rpc(node).cumulon_release(run=run, keep=keep)


def agent_of(worker: Worker) -> NodeAgent:
    plugin = worker.plugins[NAME]
    assert isinstance(plugin, NodePlugin)
    return plugin.agent
