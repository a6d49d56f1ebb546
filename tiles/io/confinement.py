"""Keeps a job's reads and writes inside some folders, whatever links are swapped meanwhile.

A path that was checked can lead elsewhere a moment later. So its links are resolved, the result is
checked and then opened without following any link, and the work is done through that descriptor.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from cumulon.tiles.errors import CumulonError, FileError
from cumulon.tiles.io.disk import OWNER_ONLY, locked
from cumulon.tiles.io.files import make_folder, writing

_SCRATCH_PREFIXES = ".draft-", ".cumulon-commit"


class Forbidden(CumulonError, PermissionError):
    """An action or a path that the user is not allowed."""


@dataclass(frozen=True)
class Confinement:
    """The folders that a job may use. None of its paths holds a symbolic link."""

    folders: tuple[Path, ...]
    barred: Path
    """Forbidden even inside one of the folders."""
    outputs: frozenset[Path] = frozenset()
    """Nothing else may be replaced or removed, except the hidden files of a commit."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Confine the files that this thread loads, wherever they are read, and its outputs."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def allows(self, real: Path) -> bool:
        return any(map(real.is_relative_to, self.folders)) and not real.is_relative_to(self.barred)

    def may_change(self, real: Path) -> bool:
        is_scratch = any(part.startswith(_SCRATCH_PREFIXES) for part in real.parts)
        return self.allows(real) and (real in self.outputs or is_scratch)

    @contextmanager
    def pinned(self, path: Path) -> Iterator[Path]:
        """Yield a path that leads to what `path` leads to now, until the context ends."""
        if not self.allows(real := Path(os.path.realpath(path))):
            raise _outside(path)
        with _handle_of(real) as handle:
            yield handle


_current: ContextVar[Confinement | None] = ContextVar("confinement", default=None)


def current_confinement() -> Confinement | None:
    return _current.get()


@contextmanager
def pinned(path: Path) -> Iterator[Path]:
    """`Confinement.pinned`, or the path itself where there is no confinement."""
    confinement = current_confinement()
    with confinement.pinned(path) if confinement else nullcontext(path) as handle:
        yield handle


@contextmanager
def pinned_name(path: Path) -> Iterator[Path]:
    """Pins the folder only. For calls that do not follow a link at `path`, such as a rename."""
    if (confinement := current_confinement()) is None:
        yield path
        return
    folder = Path(os.path.realpath(path.parent))
    if not confinement.may_change(folder / path.name):
        raise _outside(path)
    with _handle_of(folder) as handle:
        yield handle / path.name


def rename(source: Path, target: Path) -> None:
    with pinned_name(source) as old, pinned_name(target) as new:
        old.rename(new)


def unlink(path: Path) -> None:
    with pinned_name(path) as name:
        name.unlink(missing_ok=True)


@contextmanager
def locked_in_place(path: Path, waits: bool = True) -> Iterator[None]:
    """The same lock as `locked`, which would resolve a pinned path again and so is unsafe here."""
    if current_confinement() is None:
        with locked(path, waits):
            yield
        return
    import fcntl

    with pinned_name(path) as name:
        while True:
            with ExitStack() as cleanup:
                with suppress(FileExistsError), name.open("x") as created:
                    os.fchmod(created.fileno(), 0o666)
                try:
                    descriptor = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
                except FileNotFoundError:
                    continue
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                # Its last holder has removed it, if it has no name.
                if os.fstat(descriptor).st_nlink:
                    cleanup.callback(name.unlink, missing_ok=True)
                    yield
                    return


def make_folders(folder: Path) -> Path:
    if current_confinement() is None:
        return make_folder(folder)
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            with writing(each), pinned(each.parent) as parent:
                (parent / each.name).mkdir(exist_ok=True)
    return folder


@contextmanager
def private_folder(folder: Path) -> Iterator[Path]:
    """Make a folder, and yield a path to it under which no other user can swap anything."""
    with pinned_name(folder) as name:
        name.mkdir(OWNER_ONLY)
    with pinned(folder) as handle:
        if current_confinement() and not _is_new_and_private(handle):
            raise Forbidden(f"{folder} was replaced, or its disk keeps no folder from other users")
        yield handle


def _is_new_and_private(folder: Path) -> bool:
    found = folder.stat()
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or any(folder.iterdir()):
        return False
    # A network disk may know this process as another user, so a new file tells which.
    with (probe := folder / "probe").open("x") as file:
        probe.unlink()
        return found.st_uid == os.fstat(file.fileno()).st_uid


@contextmanager
def _handle_of(real: Path) -> Iterator[Path]:
    # O_PATH needs no right to read, so it also passes folders that may only be searched.
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK
    with ExitStack() as descriptors:
        descriptor = None
        for part in real.parts:
            descriptor = os.open(part, flags, dir_fd=descriptor)
            descriptors.callback(os.close, descriptor)
            found = os.fstat(descriptor)
            if not (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)):
                raise Forbidden(f"{real} is not, or is no longer, a plain file or folder")
        # Linux's name for a descriptor, which the user's other processes can use too; and macOS's.
        handles = f"/proc/{os.getpid()}/fd/{descriptor}", f"/.vol/{found.st_dev}/{found.st_ino}"
        if (handle := next(filter(Path.exists, map(Path, handles)), None)) is None:
            raise FileError("jobs cannot be kept inside local folders here: /proc is not mounted")
        yield handle


def _outside(path: Path) -> Forbidden:
    return Forbidden(f"{path} leads outside the places that this job may use")
