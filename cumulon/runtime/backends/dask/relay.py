"""Where a node cannot reach a file or the work directory, the driver reads or writes for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from cumulon.runtime.backends.dask.file_access import FileAccessProbe
from cumulon.runtime.backends.dask.transport.worker_client import WorkerClient
from cumulon.runtime.protocol import (
    Command,
    Compute,
    Failed,
    Finished,
    Interrupted,
    Load,
    Outcome,
    Restore,
    Sync,
    Work,
    Write,
)
from cumulon.tiles.errors import CumulonError, warn
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.io.traffic import TrafficMeter
from cumulon.tiles.sparse import AnyTile, tile_bytes

FILE_THREADS = 4
T = TypeVar("T")


class Relay:
    """It runs on the client's event loop."""

    def __init__(self, workers: WorkerClient) -> None:
        self._workers, self._access = workers, FileAccessProbe(workers)
        self._threads = ThreadPoolExecutor(FILE_THREADS, "cumulon-files")
        self._meter = TrafficMeter()

    async def perform(self, run: str, command: Command, uploads: list[AnyTile]) -> Outcome:
        async def perform(work: Work, tiles: list[AnyTile] = uploads) -> Outcome:
            return await self._workers.perform(run, command._replace(work=work), tiles)

        node, access, nbytes = command.node, self._access, 0
        try:
            match work := command.work:
                case Compute(_, pieces):
                    for matrix, (file, *_) in (s for p in pieces for s in p.streams.items()):
                        if isinstance(file, WatchedSource) and not await access.reads(node, file):
                            cause = f"{node} cannot read {file.files[0]}"
                            return Interrupted(command.attempt, cause, unreadable_input=matrix)
                    return await perform(work)
                case Load(source=WatchedSource() as file) if not await access.reads(node, file):
                    if not file.files[0].is_local:
                        _warn_of_detour(f"read {file.files[0]}")
                    tiles = await self._here(partial(tiles_of, work))
                    outcome = await perform(replace(work, source=None), tiles)
                    nbytes = sum(map(tile_bytes, tiles))
                case Restore(pack, store) if not await access.reaches(node, store):
                    content = await self._here(partial(store.folder.read, pack.name))
                    relayed = replace(store, is_relayed=True)
                    outcome = await perform(Restore(pack._replace(content=content), relayed))
                    nbytes = len(content or b"")
                case Sync(store=store) if store and not await access.reaches(node, store):
                    if is_url(url := store.folder.url_of("")):
                        _warn_of_detour(f"write {url}")
                    outcome = await perform(replace(work, store=replace(store, is_relayed=True)))
                    if isinstance(outcome, Finished) and (made := outcome.pack) and made.content:
                        await self._here(partial(store.folder.write, made.name, made.content))
                        nbytes = len(made.content)
                        outcome = replace(outcome, pack=made._replace(content=None))
                case Write(sink) if sink and not await access.writes(node, sink):
                    if is_url(sink.path):
                        _warn_of_detour(f"write {sink.path}")
                    outcome = await perform(replace(work, sink=None))
                    if isinstance(outcome, Finished) and (block := outcome.block) is not None:
                        await self._here(partial(sink.write, work.number, block))
                        outcome, nbytes = replace(outcome, block=None), block.nbytes
                case _:
                    return await perform(work)
        except CumulonError as error:
            return Failed(command.attempt, error)
        if not isinstance(outcome, Finished):
            return outcome
        traffic = outcome.traffic.plus(self._meter.take())
        return replace(outcome, traffic=traffic, relayed_bytes=nbytes)

    def close(self) -> None:
        """It waits, since the drafts and packs are about to be removed."""
        self._threads.shutdown(cancel_futures=True)

    async def _here(self, action: Callable[[], T]) -> T:
        def counted() -> T:
            with self._meter.counting():
                return action()

        return await asyncio.get_running_loop().run_in_executor(self._threads, counted)


def tiles_of(load: Load) -> list[AnyTile]:
    assert load.source
    return [load.source.read(load.grid.region(key.row, key.column)) for key in load.keys]


def _warn_of_detour(cannot: str) -> None:
    warn(
        f"the nodes cannot {cannot}, so it passes through this computer. That is slower, and a "
        "cloud bills for what leaves it. Give the nodes access to it"
    )
