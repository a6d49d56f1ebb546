"""A batch's tiles from one worker to another, as a stream within one call.

A call for each tile would cost several times as much, and its answer would tell nothing new.
"""

import asyncio
import pickle
import struct
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

from distributed.comm import Comm, CommClosedError
from distributed.comm.tcp import TCP, read_bytes_rw
from distributed.core import ConnectionPool
from tornado.iostream import StreamClosedError

from cumulon.runtime.backends.dask.transport.parcels import tile_in
from cumulon.runtime.worker.batches.inbox import Tiles
from cumulon.runtime.worker.batches.outbox import Letter
from cumulon.runtime.worker.run_tiles import TileUnavailable

MAX_COPIED_BYTES = 2**14

Frames = list[Any]


class DaskLink:
    """For any thread."""

    def __init__(
        self, pool: ConnectionPool, loop: asyncio.AbstractEventLoop, peer: str, **call: Any
    ) -> None:
        self._pool, self._loop, self._peer = pool, loop, peer
        self._call, self._waiting = {"op": "cumulon_link", **call}, asyncio.Queue[Frames]()
        self.ended: Future[None] = asyncio.run_coroutine_threadsafe(self._stream(), loop)

    def send(self, letter: Letter) -> None:
        letter.encoded = letter.encoded or _frames(letter.tiles)
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, letter.encoded)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, [])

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
            await comm.write(self._call)
            while frames := await self._waiting.get():
                await _write_frames(comm, frames)
            await _write_frames(comm, [])
        except Exception:
            comm.abort()


async def tiles_from(comm: Comm) -> AsyncIterator[Tiles]:
    """The receiving end."""
    while frames := await _read_frames(comm):
        yield pickle.loads(frames[0], buffers=frames[1:])


def _frames(tiles: Tiles) -> Frames:
    """Large arrays are not copied, and arrive in aligned buffers of their own."""
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes > MAX_COPIED_BYTES:
            buffers.append(raw)
        return raw.nbytes <= MAX_COPIED_BYTES

    return [pickle.dumps(tiles, 5, buffer_callback=is_in_band), *buffers]


async def _write_frames(comm: Comm, frames: Frames) -> None:
    """Dask's own framing would take several times as long as a small tile's whole trip."""
    if not isinstance(comm, TCP):
        await comm.write(list(map(bytes, frames)))
    elif stream := comm.stream:
        sizes = struct.pack(f"!{len(frames) + 1}Q", len(frames), *map(len, frames))
        for frame in (b"".join([sizes, *frames[:1]]), *frames[1:]):
            stream.write(frame)


async def _read_frames(comm: Comm) -> Frames:
    if not isinstance(comm, TCP):
        return list(await comm.read())
    try:
        if (stream := comm.stream) is None:
            raise StreamClosedError
        (count,) = struct.unpack("!Q", await stream.read_bytes(8))
        sizes = struct.unpack(f"!{count}Q", await stream.read_bytes(8 * count)) if count else ()
        return [await read_bytes_rw(stream, size) for size in sizes]
    except OSError as error:
        comm.abort()
        raise CommClosedError(error) from None
