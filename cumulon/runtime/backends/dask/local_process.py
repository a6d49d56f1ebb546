"""A process of a LocalCluster: run this module with `FOLDER NUMBER [NAME SLOTS]`.

Without a name it is the scheduler. It starts once it has read the cluster's secret from standard
input, and prints its address. When standard input closes the driver is gone, and the process cleans
up and exits.
"""

import asyncio
import gc
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
from distributed import Scheduler, Worker

# Imported while the scheduler is still starting, instead of at the first task.
import cumulon.runtime.backends.dask.plugins.scheduler_plugin  # noqa: F401
from cumulon.runtime.backends.dask.transport.private_sockets import SCHEDULER_NUMBER, SCHEME, Access

LEAVE_SECONDS = 5.0
_REMOVE_FOLDER = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)"
_driver_is_gone = threading.Event()


class _Scheduler(Scheduler):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Any user of the computer could reach it."""


class _Worker(Worker):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Any user of the computer could reach it."""


def _watch_driver(loop: asyncio.AbstractEventLoop, folder: str) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    _driver_is_gone.set()
    # If the loop has closed, `main` does it.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(_leave, folder)
    time.sleep(LEAVE_SECONDS)
    # Still here: the loop is stuck, as on a hung disk, or Python's own file is gone.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _leave(folder: str) -> NoReturn:
    """For the main thread only: from another, the process would look ended before it is."""
    # A frozen node cannot see that the driver is gone.
    for process in psutil.process_iter(["cmdline", "status"]):
        is_ours = (process.info["cmdline"] or [])[3:5] == [__spec__.name, folder]
        if is_ours and process.info["status"] == psutil.STATUS_STOPPED:
            with suppress(psutil.Error):
                process.kill()
    # A new program has none of our threads, which could spill a tile and make the folder again.
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _REMOVE_FOLDER, folder])


async def _serve(access: Access, number: int, worker: list[str]) -> None:
    listen: dict[str, Any] = {"protocol": SCHEME, "host": access.folder.name, "port": number}
    listen |= {"security": access}
    server: Any
    if worker:
        name, slots = worker
        scheduler = access.address_of(SCHEDULER_NUMBER)
        # Tiles are not Dask's data, so its memory manager could only pause the worker for good.
        server = _Worker(scheduler, name=name, nthreads=int(slots), memory_limit=0, **listen)
    else:
        server = _Scheduler(dashboard=False, **listen)
    loop = asyncio.get_running_loop()
    threading.Thread(target=_watch_driver, args=[loop, str(access.folder)], daemon=True).start()
    await server
    print(server.address, flush=True)
    await server.finished()


def main(folder: str, number: str, *worker: str) -> None:
    if not (secret := sys.stdin.readline().strip()):
        _leave(folder)
    # Once the folder is removed, Python would fall back on the system's.
    tempfile.tempdir = folder
    # What is imported stays for good, so no collection need walk it.
    gc.freeze()
    try:
        asyncio.run(_serve(Access(Path(folder), secret), int(number), list(worker)))
    finally:
        if _driver_is_gone.is_set():
            _leave(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
