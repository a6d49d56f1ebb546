"""The fork server of local clusters, and the schedulers and workers that it forks.

Standard input is a socket. For each process, the driver sends a connection over it, and a
`ProcessSpec` over that connection. When standard input closes the driver is gone, so the server
kills its processes and removes their clusters' folders.
"""

import asyncio
import gc
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import dask
from distributed import Scheduler, Worker
from distributed.versions import get_versions

# Imported once here, instead of by each process at its first task.
import cumulon.runtime.backends.dask.plugins.scheduler_plugin  # noqa: F401
from cumulon.runtime.backends.dask.fork_server import ProcessSpec
from cumulon.runtime.backends.dask.transport.private_sockets import SCHEDULER_NUMBER, SCHEME, Access

OFTEN_NEEDED_MODULES = "scipy.sparse", "scipy.special"
"""Imported from a server's second cluster on. The first would only start later for them."""


class _Scheduler(Scheduler):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Any user of the computer could reach it."""


class _Worker(Worker):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Any user of the computer could reach it."""


class _Server:
    """It has one thread, which makes forking safe."""

    def __init__(self) -> None:
        self._requests = socket.socket(fileno=os.dup(sys.stdin.fileno()))
        self._children: dict[BaseProcess, Connection] = {}
        self._folders: set[Path] = set()

    def serve(self) -> None:
        try:
            while self._handle_next_events():
                pass
        finally:
            # SIGKILL also ends a process that is stopped, or stuck on a hung disk.
            for child in self._children:
                child.kill()
            for child in self._children:
                child.join()
            for folder in self._folders:
                shutil.rmtree(folder, ignore_errors=True)

    def _handle_next_events(self) -> bool:
        """False once the driver is gone."""
        ready = wait([self._requests, *(child.sentinel for child in self._children)])
        for child in [child for child in self._children if child.sentinel in ready]:
            child.join()
            with self._children.pop(child) as driver, suppress(ConnectionError):
                driver.send(("exit status", child.exitcode))
        if self._requests not in ready:
            return True
        _, descriptors, *_ = socket.recv_fds(self._requests, 1, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self._fork(Connection(descriptor))
        return bool(descriptors)

    def _fork(self, driver: Connection) -> None:
        try:
            spec: ProcessSpec = driver.recv()
        except (EOFError, OSError):
            return  # The driver was interrupted.
        if self._folders and spec.folder not in self._folders:
            for name in OFTEN_NEEDED_MODULES:
                import_module(name)
        self._folders = {folder for folder in self._folders if folder.exists()} | {spec.folder}
        # What is imported stays for good. A collection would only walk it, and copy its pages.
        gc.freeze()
        gc.enable()
        forking = multiprocessing.get_context("fork")
        child = forking.Process(target=self._run_child, args=[spec, driver, os.getpid()])
        try:
            child.start()
        except OSError as error:
            # The other processes go on.
            with driver, suppress(OSError):
                with spec.log.open("a") as log:
                    print(error, file=log)
                driver.send(("exit status", 1))
        else:
            self._children[child] = driver

    def _run_child(self, spec: ProcessSpec, driver: Connection, server_pid: int) -> None:
        self._requests.close()
        for connection in self._children.values():
            connection.close()
        os.setsid()
        driver.send(("pid", os.getpid()))
        _adopt_settings(spec)
        watching = spec.folder, driver, server_pid
        threading.Thread(target=_exit_with_driver, args=watching, daemon=True).start()
        asyncio.run(_run_dask(spec, driver))


def _adopt_settings(spec: ProcessSpec) -> None:
    with spec.log.open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.chdir(spec.working_folder)
    os.umask(spec.umask)
    folder = str(spec.folder)
    os.environ.clear()
    os.environ.update(spec.environment, TMPDIR=folder, DASK_TEMPORARY_DIRECTORY=folder)
    dask.config.set({"temporary-directory": folder})
    # Once the folder is removed, Python would fall back on the system's.
    tempfile.tempdir = folder


def _exit_with_driver(folder: Path, driver: Connection, server_pid: int) -> None:
    """For a driver that gave this process up as it started, and for a server that was killed."""
    driver.poll(None)
    if os.getppid() != server_pid:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _run_dask(spec: ProcessSpec, driver: Connection) -> None:
    access = Access(spec.folder, spec.secret)
    listen: dict[str, Any] = {"protocol": SCHEME, "host": spec.folder.name, "security": access}
    listen["port"] = spec.socket_number
    server: Any
    if spec.worker_name is None:
        server = _Scheduler(dashboard=False, **listen)
    else:
        scheduler, name = access.address_of(SCHEDULER_NUMBER), spec.worker_name
        # Tiles are not Dask's data, so its memory manager could only pause the worker for good.
        server = _Worker(scheduler, name=name, nthreads=spec.slots, memory_limit=0, **listen)
        server.pace = spec.pace
    await server
    driver.send(("address", server.address))
    await server.finished()


def serve() -> None:
    # Each process reports these to its peers, and now finds them cached.
    get_versions()
    _Server().serve()
