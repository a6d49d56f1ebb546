"""One run on a Dask cluster: commands become calls, and their answers events."""

import asyncio
import time
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.membership import Inbox
from cumulon.runtime.backends.dask.relay import Relay, needs_relay
from cumulon.runtime.protocol import (
    Collect,
    Command,
    Delivered,
    Event,
    Finished,
    Interrupted,
    Load,
    RemoveNode,
    Tick,
)
from cumulon.tiles.sparse import AnyTile, tile_bytes

TICK_SECONDS = 0.25
LOSS_NEWS_SECONDS = 2.0
"""When a call breaks off, word that its node is gone is usually milliseconds away."""


class DaskSession:
    def __init__(self, connection: SchedulerConnection, run: str, shares_files: bool) -> None:
        """With `shares_files`, nodes are known to see what the driver sees."""
        connection.check_scheduler()
        connection.own(run)
        self._connection, self._run = connection, run
        self._relay, self._shares_files = Relay(connection.workers), shares_files
        self._events: Inbox = SimpleQueue()
        self._calls: set[Future[Any]] = set()
        self.nodes = connection.membership.listen(self._events)

    def send(self, command: Command) -> None:
        self._connection.check_scheduler()
        work, uploads = command.work, []
        if isinstance(work, RemoveNode):
            self._connection.membership.dismiss(self._events, command.node)
            return
        if isinstance(work, Load) and work.source and work.source.on_driver:
            uploads = [work.source.read(work.grid.region(*key[2:])) for key in work.keys]
            command = command._replace(work=replace(work, source=None))
        call = self._connection.call(command.node, self._carry_out(command, uploads))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    def next_event(self) -> Event | Delivered:
        try:
            return self._events.get(timeout=TICK_SECONDS)
        except Empty:
            self._connection.check_scheduler()
            return Tick()

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._connection.membership.stop_listening(self._events)
        for call in self._calls.copy():
            call.cancel()
        self._relay.close()

    async def _carry_out(self, command: Command, uploads: list[AnyTile]) -> None:
        workers = self._connection.workers
        try:
            if isinstance(command.work, Collect):
                for key in command.work.keys:
                    async for strip in workers.strips(command.node, self._run, key):
                        self._events.put(strip)
                self._events.put(Finished(command.attempt))
                return
            # Nodes on this computer may still lack the driver's credentials, or its memory://.
            is_sure = self._shares_files and not needs_relay(command.work)
            outcome = await (workers if is_sure else self._relay).perform(
                self._run, command, uploads
            )
            if uploads and isinstance(outcome, Finished):
                outcome = replace(outcome, relayed_bytes=sum(map(tile_bytes, uploads)))
            self._events.put(outcome)
        except Exception as error:
            if isinstance(error, OSError):
                await asyncio.sleep(LOSS_NEWS_SECONDS)
            self._events.put(Interrupted(command.attempt, f"{command.node}: {error!r}"))
