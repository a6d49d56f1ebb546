"""Putting a finished file or folder in the place of an older output."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from cumulon.tiles.errors import FileError
from cumulon.tiles.formats.conventions import PARQUET_MANIFEST
from cumulon.tiles.units import format_bytes

_LOCK = "in-use"
_PARQUET_FILE = re.compile(
    rf"[^/]*\.parquet|\.[^/]*\.crc|_SUCCESS|_(common_)?metadata|{re.escape(PARQUET_MANIFEST)}"
)
_ZARR_ARRAY_FILE = re.compile(r"zarr\.json|\.zarray|\.zattrs|(c|\d+)([./]\d+)*")


@contextmanager
def draft_folder(draft: Path) -> Iterator[None]:
    """Locked while in use, so that a later run can tell the draft of a killed one and remove it."""
    for lock in draft.parent.glob(f".draft-*/{_LOCK}"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)
    draft.mkdir()
    try:
        # Others see the lock only once it is held.
        with FileLock(draft / "unnamed"):
            (draft / "unnamed").rename(draft / _LOCK)
            yield
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_free_space(path: Path, needed_bytes: float) -> None:
    free_bytes = shutil.disk_usage(next(filter(Path.exists, path.parents))).free
    if needed_bytes > free_bytes:
        raise FileError(
            f"cannot write {path}: it needs about {format_bytes(needed_bytes)}, "
            f"and the disk has {format_bytes(free_bytes)} free"
        )


def check_replaceable(path: Path) -> None:
    """A folder may only be replaced if it holds one Zarr array or Parquet table, and no more."""
    if not path.is_dir():
        return
    is_zarr = (path / "zarr.json").exists() or (path / ".zarray").exists()
    belongs = _ZARR_ARRAY_FILE if is_zarr else _PARQUET_FILE
    for found in path.rglob("*"):
        name = found.relative_to(path).as_posix()
        if not belongs.fullmatch(name) and found.name != ".DS_Store":
            raise FileError(
                f"cannot write {path}: it is a folder, and not a Zarr or Parquet output, "
                f"since it holds {name}"
            )


def put_in_place(finished: Path, path: Path) -> None:
    if not os.path.lexists(path) or not (finished.is_dir() or path.is_dir()):
        finished.replace(path)
        return
    # No portable call swaps folders. The older one waits outside the draft, which is always
    # removed, so that it outlives even a failure to move it back.
    older = path.with_name(f".older-{uuid.uuid4().hex[:12]}")
    try:
        path.rename(older)
        finished.rename(path)
    finally:
        if os.path.lexists(older):
            older.rename(finished if os.path.lexists(path) else path)
