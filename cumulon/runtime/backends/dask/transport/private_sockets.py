"""A Dask transport for one user's processes on one computer.

It uses Unix sockets in a folder that only its owner can enter, and each connection starts with the
cluster's secret. Unlike TLS, that costs a tile nothing. The address `private://NAME:7` stands for
the socket `7.sock`.
"""

import asyncio
import hmac
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Security
from distributed.comm.addressing import parse_host_port
from distributed.comm.core import BaseListener, Comm, Connector, FatalCommClosedError
from distributed.comm.registry import backends
from distributed.comm.tcp import MAX_BUFFER_SIZE, TCP, BaseTCPBackend
from tornado.iostream import IOStream
from tornado.netutil import add_accept_handler

SCHEME = "private"
SCHEDULER_NUMBER = 1
BACKLOG = 2048
BUFFER_BYTES = 2**22
MAX_PATH_BYTES = 100


class Access(Security):
    """What a process needs to reach the others."""

    def __init__(self, folder: Path, secret: str) -> None:
        super().__init__(require_encryption=False)  # type: ignore[no-untyped-call]
        self.folder, self.secret = folder, secret

    def address_of(self, number: int) -> str:
        return f"{SCHEME}://{self.folder.name}:{number}"

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return {"access": self}

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return {"access": self}


class _Socket(socket.socket):
    def setsockopt(self, level: int, *option: Any) -> None:
        """Dask sets TCP's options on every stream."""
        if level == socket.SOL_SOCKET:
            super().setsockopt(level, *option)


class _Connector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Comm:
        if (access := arguments.get("access")) is None:
            raise FatalCommClosedError("a local cluster takes only the process that started it")
        stream = _stream(connection := _Socket(socket.AF_UNIX))
        try:
            with _path_of(access, address) as path:
                connection.connect(path)
            connection.sendall(access.secret.encode())
        except OSError:
            stream.close()
            raise
        peer = f"{SCHEME}://{address}"
        return TCP(stream, peer, peer, deserialize)


class _Listener(BaseListener):
    prefix = f"{SCHEME}://"

    def __init__(
        self,
        address: str,
        handle: Callable[[Comm], Awaitable[None]],
        deserialize: bool,
        access: Access,
        allow_offload: bool = True,
        **_: object,
    ) -> None:
        super().__init__()
        self._address, self._handle, self._access = address, handle, access
        self._deserialize, self._allow_offload = deserialize, allow_offload
        self._serving: set[asyncio.Task[None]] = set()

    @property
    def listen_address(self) -> str:
        return self.prefix + self._address

    @property
    def contact_address(self) -> str:
        return self.listen_address

    async def start(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        with _path_of(self._access, self._address) as path:
            self._socket.bind(path)
        self._socket.listen(BACKLOG)
        self._stop_accepting = add_accept_handler(self._socket, self._accept)

    def stop(self) -> None:
        if self._socket.fileno() >= 0:
            self._stop_accepting()
            self._socket.close()

    def _accept(self, connection: socket.socket, _: object) -> None:
        serving = asyncio.create_task(self._serve(_stream(_Socket(fileno=connection.detach()))))
        self._serving.add(serving)
        serving.add_done_callback(self._serving.discard)

    async def _serve(self, stream: IOStream) -> None:
        secret = self._access.secret.encode()
        with suppress(OSError):
            # Dask unpickles what it reads, so it gets nothing before this.
            if not hmac.compare_digest(await stream.read_bytes(len(secret)), secret):
                stream.close()
                return
            comm = TCP(stream, self.listen_address, self.listen_address, self._deserialize)
            comm.allow_offload = self._allow_offload
            await self.on_connection(comm)
            await self._handle(comm)


class _Backend(BaseTCPBackend):
    _connector_class = _Connector
    _listener_class = _Listener

    def resolve_address(self, loc: str) -> str:
        return loc


def _stream(connection: _Socket) -> IOStream:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
    return IOStream(connection, max_buffer_size=int(MAX_BUFFER_SIZE))


@contextmanager
def _path_of(access: Access, address: str) -> Iterator[str]:
    name = f"{parse_host_port(address)[1]}.sock"
    if len(os.fsencode(access.folder / name)) <= MAX_PATH_BYTES:
        yield str(access.folder / name)
        return
    # A socket's path must be short, and Linux has a short one for any open folder.
    folder = os.open(access.folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


backends[SCHEME] = _Backend()
