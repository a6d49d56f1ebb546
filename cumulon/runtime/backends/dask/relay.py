"""Where a node cannot reach a file or the work directory, the driver reads or writes for it."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import TypeVar

from cumulon.runtime.backends.dask.file_access import FileAccessProbe
from cumulon.runtime.backends.dask.transport.worker_client import WorkerClient
from cumulon.runtime.durable.outage import is_outage
from cumulon.runtime.protocol import (
    Batch,
    Command,
    Compute,
    Failed,
    Finished,
    FreeTiles,
    Interrupted,
    JobBlock,
    Load,
    Outcome,
    Parse,
    ReplicationTargets,
    Restore,
    Sync,
    Work,
    Write,
)
from cumulon.runtime.worker.shuffle import Parsing
from cumulon.tiles.errors import CumulonError, warn
from cumulon.tiles.formats.entries.source import EntrySource
from cumulon.tiles.formats.graph_parts.sources import OrderedGraph
from cumulon.tiles.formats.streaming import TileStream
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.grid import region_shape
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.io.traffic import TrafficMeter
from cumulon.tiles.sparse import AnyTile, tile_bytes

FILE_THREADS, PARSED_AT_ONCE = 4, 2
BATCH_BYTES = READ_AHEAD_BYTES = 32 * 2**20
T = TypeVar("T")


class Relay:
    """It runs on the client's event loop."""

    def __init__(self, workers: WorkerClient) -> None:
        self._workers, self._access = workers, FileAccessProbe(workers, self._here)
        self._threads = ThreadPoolExecutor(FILE_THREADS, "cumulon-files")
        self._meter, self._parsing = TrafficMeter(), asyncio.Semaphore(PARSED_AT_ONCE)

    async def perform(self, run: str, command: Command, uploads: list[AnyTile]) -> Outcome:
        try:
            with self._meter.counting():
                outcome, nbytes = await self._perform(run, command, uploads)
        except CumulonError as error:
            return Failed(command.attempt, error, is_outage(error))
        if not isinstance(outcome, Finished):
            return outcome
        own = self._meter.take()
        from_node = nbytes if isinstance(command.work, Sync | Write) else 0
        return replace(
            outcome,
            traffic=outcome.traffic.plus(own),
            relayed_bytes=nbytes,
            downloaded_bytes=from_node + (own.bytes_read if nbytes and own.s3_gets else 0),
        )

    def close(self) -> None:
        """It waits, since the drafts and packs are about to be removed."""
        self._threads.shutdown(cancel_futures=True)

    async def _perform(
        self, run: str, command: Command, uploads: list[AnyTile]
    ) -> tuple[Outcome, int]:
        """Also returns the bytes that passed through here."""

        async def perform(work: Work) -> Outcome:
            return await self._workers.perform(run, command._replace(work=work), uploads)

        node, access = command.node, self._access
        match work := command.work:
            case Compute() | Batch():
                streams = (each for piece in _pieces(work) for each in piece.streams.items())
                for matrix, (file, *_) in streams:
                    if isinstance(file, WatchedSource) and not await access.reads(node, file):
                        cause = f"{node} cannot read {file.files[0]}"
                        return Interrupted(command.attempt, cause, unreadable_input=matrix), 0
            case Load(source=WatchedSource() | OrderedGraph() as file) if not await access.reads(
                node, file
            ):
                _warn_if_remote("read", str(file.files[0]))
                return await self._load(run, command, work, file)
            case Parse(source=source) if source and not await access.reads(node, source.watched):
                _warn_if_remote("read", str(source.files[0]))
                async with self._parsing:
                    return await self._parse(run, command, work, source)
            case Restore(pack, store) if not await access.reaches(node, store):
                content = await self._here(partial(store.read_pack, pack.name))
                relayed = Restore(pack._replace(content=content), replace(store, is_relayed=True))
                return await perform(relayed), len(content or b"")
            case Sync(store=store) if store and not await access.reaches(node, store):
                _warn_if_remote("write", store.folder.url_of(""))
                outcome = await perform(replace(work, store=replace(store, is_relayed=True)))
                if not (isinstance(outcome, Finished) and (made := outcome.pack) and made.content):
                    return outcome, 0
                await self._here(partial(store.write_pack, made.name, made.content))
                return replace(outcome, pack=made._replace(content=None)), len(made.content)
            case Write(sink) if sink:
                if await self._can_write(node, sink):
                    own = await self._here(partial(sink.for_region, work.number))
                    return await perform(replace(work, sink=own)), 0
                outcome = await perform(replace(work, sink=None))
                if not isinstance(outcome, Finished) or (block := outcome.block) is None:
                    return outcome, 0
                await self._here(partial(sink.write, work.number, block))
                return replace(outcome, block=None), block.nbytes
        return await perform(work), 0

    async def _can_write(self, node: str, sink: Sink) -> bool:
        if not await self._access.writes(node, sink):
            _warn_if_remote("write", sink.path)
            return False
        for files in sink.labels.watched:
            if not await self._access.reads(node, files):
                _warn_if_remote("read", str(files.files[0]))
                return False
        return not sink.labels.stay_on_driver

    async def _load(
        self, run: str, command: Command, load: Load, file: WatchedSource | OrderedGraph
    ) -> tuple[Outcome, int]:
        """In batches, since one task may load more than the driver can hold."""
        regions = [load.grid.region(key.row, key.column) for key in load.keys]
        stream = await self._here(partial(TileStream, file, regions, READ_AHEAD_BYTES))
        tile_cells = max(math.prod(region_shape(regions[0])), 1)
        count = max(BATCH_BYTES // (tile_cells * file.dtype.itemsize), 1)
        outcome: Outcome = Finished(command.attempt)
        nbytes = 0
        with closing(stream):
            for start in range(0, len(regions), count):
                numbers = range(len(regions))[start : start + count]
                tiles: list[AnyTile] = await self._here(partial(list, map(stream.take, numbers)))
                batch = Load(load.keys[start : start + count], load.grid, None)
                outcome = await self._workers.perform(run, command._replace(work=batch), tiles)
                nbytes += sum(map(tile_bytes, tiles))
                if not isinstance(outcome, Finished):
                    break
                command = command._replace(drop=())
        return outcome, nbytes

    async def _parse(
        self, run: str, command: Command, work: Parse, source: EntrySource
    ) -> tuple[Outcome, int]:
        """The node gets each piece as soon as it is made."""
        command, nbytes = command._replace(targets=ReplicationTargets()), 0
        pieces = iter(parsing := Parsing(work, source.labels))
        while made := await self._here(partial(next, pieces, None)):
            load = command._replace(work=Load([made[0]], work.grid, None))
            outcome = await self._workers.perform(run, load, [made[1]])
            if not isinstance(outcome, Finished):
                return outcome, nbytes
            command, nbytes = command._replace(drop=()), nbytes + made[1].nbytes
        if command.drop:
            await self._workers.perform(run, command._replace(work=FreeTiles()), [])
        return Finished(command.attempt, parsed=parsing.report), nbytes

    async def _here(self, action: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, partial(copy_context().run, action))


def _pieces(work: Compute | Batch) -> list[JobBlock]:
    if isinstance(work, Compute):
        return [work.piece]
    return [task.piece for tasks in work.tasks.values() for task in tasks]


def needs_relay(work: Work) -> bool:
    """Whether it uses a sparse file, outputs or a work directory that are not on a disk, or ids."""
    match work:
        case Parse(parts):
            return not parts[0].stretch.file.is_local
        case Write(sink) if sink:
            return is_url(sink.path) or not sink.labels.is_empty
        case Restore(store=store) | Sync(store=store) if store:
            return is_url(store.folder.url_of(""))
    return False


def _warn_if_remote(verb: str, place: str) -> None:
    if is_url(place):
        warn(
            f"the nodes cannot {verb} {place}, so it passes through this computer. That is slower, "
            "and a cloud bills for what leaves it. Give the nodes access to it"
        )
