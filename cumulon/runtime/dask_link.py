"""The driver's side of a Dask cluster: commands become Dask tasks, and losses become events."""

import asyncio
import dataclasses
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client

from cumulon.runtime import dask_plugins
from cumulon.runtime.cluster import ClusterNode
from cumulon.runtime.messages import (
    Collect,
    Command,
    Delivered,
    Event,
    Finished,
    Interrupted,
    Load,
    NodeLost,
    Outcome,
)
from cumulon.tiles.errors import RunError
from cumulon.tiles.sparse import AnyTile

HEALTH_CHECK_SECONDS = 1.0
RELEASE_SECONDS = 10.0

Inbox = SimpleQueue[Event | Delivered]


class DaskLink:
    def __init__(self, client: Client, store_bytes: float) -> None:
        self.client = client
        self._loop = client.sync(_running_loop)
        self.lost: set[str] = set()
        self._listeners: set[Inbox] = set()
        self._calls: dict[Future[Any], str] = {}
        self._lock = threading.RLock()
        client.subscribe_topic(dask_plugins.LOSS_TOPIC, lambda event: self._lose(event[1]))
        client.register_plugin(dask_plugins.MembershipPlugin())
        client.register_plugin(dask_plugins.NodePlugin(store_bytes))

    def check_scheduler(self) -> None:
        if self.client.status != "running":
            raise RunError("the scheduler is gone, so the run cannot go on")

    def listen(self, events: Inbox, nodes: Iterable[ClusterNode]) -> list[ClusterNode]:
        """Return the nodes still alive, and put every later loss in `events`."""
        with self._lock:
            self._listeners.add(events)
            return [node for node in nodes if node.address not in self.lost]

    def stop_listening(self, events: Inbox) -> None:
        with self._lock:
            self._listeners.discard(events)

    def call(self, address: str, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Run on the client's loop, unless the node goes first: Dask would wait for ever."""
        call = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        with self._lock:
            self._calls[call] = address
            call.add_done_callback(self._forget)
            if address in self.lost:
                call.cancel()
        return call

    def release(self, addresses: Iterable[str], run: str, keep: int | None) -> None:
        async def tell(address: str) -> None:
            await self.client.run(dask_plugins.release, run, keep, workers=[address])

        if self.client.status == "running":
            calls = [self.call(address, tell(address)) for address in addresses]
            settled = threading.Semaphore(0)
            for call in calls:
                call.add_done_callback(lambda _: settled.release())
            all(settled.acquire(timeout=RELEASE_SECONDS) for _ in calls)

    def _forget(self, call: Future[Any]) -> None:
        with self._lock:
            del self._calls[call]

    def _lose(self, address: str) -> None:
        with self._lock:
            self.lost.add(address)
            for events in self._listeners:
                events.put(NodeLost(address))
            for call in [call for call, node in self._calls.items() if node == address]:
                call.cancel()


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


class DaskSession:
    def __init__(self, link: DaskLink, nodes: Iterable[ClusterNode], run: str) -> None:
        link.check_scheduler()
        self._link, self._run = link, run
        self._events: Inbox = SimpleQueue()
        self._calls: set[Future[Any]] = set()
        self.nodes = link.listen(self._events, nodes)

    def send(self, command: Command) -> None:
        self._link.check_scheduler()
        work, uploads = command.work, []
        if isinstance(work, Load) and work.source and work.source.on_driver:
            uploads = [work.source.read(work.grid.region(k.row, k.column)) for k in work.keys]
            command = dataclasses.replace(command, work=dataclasses.replace(work, source=None))
        call = self._link.call(command.node, self._perform(command, uploads))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    def next_event(self) -> Event | Delivered:
        while True:
            try:
                return self._events.get(timeout=HEALTH_CHECK_SECONDS)
            except Empty:
                self._link.check_scheduler()

    def close(self) -> None:
        self._link.stop_listening(self._events)
        for call in self._calls.copy():
            call.cancel()

    async def _perform(self, command: Command, uploads: list[AnyTile]) -> None:
        try:
            if isinstance(command.work, Collect):
                for key in command.work.keys:
                    async for strip in dask_plugins.strips(
                        self._link.client, command.node, self._run, key
                    ):
                        self._events.put(strip)
                self._events.put(Finished(command.attempt))
            else:
                self._events.put(await self._run_as_task(command, uploads))
        except (Exception, asyncio.CancelledError) as error:
            # Whatever happens, the coordinator hears of it. It ignores word from a lost node.
            self._events.put(Interrupted(command.attempt, f"{command.node}: {error!r}"))

    async def _run_as_task(self, command: Command, uploads: list[AnyTile]) -> Outcome:
        client, node = self._link.client, [command.node]
        key = f"{type(command.work).__name__.lower()}-{self._run}-{command.attempt}"
        sent = await client.scatter(uploads, workers=node, hash=False) if uploads else []
        task = client.submit(
            dask_plugins.perform, self._run, command, sent, key=key, workers=node, pure=False
        )
        return await dask_plugins.outcome_of(client, command.node, task)
