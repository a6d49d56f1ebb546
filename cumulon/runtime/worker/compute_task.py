"""Computes one block of a job on a node: reads its operands, and stores its results."""

import math
import time
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import TypeVar

from cumulon.plans.physical.bounded_evaluation import compute_within
from cumulon.plans.physical.evaluation import Promise, Request
from cumulon.plans.physical.layout import Block
from cumulon.runtime.protocol import JobBlock, ReplicationTargets
from cumulon.runtime.routes import HERE, TileRead, find_read
from cumulon.runtime.worker.input_streams import InputStreams
from cumulon.runtime.worker.prefetch import Parts, Prefetcher
from cumulon.runtime.worker.run_tiles import RunTiles
from cumulon.tiles.cores import using_cores
from cumulon.tiles.grid import Index, Tiling
from cumulon.tiles.kernels.merge import merge_in_order
from cumulon.tiles.sparse import AnyTile, empty_tile, in_standard_layout, tile_bytes
from cumulon.tiles.store.tile_store import TileKey

Result = TypeVar("Result")


class ComputeTask:
    def __init__(
        self, tiles: RunTiles, tiling: Tiling, piece: JobBlock, targets: ReplicationTargets
    ) -> None:
        self._tiles, self._tiling, self._piece, self._targets = tiles, tiling, piece, targets
        self._sent_bytes, self._cleanup = 0, ExitStack()
        self.waited_seconds = 0.0
        """To get its operands and to hand over its results."""

    def run(self, address: str) -> int:
        """Returns the bytes of results that it has sent to a primary node."""
        piece = self._piece
        self._tiles.store.spent |= piece.spent
        maps = chain.from_iterable(piece.reads.values())
        to_cache = (route for each in maps for route in each.to_be_cached_by(address))
        with self._tiles.caching_ahead(to_cache), self._cleanup, using_cores(piece.cores):
            work = piece.job, self._tiling, piece.parts, piece.block
            compute_within(piece.memory_bytes, *work, self._new_reader, self._write)
        return self._sent_bytes

    def _new_reader(self, block: Block) -> Request:
        self._cleanup.close()
        self._streams = InputStreams(self._piece, self._tiling, block)
        self._cleanup.callback(self._streams.close)
        limit_bytes = self._piece.memory_bytes
        prefetcher = Prefetcher(limit_bytes / 4) if math.isfinite(limit_bytes) else None
        read, recent = partial(self._read, prefetcher), self._piece.recent
        return read if recent is None else partial(_read_recent, recent, read)

    def _read(self, prefetcher: Prefetcher | None, matrix: int, row: int, column: int) -> Promise:
        if matrix in self._piece.streams:
            self._tiles.require_running()
            promise = self._streams.request(matrix, (row, column))
            return lambda: in_standard_layout(self._waiting(promise))
        read = find_read(self._piece.reads[matrix], row, column)
        started = self._waiting(partial(start_read, self._tiles, read, prefetcher))
        return partial(self._waiting, started)

    def _write(self, index: Index, tile: AnyTile) -> None:
        key = TileKey(self._piece.output, self._piece.layer, *index)
        if self._targets.redirect_to:
            self._waiting(self._tiles.send(key, tile, self._targets.redirect_to).result)
            self._sent_bytes += tile_bytes(tile)
        else:
            self._waiting(partial(self._tiles.put, key, tile, self._targets))

    def _waiting(self, step: Callable[[], Result]) -> Result:
        started, result = time.perf_counter(), step()
        self.waited_seconds += time.perf_counter() - started
        return result


def _read_recent(
    recent: MutableMapping[Index, AnyTile], read: Request, matrix: int, row: int, column: int
) -> Promise:
    """A window stays within a tile for several iterations, and it may be far away or on disk."""
    if (tile := recent.get((row, column))) is not None:
        return lambda: tile
    promise = read(matrix, row, column)
    return lambda: recent.setdefault((row, column), promise())


def start_read(tiles: RunTiles, read: TileRead, prefetcher: Prefetcher | None = None) -> Promise:
    """Begin to fetch a tile's parts. The result waits for them, and merges them."""
    if read.empty:
        return partial(empty_tile, *read.empty)
    if all(route is HERE for _, route in read.parts):
        return lambda: merge_in_order((tiles.held(key) for key, _ in read.parts), read.merge)

    if len(read.parts) == 1 and (tile := tiles.store.in_memory(read.parts[0][0])) is not None:
        tiles.require_running()
        return lambda: tile

    def start() -> Parts:
        return [tiles.obtain(key, route) for key, route in read.parts]

    take = prefetcher.add(start) if prefetcher else start().copy
    return lambda: merge_in_order((in_standard_layout(p.result()) for p in take()), read.merge)
