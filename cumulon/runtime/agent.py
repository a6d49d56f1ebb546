"""A node's part in a run: it holds tiles, fetches and caches others, and carries out commands."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from cumulon.plans.evaluation import Promise, compute_block, one_ahead
from cumulon.runtime.messages import (
    Collect,
    Command,
    Compute,
    Delivered,
    Failed,
    Finished,
    Interrupted,
    Judge,
    Load,
    Outcome,
    Reads,
    Route,
    Survey,
    Sync,
    TileRead,
    Write,
)
from cumulon.runtime.persisted import Persisted
from cumulon.tiles.canvas import assemble
from cumulon.tiles.errors import CumulonError, RunError
from cumulon.tiles.grid import Region
from cumulon.tiles.kernels import merge_in_order
from cumulon.tiles.sparse import AnyTile, compact, in_standard_layout, tile_bytes
from cumulon.tiles.store import WHOLE, Space, TileKey, TileStore

Fetch = Callable[[str, str, TileKey, str | None], Future[AnyTile]]
"""(peer, run, key, where the peer can get the tile if it has not arrived there yet)"""


class TileUnavailable(Exception):
    """A tile's holder is gone, or does not have it."""


@dataclass
class _Run:
    store: TileStore
    arriving: dict[TileKey, Future[AnyTile]] = field(default_factory=dict)
    crossed_bytes: int = 0


class NodeAgent:
    """Safe to call from task threads and from the thread that serves peers."""

    def __init__(self, address: str, fetch: Fetch, store_bytes: float = math.inf) -> None:
        self.address = address
        self.runs: dict[str, _Run] = {}
        self._fetch, self._space = fetch, Space(store_bytes)
        self._ended: set[str] = set()
        self._lock = threading.RLock()

    def perform(self, run: str, command: Command, uploads: Sequence[AnyTile] = ()) -> Outcome:
        """Never raises: the coordinator, not Dask, decides what follows a failure."""
        state = _Run(TileStore())
        try:
            state = self._state(run)
            state.store.drop(command.drop)
            with np.errstate(all="ignore"):
                finished = self._work(run, state, command, uploads)
            return replace(finished, crossed_bytes=self._take_crossed_bytes(state))
        except TileUnavailable as error:
            return Interrupted(command.attempt, str(error), self._take_crossed_bytes(state))
        except CumulonError as error:
            return Failed(command.attempt, error)
        except Exception as error:
            cause = f"a task failed on {self.address}: {type(error).__name__}: {error}"
            return Failed(command.attempt, RunError(cause))

    def answer(self, run: str, command: Command) -> list[Outcome | Delivered]:
        """Carry out any command, for a driver in the same process."""
        if not isinstance(command.work, Collect):
            return [self.perform(run, command)]
        tiles = ((key, self.obtain(run, key, Route(None, None))) for key in command.work.keys)
        return [
            *(Delivered(key, 0, tile.result()) for key, tile in tiles),
            Finished(command.attempt),
        ]

    def obtain(self, run: str, key: TileKey, route: Route) -> Future[AnyTile]:
        """Try this node, then its home store, then the other one."""
        state = self._state(run)
        result: Future[AnyTile] = Future()
        # Several readers may share it, so none of them may cancel it.
        result.set_running_or_notify_cancel()
        # It may come from disk, so the first look is outside the lock.
        tile = state.store.get(key)
        with self._lock:
            if tile is not None or (tile := state.store.get(key)) is not None:
                result.set_result(tile)
            elif route.home not in (None, self.address):
                assert route.home is not None
                return self._fetch(route.home, run, key, route.other)
            elif route.other is None:
                raise TileUnavailable(f"{self.address} does not hold {key}")
            elif key in state.arriving:
                return state.arriving[key]
            else:
                keep = route.home == self.address
                if keep:
                    state.arriving[key] = result
                fetching = self._fetch(route.other, run, key, None)
                fetching.add_done_callback(partial(self._arrived, state, key, keep, result))
            return result

    def release(self, run: str, keep: int | None = None) -> None:
        """Forget a run's tiles, but for the matrix `keep`. Its tasks stop at their next read."""
        with self._lock:
            if keep is None:
                self._ended.add(run)
            if state := self.runs.pop(run, None) if keep is None else self._state(run):
                state.store.drop({key.matrix for key in state.store.held()} - {keep})

    def _state(self, run: str) -> _Run:
        with self._lock:
            if run in self._ended:
                raise TileUnavailable("the run has ended")
            if run not in self.runs:
                self.runs[run] = _Run(TileStore(self._space))
            return self.runs[run]

    def _arrived(
        self,
        state: _Run,
        key: TileKey,
        keep: bool,
        result: Future[AnyTile],
        fetching: Future[AnyTile],
    ) -> None:
        try:
            tile = fetching.result()
            if keep:
                state.store.put(key, tile)
        except Exception as error:
            settle = partial(result.set_exception, error)
        else:
            settle = partial(result.set_result, tile)
            with self._lock:
                state.crossed_bytes += tile_bytes(tile)
        if keep:
            with self._lock:
                del state.arriving[key]
        settle()

    def _take_crossed_bytes(self, state: _Run) -> int:
        with self._lock:
            taken, state.crossed_bytes = state.crossed_bytes, 0
        return taken

    def _work(
        self, run: str, state: _Run, command: Command, uploads: Sequence[AnyTile]
    ) -> Finished:
        store, finished = state.store, partial(Finished, command.attempt)
        match command.work:
            case Load(keys, grid, source):
                for position, key in enumerate(keys):
                    region = grid.region(key.row, key.column)
                    if isinstance(source, Persisted):
                        store.put(key, self._read_persisted(source, region))
                    else:
                        store.put(key, source.read(region) if source else uploads[position])
            case Compute(job, tiling, parts, block, output, layer, reads):

                def request(matrix: int, row: int, column: int) -> Promise:
                    return self._request(run, reads[matrix, row, column])

                with self._caching_ahead(run, reads):
                    for index, tile in compute_block(job, tiling, parts, block, request):
                        store.put(TileKey(output, layer, *index), tile)
            case Sync(reads):
                started = ((tile, self._request(run, read)) for tile, read in reads.items())
                for (matrix, row, column), promise in one_ahead(started):
                    store.put(TileKey(matrix, WHOLE, row, column), promise())
            case Judge(read):
                return finished(verdict=bool(self._request(run, read)()[0, 0]))
            case Write(sink, number, dtype, pieces):
                coming = one_ahead((overlap, self._request(run, read)) for overlap, read in pieces)
                tiles = ((overlap, promise()) for overlap, promise in coming)
                sink.write(number, assemble(sink.regions[number], dtype, tiles))
            case Survey(verify):
                # An interrupted task may have left fetches under way.
                with self._lock:
                    arriving = list(state.arriving.values())
                wait(arriving)
                intact = (key for key in store.held() if not verify or store.get(key) is not None)
                return finished(held=list(intact))
        return finished()

    @contextmanager
    def _caching_ahead(self, run: str, reads: Reads) -> Iterator[None]:
        """Fetch, one by one in the background, the tiles that this node is to cache anyway.

        Tasks sweep the inner dimension in step. If each tile waited for its turn, the primary
        store would fill much later in a job than the optimizer's persistency assumes.
        """
        routes = (read for tile in reads.values() for read in tile.parts)
        queue = deque(read for read in routes if read[1].home == self.address and read[1].other)

        def fetch_next(_: object = None) -> None:
            with self._lock, suppress(TileUnavailable):
                while queue:
                    key, route = queue.popleft()
                    if key in self._state(run).store:
                        continue
                    if not (fetching := self.obtain(run, key, route)).done():
                        fetching.add_done_callback(fetch_next)
                        return

        fetch_next()
        try:
            yield
        finally:
            with self._lock:
                queue.clear()

    def _request(self, run: str, read: TileRead) -> Promise:
        parts = [self.obtain(run, key, route) for key, route in read.parts]
        return lambda: merge_in_order((in_standard_layout(p.result()) for p in parts), read.merge)

    def _read_persisted(self, source: Persisted, region: Region) -> AnyTile:
        overlaps = source.grid.overlaps(region)
        keys = {o.tile: TileKey(source.matrix, WHOLE, *o.tile) for o in overlaps}
        coming = [self.obtain(source.run, keys[at], Route(source.holders[at], None)) for at in keys]
        if len(overlaps) == 1 and source.grid.region(*overlaps[0].tile) == region:
            return coming[0].result()
        pieces = zip(overlaps, (tile.result() for tile in coming), strict=True)
        if source.density is None:
            return assemble(region, source.dtype, pieces)
        return compact(assemble(region, source.dtype, pieces, sparse=True))
