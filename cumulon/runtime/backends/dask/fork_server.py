"""Starts the processes of local clusters by forking one that has imported Dask already.

The import takes about a second, and a fork a few milliseconds. The forkserver of `multiprocessing`
does not serve: its processes import the user's script, which would then need a `__main__` guard.

This is the driver's side, and `local_process` is the server's.
"""

import os
import resource
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Hashable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from threading import Lock
from typing import IO, Literal

import psutil

from cumulon.plans.resources import Machine
from cumulon.runtime.backends.dask.environment import read_at_start_up
from cumulon.tiles.errors import RunError

Report = Literal["pid", "address", "exit status"]
"""What the driver hears of a process, in this order. The server sends the exit status."""


@dataclass(frozen=True)
class ProcessSpec:
    """It travels over a socket, because other users could read the secret in a command line."""

    folder: Path
    secret: str
    socket_number: int
    worker_name: str | None
    """None for the scheduler."""
    slots: int
    environment: dict[str, str]
    working_folder: Path
    umask: int
    pace: Machine | None = None

    @property
    def log(self) -> Path:
        return self.folder / "log"


class ForkedProcess:
    """A scheduler or a worker. It is a child of the fork server, and ends when the driver does."""

    def __init__(self, spec: ProcessSpec) -> None:
        self._log, self._receiving = spec.log, Lock()
        spec.log.touch()
        self._server: _ForkServer | None = server_for(spec.environment)
        self._connection, theirs = Pipe()
        try:
            # If the server has died, `_receive` says why.
            with suppress(ConnectionError):
                with theirs:
                    socket.send_fds(self._server.requests, [b"f"], [theirs.fileno()])
                self._connection.send(spec)
            self.pid = int(self._receive("pid"))
        except BaseException:
            # After Ctrl-C, this makes the process end as soon as it has started.
            self._connection.close()
            raise
        try:
            # Unlike a bare pid, this is never mistaken for a later process.
            self._process = psutil.Process(self.pid)
        except psutil.NoSuchProcess:
            self.wait_for_address()
            raise RunError("a process of the local cluster ended while starting") from None

    @property
    def is_alive(self) -> bool:
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def wait_for_address(self) -> str:
        return str(self._receive("address"))

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def wait_for_exit(self) -> None:
        with self._receiving, self._connection, suppress(EOFError, OSError):
            while True:
                self._connection.recv()
        self._server = None

    def _receive(self, expected: Report) -> int | str:
        try:
            with self._receiving:
                message: tuple[Report, int | str] = self._connection.recv()
        except (EOFError, OSError):
            cause = self._server.cause_of_exit() if self._server else "it was removed"
        else:
            report, value = message
            if report == expected:
                return value
            with self._log.open("rb") as log:
                cause = _cause_of_exit(int(value), log)
        raise RunError(f"a process of the local cluster ended while starting: {cause}")


class _ForkServer:
    """It ends with the driver, or once no running process refers to it."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.requests, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps a user's random.py or numpy.py in the working folder from being imported.
                [sys.executable, "-P", "-m", f"{__package__}.server_start"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                env=environment,
                # Ctrl-C then reaches the driver alone, which ends the others in good order.
                start_new_session=True,
            )
        # Not at exit, when clusters may still be open.
        weakref.finalize(self, _stop, self.process, self.requests, self._log).atexit = False

    def cause_of_exit(self) -> str:
        try:
            return _cause_of_exit(self.process.wait(timeout=5), self._log)
        except subprocess.TimeoutExpired:
            return "its connection was closed"


_servers: MutableMapping[Hashable, _ForkServer] = weakref.WeakValueDictionary()
"""By what their processes inherit. Clusters that are open at the same time share one."""
_servers_lock = Lock()


def server_for(environment: dict[str, str]) -> _ForkServer:
    """If there is none yet, this starts one and does not wait for it."""
    key = _inherited_settings(environment)
    with _servers_lock:
        server = _servers.get(key)
        if server is None or server.process.poll() is not None:
            server = _servers[key] = _ForkServer(environment)
    return server


def _inherited_settings(environment: dict[str, str]) -> Hashable:
    """What a forked process takes from its server, where a new one would from the driver."""
    limits = (resource.RLIMIT_NOFILE, resource.RLIMIT_AS, resource.RLIMIT_FSIZE)
    return (
        frozenset(read_at_start_up(environment).items()),
        tuple(map(resource.getrlimit, limits)),
        frozenset(os.sched_getaffinity(0)) if sys.platform == "linux" else None,
        os.nice(0),
        os.geteuid(),
        os.getpid(),
    )


def umask_in(folder: Path) -> int:
    """`os.umask` would change it for all threads. The probe goes in a cluster's folder, because
    that is removed even if the driver is killed here."""
    (probe := folder / "probe").touch(0o777)
    mode = probe.stat().st_mode
    probe.unlink()
    return ~mode & 0o777


def _cause_of_exit(status: int, log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines and status > 0 else f"exit status {status}"


def _stop(process: subprocess.Popen[bytes], requests: socket.socket, log: IO[bytes]) -> None:
    with process, requests, log:
        process.kill()
