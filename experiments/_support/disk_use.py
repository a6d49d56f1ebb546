"""Watches how much disk the nodes of a local cluster take. It needs Linux."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _disk_bytes(folder: Path, pid: int) -> int:
    """The files in the folder, and those with no name that the process holds open."""
    total = 0
    for path in (*folder.rglob("*"), *Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            status = path.stat()
            total += status.st_size * (folder in path.parents or not status.st_nlink)
    return total


@contextmanager
def sampling_disks(folder: Path, pids: list[int]) -> Iterator[list[int]]:
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            with suppress(OSError):
                samples.extend(_disk_bytes(folder, pid) for pid in pids)

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
