"""A node's part in its runs: it carries out commands."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from cumulon.plans.physical.bounded_evaluation import compute_within
from cumulon.plans.physical.evaluation import Promise, Request, one_ahead
from cumulon.runtime.persisted import LOST_FOR_GOOD, Persisted
from cumulon.runtime.protocol import (
    Collect,
    Command,
    Compute,
    Delivered,
    Failed,
    Finished,
    Interrupted,
    ListTiles,
    Load,
    Outcome,
    Piece,
    ReadCondition,
    Recopy,
    ReplicationTargets,
    Sync,
    Write,
)
from cumulon.runtime.routes import HERE, Route, TileRead, find_read
from cumulon.runtime.worker.pacing import Pace
from cumulon.runtime.worker.prefetch import Parts, Prefetcher
from cumulon.runtime.worker.run_tiles import (
    MAX_UNCONFIRMED_COPIES,
    Peers,
    RunTiles,
    TileUnavailable,
)
from cumulon.tiles.block_builder import assemble
from cumulon.tiles.errors import CumulonError, RunError
from cumulon.tiles.formats.watched import WatchedSource
from cumulon.tiles.grid import Index, Region, Tiling
from cumulon.tiles.kernels.merge import merge_in_order
from cumulon.tiles.sparse import AnyTile, compact, in_standard_layout, tile_bytes
from cumulon.tiles.store.tile_store import WHOLE, TileKey, TileMemory


class NodeAgent:
    """Safe to call from several threads."""

    def __init__(
        self, address: str, peers: Peers, space: TileMemory | None = None, pace: Pace | None = None
    ) -> None:
        self.address, self.pace = address, pace or Pace()
        self.runs: dict[str, RunTiles] = {}
        self._peers, self._space = peers, space or TileMemory()
        self._ended: set[str] = set()
        self._lock = threading.Lock()

    def holding(self, run: str) -> RunTiles:
        with self._lock:
            if run in self._ended:
                raise TileUnavailable("the run has ended")
            if run not in self.runs:
                self.runs[run] = RunTiles(self.address, run, self._peers, self._space)
            return self.runs[run]

    def perform(self, run: str, command: Command, uploads: Sequence[AnyTile] = ()) -> Outcome:
        """Never raises: the coordinator decides what follows a failure."""
        holding = None
        try:
            holding = self.holding(run)
            if not isinstance(command.work, Load):
                holding.keeping = command.keeping
            holding.drop(command.drop)
            with np.errstate(all="ignore"):
                finished = self._work(holding, command, uploads)
            holding.confirm_copies()
            return replace(finished, crossed_bytes=holding.take_crossed_bytes())
        except TileUnavailable as error:
            crossed_bytes = holding.take_crossed_bytes() if holding else 0
            return Interrupted(command.attempt, str(error), crossed_bytes)
        except CumulonError as error:
            return Failed(command.attempt, error)
        except Exception as error:
            cause = f"a task failed on {self.address}: {type(error).__name__}: {error}"
            return Failed(command.attempt, RunError(cause))

    def answer(self, run: str, command: Command) -> list[Outcome | Delivered]:
        """Carry out any command, for a driver in the same process."""
        if not isinstance(command.work, Collect):
            return [self.perform(run, command)]
        try:
            tiles = [self.holding(run).obtain(key, HERE).result() for key in command.work.keys]
        except TileUnavailable as error:
            return [Interrupted(command.attempt, str(error))]
        parts = (
            Delivered(key, 0, tile) for key, tile in zip(command.work.keys, tiles, strict=True)
        )
        return [*parts, Finished(command.attempt)]

    def release(self, run: str, keep: int | None = None) -> None:
        """Forget a run's tiles, but for the instance `keep`. Its tasks stop at their next read."""
        with self._lock:
            holding = self.runs.get(run)
            if keep is None:
                self._ended.add(run)
                self.runs.pop(run, None)
        if holding:
            holding.has_ended = keep is None
            holding.store.drop(holding.store.held().keys() - {keep})

    def _work(self, holding: RunTiles, command: Command, uploads: Sequence[AnyTile]) -> Finished:
        finished, keeping = partial(Finished, command.attempt), command.keeping
        match command.work:
            case Load():
                self._load(holding, command.work, uploads, keeping)
            case Compute(tiling, pieces):
                sent = [self._compute(holding, tiling, piece, keeping) for piece in pieces]
                return finished(sent_bytes=sum(sent))
            case Sync(reads):
                self._sync(holding, reads, keeping)
            case ReadCondition(read):
                return finished(verdict=bool(_request(holding, read)()[0, 0]))
            case Write(sink, number, region, dtype, overlaps):
                coming = one_ahead((at, _request(holding, read)) for at, read in overlaps)
                tiles = ((at, promise()) for at, promise in coming)
                block = assemble(region, dtype, tiles)
                if sink is None:
                    return finished(block=block)
                sink.write(number, block)
            case ListTiles(verify, adopt):
                # An interrupted task may have left fetches under way.
                holding.await_arrivals()
                if adopt and keeping.folder:
                    holding.adopt(keeping.folder, *adopt)
                return finished(held=holding.store.held(verify))
        return finished()

    def _compute(
        self, holding: RunTiles, tiling: Tiling, piece: Piece, keeping: ReplicationTargets
    ) -> int:
        """Returns the bytes that it has sent away."""
        pace, sent_bytes = self.pace.task(piece, tiling), 0

        def request(ahead: Prefetcher | None, matrix: int, row: int, column: int) -> Promise:
            read = find_read(piece.reads[matrix], row, column)
            remote = sum(key not in holding.store for key, _ in read.parts)
            return pace.reading(_request(holding, read, ahead), len(read.parts), remote)

        def new_request() -> Request:
            is_limited = math.isfinite(piece.memory_bytes)
            return partial(request, Prefetcher(piece.memory_bytes / 4) if is_limited else None)

        def keep(index: Index, tile: AnyTile) -> None:
            nonlocal sent_bytes
            pace.writing()
            key = TileKey(piece.output, piece.layer, *index)
            if keeping.instead:
                holding.send(key, tile, keeping.instead).result()
                sent_bytes += tile_bytes(tile)
            else:
                _keep(holding, key, tile, keeping)

        maps = chain.from_iterable(piece.reads.values())
        with holding.caching_ahead(r for each in maps for r in each.to_be_cached_by(self.address)):
            work = piece.job, tiling, piece.parts, piece.block
            compute_within(piece.memory_bytes, *work, new_request, keep)
        return sent_bytes

    def _sync(
        self, holding: RunTiles, reads: dict[TileKey, TileRead], keeping: ReplicationTargets
    ) -> None:
        started = ((key, _request(holding, read)) for key, read in reads.items())
        for key, promise in one_ahead(started):
            _keep(holding, key, tile := promise(), keeping)
            crossing = sum(
                route.home is None and bool(route.other) for _, route in reads[key].parts
            )
            if seconds := self.pace.taking_seconds(tile, crossing):
                time.sleep(seconds)

    def _load(
        self, holding: RunTiles, load: Load, uploads: Sequence[AnyTile], keeping: ReplicationTargets
    ) -> None:
        source = load.source
        for position, key in enumerate(load.keys):
            region = load.grid.region(key.row, key.column)
            if source is None:
                _keep(holding, key, uploads[position], keeping)
            elif isinstance(source, Persisted):
                _keep(holding, key, self._read_persisted(source, region, load.recopy), keeping)
            elif (
                isinstance(source, WatchedSource) and source.rereads_cheaply and not keeping.mirror
            ):
                # Such a file serves as its own spill, and one too large to hold is read on demand.
                fits = math.prod(source.shape) * source.dtype.itemsize < self._space.memory_bytes
                read = partial(source.read, region)
                holding.store.put(key, read() if fits else None, read)
            else:
                _keep(holding, key, source.read(region), keeping)

    def _read_persisted(self, source: Persisted, region: Region, recopy: Recopy | None) -> AnyTile:
        overlaps, holding = source.grid.overlaps(region), self.holding(source.run)
        tiles = []
        for at, _, _ in overlaps:
            key = TileKey(source.matrix, WHOLE, *at)
            tiles.append(_from_any(holding, key, source.holders[at]))
            if recopy and at in recopy.tiles:
                _keep(holding, key, tiles[-1], ReplicationTargets(recopy.mirror))
        holding.confirm_copies()
        if len(overlaps) == 1 and source.grid.region(*overlaps[0].tile) == region:
            return tiles[0]
        pieces = zip(overlaps, tiles, strict=True)
        if source.density is None:
            return assemble(region, source.dtype, pieces)
        return compact(assemble(region, source.dtype, pieces, sparse=True))


def _from_any(holding: RunTiles, key: TileKey, holders: Sequence[str]) -> AnyTile:
    for holder in holders:
        with suppress(TileUnavailable):
            return holding.obtain(key, Route(holder, None)).result()
    raise RunError(LOST_FOR_GOOD)


def _keep(holding: RunTiles, key: TileKey, tile: AnyTile, keeping: ReplicationTargets) -> None:
    holding.keep(key, tile, keeping)
    holding.confirm_copies(MAX_UNCONFIRMED_COPIES)


def _request(holding: RunTiles, read: TileRead, ahead: Prefetcher | None = None) -> Promise:
    def start() -> Parts:
        return [holding.obtain(key, route) for key, route in read.parts]

    take = ahead.add(start) if ahead else start().copy
    return lambda: merge_in_order((in_standard_layout(p.result()) for p in take()), read.merge)
