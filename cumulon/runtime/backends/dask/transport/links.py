"""A batch's tiles from one worker to another, as a stream within one call.

A call for each tile would cost several times as much, and its answer would tell nothing new.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from typing import Any

from distributed.comm import Comm
from distributed.core import ConnectionPool

from cumulon.runtime.backends.dask.transport.parcels import parcel, tile_in
from cumulon.runtime.worker.batches.inbox import Tiles
from cumulon.runtime.worker.batches.outbox import Letter
from cumulon.runtime.worker.run_tiles import TileUnavailable
from cumulon.tiles.sparse import tile_bytes
from cumulon.tiles.store.tile_store import TileKey

SMALL_TILE_BYTES = 2**17
"""Smaller tiles are pickled together, since Dask's serialisation costs more than that copy."""


class DaskLink:
    """For any thread."""

    def __init__(
        self, pool: ConnectionPool, loop: asyncio.AbstractEventLoop, peer: str, **call: Any
    ) -> None:
        self._pool, self._loop, self._peer = pool, loop, peer
        self._messages: asyncio.Queue[Any] = asyncio.Queue()
        self._messages.put_nowait({"op": "cumulon_link", **call})
        self.ended: Future[None] = asyncio.run_coroutine_threadsafe(self._stream(), loop)

    def send(self, letter: Letter) -> None:
        letter.encoded = letter.encoded or list(_messages(letter.tiles))
        for message in letter.encoded:
            self._loop.call_soon_threadsafe(self._messages.put_nowait, message)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._messages.put_nowait, None)

    async def _stream(self) -> None:
        try:
            await self._pool
            comm = await self._pool.connect(self._peer)
            writing = asyncio.ensure_future(self._write(comm))
            try:
                # Reading from the start shows a break at once, and not only at the next write.
                answer = await comm.read()
                if answer != {} or not writing.done():
                    tile_in(answer)
                    raise TileUnavailable(f"{self._peer} refused the tiles: {answer}")
            except BaseException:
                comm.abort()
                raise
            finally:
                writing.cancel()
                self._pool.reuse(self._peer, comm)
        except OSError as error:
            raise TileUnavailable(f"{self._peer} did not answer: {error!r}") from None

    async def _write(self, comm: Comm) -> None:
        try:
            while message := await self._messages.get():
                await comm.write(message)
            await comm.write(None)
        except Exception:
            comm.abort()


async def tiles_from(comm: Comm) -> AsyncIterator[Tiles]:
    """The receiving end."""
    while message := await comm.read():
        if isinstance(message, dict):
            yield [(TileKey(*message["key"]), tile_in(message))]
        else:
            yield pickle.loads(message)


def _messages(tiles: Tiles) -> Iterator[Any]:
    if small := [pair for pair in tiles if tile_bytes(pair[1]) <= SMALL_TILE_BYTES]:
        yield pickle.dumps(small, pickle.HIGHEST_PROTOCOL)
    for key, tile in tiles if len(small) < len(tiles) else ():
        if tile_bytes(tile) > SMALL_TILE_BYTES:
            yield {"key": list(key), **parcel(tile)}
