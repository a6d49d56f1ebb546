"""A batch's tiles from one worker to another, as a stream within one call.

A call for each tile would cost several times as much, and its answer would tell nothing new.
"""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from distributed.comm.core import Comm
from distributed.comm.tcp import TCP
from distributed.core import ConnectionPool

from cumulon.runtime.backends.dask.transport.frames import (
    Frames,
    frames_of,
    without_first,
    write_frames,
)
from cumulon.runtime.backends.dask.transport.parcels import tile_in
from cumulon.runtime.worker.mail.outbox import Letter
from cumulon.runtime.worker.run_tiles import TileUnavailable


class DaskLink:
    """For any thread. A letter with no tiles ends the stream."""

    def __init__(
        self, pool: ConnectionPool, loop: asyncio.AbstractEventLoop, peer: str, **call: Any
    ) -> None:
        self._pool, self._loop, self._peer = pool, loop, peer
        self._call = {"op": "cumulon_link", **call}
        self._waiting = asyncio.Queue[tuple[Frames, Future[None]]]()
        self._unwritten, self._is_closed, self._lock = 0, False, threading.Lock()
        self._socket: socket.socket | None = None
        """Without TLS, the sender writes what it can itself, which saves waking the event loop."""
        self.ended: Future[None] = asyncio.run_coroutine_threadsafe(self._stream(), loop)

    def send(self, letter: Letter) -> Future[None] | None:
        frames = letter.encoded = letter.encoded or frames_of(letter.mail)
        with self._lock:
            if self._socket and not self._unwritten:
                # The event loop meets any error again, and reports it.
                with suppress(OSError):
                    frames = without_first(self._socket.sendmsg(frames), frames)
            if not frames:
                return None
            self._unwritten += 1
            written = Future[None]()
            self._loop.call_soon_threadsafe(self._waiting.put_nowait, (frames, written))
            return written

    def close(self) -> None:
        self._is_closed = True
        self.send(Letter([]))

    async def _stream(self) -> None:
        try:
            await self._pool
            comm = await self._pool.connect(self._peer)
            writing = asyncio.ensure_future(self._write(comm))
            try:
                # Reading from the start shows a break at once, and not only at the next write.
                if (answer := await comm.read()) != {} or not self._is_closed:
                    tile_in(answer)
                    raise TileUnavailable(f"{self._peer} refused the tiles: {answer}")
            except BaseException:
                comm.abort()
                raise
            finally:
                writing.cancel()
                with self._lock:
                    if self._socket:
                        self._socket.close()
                self._pool.reuse(self._peer, comm)
        except OSError as error:
            raise TileUnavailable(f"{self._peer} did not answer: {error!r}") from None

    async def _write(self, comm: Comm) -> None:
        try:
            await comm.write(self._call)
            if type(comm) is TCP and comm.stream:
                await comm.stream.write(b"")
                # A descriptor of its own, which the event loop cannot close in mid-write.
                self._socket = comm.stream.socket.dup()
            while True:
                await self._write_next(comm)
        except Exception:
            comm.abort()

    async def _write_next(self, comm: Comm) -> None:
        frames, written = await self._waiting.get()
        await write_frames(comm, frames)
        with self._lock:
            self._unwritten -= 1
        written.set_result(None)
