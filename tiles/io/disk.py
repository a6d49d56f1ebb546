"""Locks, flushes and permissions on a local disk."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

OWNER_ONLY = 0o700
ANY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@contextmanager
def locked(path: Path, waits: bool = True) -> Iterator[None]:
    """Hold the lock file `path`, and remove it afterwards. The lock ends with its process.

    Unless it `waits`, a lock that is taken raises TimeoutError.
    """
    from filelock import FileLock

    # Whoever may write in the folder must be able to wait for it.
    with FileLock(path, timeout=-1 if waits else 0, mode=0o666):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk, where it outlives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_flush(file: IO[bytes], start: int) -> None:
    """Have the system begin to write what lies between `start` and the file's position, so that a
    later `flush` has less to wait for."""
    file.flush()
    with suppress(OSError, AttributeError):
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)


def tree(path: Path) -> list[Path]:
    """A file; or a folder, after all that it holds."""
    return [*path.rglob("*"), path] if path.is_dir() and not path.is_symlink() else [path]


def is_read_only(path: Path) -> bool:
    """The mode counts too, since the system lets root write anything."""
    return not (path.stat().st_mode & ANY_WRITE and os.access(path, os.W_OK))


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access list of `old`, as far as this user may."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if not new.is_dir():
        # New contents must not run with the old file's rights.
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if old.is_dir() != new.is_dir():
        mode = mode | (mode & 0o444) >> 2 if new.is_dir() else mode & 0o666
    with suppress(OSError):
        os.chown(new, status.st_uid, -1)
    with suppress(OSError, AttributeError):
        os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))
    try:
        os.chown(new, -1, status.st_gid)
    except OSError:
        # Another group must not gain what the old one had.
        mode &= ~stat.S_IRWXG
    with suppress(PermissionError):
        new.chmod(mode | OWNER_ONLY if new.is_dir() else mode)


def make_writable(folder: Path) -> None:
    """Let its owner write in it. A link is not followed."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchmod(descriptor, os.fstat(descriptor).st_mode | stat.S_IWUSR)
    finally:
        os.close(descriptor)


def remove_tree(folder: Path) -> None:
    """Remove all that can be removed, read-only folders included."""
    # By descriptor, so that a link which appears meanwhile is not followed.
    with suppress(OSError):
        for _, _, _, descriptor in os.fwalk(folder):
            with suppress(OSError):
                os.fchmod(descriptor, OWNER_ONLY)
    shutil.rmtree(folder, ignore_errors=True)
