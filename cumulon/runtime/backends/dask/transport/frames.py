"""Tiles as bytes on a connection. Dask's own framing would take several times as long as a small
tile's whole trip."""

import pickle
import struct
from typing import Any

from distributed.comm.core import Comm, CommClosedError
from distributed.comm.tcp import TCP, read_bytes_rw
from tornado.iostream import StreamClosedError

from cumulon.runtime.worker.mail.inbox import Mail

MAX_COPIED_BYTES = 2**15
_HEAD = struct.Struct("!QQ")
"""The length of the pickle, and how many buffers follow it."""

Frames = list[Any]


def frames_of(mail: Mail) -> Frames:
    """Large arrays are not copied, and arrive in aligned buffers of their own."""
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes > MAX_COPIED_BYTES:
            buffers.append(raw)
        return raw.nbytes <= MAX_COPIED_BYTES

    pickled = pickle.dumps(mail, 5, buffer_callback=is_in_band)
    sizes = struct.pack(f"!{len(buffers)}Q", *map(len, buffers))
    return [_HEAD.pack(len(pickled), len(buffers)) + pickled + sizes, *buffers]


def without_first(nbytes: int, frames: Frames) -> Frames:
    for at, frame in enumerate(frames):
        if nbytes < len(frame):
            return [memoryview(frame)[nbytes:], *frames[at + 1 :]]
        nbytes -= len(frame)
    return []


async def write_frames(comm: Comm, frames: Frames) -> None:
    """Returns once the system has all of them."""
    if not isinstance(comm, TCP):
        await comm.write(list(map(bytes, frames)))
    elif stream := comm.stream:
        await [stream.write(frame) for frame in frames][-1]


async def read_mail(comm: Comm) -> Mail:
    if isinstance(comm, TCP):
        pickled, *buffers = await _read_stream(comm)
    else:
        first, *buffers = await comm.read()
        pickled = first[_HEAD.size :]
    mail: Mail = pickle.loads(pickled, buffers=buffers)
    return mail


async def _read_stream(comm: TCP) -> Frames:
    try:
        if (stream := comm.stream) is None:
            raise StreamClosedError
        length, count = _HEAD.unpack(await stream.read_bytes(_HEAD.size))
        pickled = await stream.read_bytes(length + 8 * count)
        sizes = struct.unpack_from(f"!{count}Q", pickled, length)
        return [pickled, *[await read_bytes_rw(stream, size) for size in sizes]]
    except OSError as error:
        comm.abort()
        raise CommClosedError(error) from None
