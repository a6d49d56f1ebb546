"""The driver's side of a Dask cluster: commands become calls, and losses become events."""

import asyncio
import dataclasses
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client

from cumulon.plans.machine import Machine
from cumulon.runtime import dask_plugins
from cumulon.runtime.messages import (
    ClusterNode,
    Collect,
    Command,
    Delivered,
    Event,
    Finished,
    Interrupted,
    Load,
    NodeJoined,
    NodeLost,
    Tick,
)
from cumulon.tiles.errors import RunError
from cumulon.tiles.sparse import AnyTile

TICK_SECONDS = 0.25
LOSS_NEWS_SECONDS = 2.0
"""When a call breaks off, word that its node is gone is usually milliseconds away."""
RELEASE_SECONDS = 10.0

Inbox = SimpleQueue[Event | Delivered]


class DaskLink:
    def __init__(
        self, client: Client, store_bytes: float, frozen_seconds: float, pace: Machine | None
    ) -> None:
        self.client = client
        self._loop = client.sync(_running_loop)
        self.nodes: dict[str, ClusterNode] = {}
        self.on_loss: Callable[[ClusterNode], None] = lambda _: None
        self._listeners: set[Inbox] = set()
        self._calls: dict[Future[Any], str] = {}
        self._lock = threading.RLock()
        client.subscribe_topic(dask_plugins.LOSS_TOPIC, lambda event: self.lose(event[1]))
        client.register_plugin(dask_plugins.MembershipPlugin(frozen_seconds))
        client.register_plugin(dask_plugins.NodePlugin(store_bytes, pace))

    def check_scheduler(self) -> None:
        if self.client.status != "running":
            raise RunError("the scheduler is gone, so the run cannot go on")

    def add(self, node: ClusterNode) -> None:
        with self._lock:
            self.nodes[node.address] = node
            for events in self._listeners:
                events.put(NodeJoined(node))

    def listen(self, events: Inbox) -> list[ClusterNode]:
        """Return the living nodes, and put every later change in `events`."""
        with self._lock:
            self._listeners.add(events)
            return list(self.nodes.values())

    def stop_listening(self, events: Inbox) -> None:
        with self._lock:
            self._listeners.discard(events)

    def call(self, address: str, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Run on the client's loop, unless the node goes first: Dask would wait for ever."""
        call = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        with self._lock:
            self._calls[call] = address
            call.add_done_callback(self._forget)
            if address not in self.nodes:
                call.cancel()
        return call

    def release(self, run: str, keep: int | None) -> None:
        if self.client.status == "running":
            calls = [
                self.call(address, dask_plugins.release(self.client, address, run, keep))
                for address in list(self.nodes)
            ]
            settled = threading.Semaphore(0)
            for call in calls:
                call.add_done_callback(lambda _: settled.release())
            all(settled.acquire(timeout=RELEASE_SECONDS) for _ in calls)

    def _forget(self, call: Future[Any]) -> None:
        with self._lock:
            del self._calls[call]

    def lose(self, address: str) -> None:
        with self._lock:
            if (lost := self.nodes.pop(address, None)) is None:
                return
            self.on_loss(lost)
            for events in self._listeners:
                events.put(NodeLost(address))
            for call in [call for call, node in self._calls.items() if node == address]:
                call.cancel()


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


class DaskSession:
    def __init__(self, link: DaskLink, run: str) -> None:
        link.check_scheduler()
        self._link, self._run = link, run
        self._events: Inbox = SimpleQueue()
        self._calls: set[Future[Any]] = set()
        self.nodes = link.listen(self._events)

    def send(self, command: Command) -> None:
        self._link.check_scheduler()
        work, uploads = command.work, []
        if isinstance(work, Load) and work.source and work.source.on_driver:
            uploads = [work.source.read(work.grid.region(k.row, k.column)) for k in work.keys]
            command = command._replace(work=dataclasses.replace(work, source=None))
        call = self._link.call(command.node, self._perform(command, uploads))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    def next_event(self) -> Event | Delivered:
        try:
            return self._events.get(timeout=TICK_SECONDS)
        except Empty:
            self._link.check_scheduler()
            return Tick()

    def now(self) -> float:
        return time.monotonic()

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
                client = self._link.client
                self._events.put(await dask_plugins.perform(client, self._run, command, uploads))
        except Exception as error:
            if isinstance(error, OSError):
                await asyncio.sleep(LOSS_NEWS_SECONDS)
            self._events.put(Interrupted(command.attempt, f"{command.node}: {error!r}"))
