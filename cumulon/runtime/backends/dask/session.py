"""One run on a Dask cluster: commands become calls, and their answers events.

Where a node cannot reach a file, the driver reads or writes for it.
"""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.file_access import FileAccessProbe
from cumulon.runtime.backends.dask.membership import Inbox
from cumulon.runtime.durable.folder_store import FolderStore
from cumulon.runtime.protocol import (
    Collect,
    Command,
    Delivered,
    Event,
    Failed,
    Finished,
    Interrupted,
    Load,
    Outcome,
    RemoveNode,
    Tick,
    Write,
)
from cumulon.tiles.errors import CumulonError, warn
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.sparse import AnyTile

TICK_SECONDS = 0.25
LOSS_NEWS_SECONDS = 2.0
"""When a call breaks off, word that its node is gone is usually milliseconds away."""
FILE_THREADS = 4


class DaskSession:
    def __init__(self, connection: SchedulerConnection, run: str, shares_files: bool) -> None:
        """With `shares_files`, nodes are known to see what the driver sees."""
        connection.check_scheduler()
        connection.own(run)
        self._connection, self._run = connection, run
        self._file_access = None if shares_files else FileAccessProbe(connection.workers)
        self._files = ThreadPoolExecutor(FILE_THREADS, "cumulon-files")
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
            uploads, command = _tiles_of(work), command._replace(work=replace(work, source=None))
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
        # The drafts are about to be removed.
        self._files.shutdown(cancel_futures=True)

    async def _carry_out(self, command: Command, uploads: list[AnyTile]) -> None:
        workers = self._connection.workers
        try:
            if isinstance(command.work, Collect):
                for key in command.work.keys:
                    async for strip in workers.strips(command.node, self._run, key):
                        self._events.put(strip)
                self._events.put(Finished(command.attempt))
            elif self._file_access:
                self._events.put(await self._perform_afar(command, uploads, self._file_access))
            else:
                self._events.put(await workers.perform(self._run, command, uploads))
        except Exception as error:
            if isinstance(error, OSError):
                await asyncio.sleep(LOSS_NEWS_SECONDS)
            self._events.put(Interrupted(command.attempt, f"{command.node}: {error!r}"))

    async def _perform_afar(
        self, command: Command, uploads: list[AnyTile], file_access: FileAccessProbe
    ) -> Outcome:
        node, work, loop = command.node, command.work, asyncio.get_running_loop()
        store = command.targets.shared_store
        if isinstance(store, FolderStore) and not await file_access.sees_folder(node, store.folder):
            command = command._replace(targets=command.targets._replace(shared_store=None))
        source = work.source if isinstance(work, Load) else None
        sink = work.sink if isinstance(work, Write) else None
        reads_here = isinstance(source, WatchedSource) and not await file_access.reads(node, source)
        writes_here = sink and not await file_access.writes(node, sink)
        try:
            if isinstance(work, Load) and reads_here:
                _warn_if_remote(work)
                uploads = await loop.run_in_executor(self._files, _tiles_of, work)
                command = command._replace(work=replace(work, source=None))
            if isinstance(work, Write) and writes_here:
                command = command._replace(work=replace(work, sink=None))
            outcome = await self._connection.workers.perform(self._run, command, uploads)
            if isinstance(outcome, Finished) and outcome.block is not None:
                assert sink and isinstance(work, Write)
                await loop.run_in_executor(self._files, sink.write, work.number, outcome.block)
                outcome = replace(outcome, block=None)
        except CumulonError as error:
            return Failed(command.attempt, error)
        return outcome


def _tiles_of(load: Load) -> list[AnyTile]:
    assert load.source
    return [load.source.read(load.grid.region(key.row, key.column)) for key in load.keys]


def _warn_if_remote(load: Load) -> None:
    if isinstance(load.source, WatchedSource) and not (file := load.source.files[0]).is_local:
        warn(
            f"the nodes cannot read {file}, so it passes through this computer. That is slower, "
            "and a cloud bills for what leaves it. Give the nodes access to it"
        )
