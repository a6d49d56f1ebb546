"""The parts that live inside Dask's scheduler and workers.

All use of Dask's private API is here: `handlers`, `stream_handlers`, `rpc`, `worker_send` and a
future's `_state`.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker
from distributed.protocol.serialize import to_serialize
from threadpoolctl import threadpool_limits

from cumulon.runtime.agent import NodeAgent, TileUnavailable
from cumulon.runtime.messages import Command, Delivered, Outcome, Route
from cumulon.tiles.sparse import AnyTile, tile_bytes
from cumulon.tiles.store import TileKey

NAME = "cumulon"
LOSS_TOPIC = "cumulon-node-lost"
STRIP_BYTES = 8 * 2**20
"""Outputs travel in strips, whose buffers the driver reuses; whole tiles need fresh pages."""
_PEER_NEWS = "cumulon-peer-news"


class MembershipPlugin(SchedulerPlugin):
    """Tells drivers and workers who has gone. A call to a dead peer would take 30 s to fail."""

    name = NAME
    idempotent = True

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        # A new worker may get the port of a dead one.
        self._tell_workers(scheduler, worker, alive=True)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        scheduler.log_event(LOSS_TOPIC, worker)
        self._tell_workers(scheduler, worker, alive=False)

    def _tell_workers(self, scheduler: Scheduler, peer: str, alive: bool) -> None:
        for address in set(scheduler.workers) - {peer}:
            scheduler.worker_send(address, {"op": _PEER_NEWS, "peer": peer, "alive": alive})


class NodePlugin(WorkerPlugin):
    """Gives a worker its agent, and carries tiles between agents."""

    name = NAME
    idempotent = True

    def __init__(self, store_bytes: float) -> None:
        self._store_bytes = store_bytes

    def setup(self, worker: Worker) -> None:
        threadpool_limits(1, "blas")
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._dead: set[str] = set()
        self._calls: defaultdict[str, set[asyncio.Future[Any]]] = defaultdict(set)
        self.agent = NodeAgent(worker.address, self._fetch, self._store_bytes)
        worker.handlers["cumulon_tile"] = self._serve
        worker.handlers["cumulon_strip"] = self._serve_strip
        worker.handlers["cumulon_outcome"] = self._serve_outcome
        worker.stream_handlers[_PEER_NEWS] = self._hear

    def _hear(self, peer: str, alive: bool) -> None:
        if alive:
            self._dead.discard(peer)
        else:
            self._dead.add(peer)
            for call in self._calls[peer]:
                call.cancel()

    async def _serve(self, run: str, key: list[int], upstream: str | None) -> dict[str, Any]:
        try:
            getting = self.agent.obtain(run, TileKey(*key), Route(self.agent.address, upstream))
            return {"tile": to_serialize(await asyncio.wrap_future(getting))}
        except TileUnavailable as error:
            return {"missing": str(error)}

    def _serve_strip(self, run: str, key: list[int], first_row: int) -> dict[str, Any]:
        tile = self.agent.obtain(run, TileKey(*key), Route(None, None)).result()
        end = first_row + max(1, tile.shape[0] * STRIP_BYTES // max(tile_bytes(tile), 1))
        return {"rows": to_serialize(tile[first_row:end]), "more": end < tile.shape[0]}

    def _serve_outcome(self, key: str) -> dict[str, Any]:
        return {"outcome": to_serialize(self._worker.data[key])}

    def _fetch(self, peer: str, run: str, key: TileKey, upstream: str | None) -> Future[AnyTile]:
        return asyncio.run_coroutine_threadsafe(self._ask(peer, run, key, upstream), self._loop)

    async def _ask(self, peer: str, run: str, key: TileKey, upstream: str | None) -> AnyTile:
        if peer in self._dead:
            raise TileUnavailable(f"{peer} is gone")
        asking = self._worker.rpc(peer).cumulon_tile(run=run, key=list(key), upstream=upstream)
        call = asyncio.ensure_future(asking)
        self._calls[peer].add(call)
        try:
            answer = await call
        except (OSError, asyncio.CancelledError) as error:
            raise TileUnavailable(f"{peer} did not answer: {error!r}") from None
        finally:
            self._calls[peer].discard(call)
        if "missing" in answer:
            raise TileUnavailable(answer["missing"])
        tile: AnyTile = answer["tile"]
        return tile


async def strips(client: Client, node: str, run: str, key: TileKey) -> AsyncIterator[Delivered]:
    """Pull an output tile straight from a node."""
    first_row, more = 0, True
    while more:
        answer = await client.rpc(node).cumulon_strip(run=run, key=list(key), first_row=first_row)
        yield Delivered(key, first_row, answer["rows"])
        first_row, more = first_row + answer["rows"].shape[0], answer["more"]


async def outcome_of(client: Client, node: str, task: Any) -> Outcome:
    """Wait for a task, and ask its node for the result.

    Dask's own gather is shared by all tasks that end together. Cancelling it for a dead node's task
    would cancel it for the others too, and their outcomes would never come.
    """
    await task._state.wait()
    if task.status != "finished":
        raise TileUnavailable(f"its task ended as {task.status}: {task._state.exception!r}")
    outcome: Outcome = (await client.rpc(node).cumulon_outcome(key=task.key))["outcome"]
    return outcome


def agent_of(worker: Worker) -> NodeAgent:
    plugin = worker.plugins[NAME]
    assert isinstance(plugin, NodePlugin)
    return plugin.agent


def perform(run: str, command: Command, uploads: Sequence[AnyTile]) -> Outcome:
    """The one function that runs as a Dask task."""
    return agent_of(get_worker()).perform(run, command, uploads)


def release(run: str, keep: int | None, dask_worker: Worker) -> None:
    agent_of(dask_worker).release(run, keep)
