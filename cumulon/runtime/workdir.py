"""A work directory: what a run keeps on disk so that another can finish it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from cumulon.plans.plan import Plan
from cumulon.tiles.errors import BadValueError, FileError, RunError
from cumulon.tiles.files import (
    PathLike,
    as_path,
    check_folder,
    make_folder,
    read_document,
    write_document,
)
from cumulon.tiles.formats.remote_folder import RemoteFolder

FORMAT_VERSION = 1
MANIFEST, _VERDICTS, TILES_FOLDER = "run.json", "verdicts.txt", "tiles"
_LOCK = "run.lock"
_WHAT = "work directory"
OWN_FOLDER = "cumulon-run"
"""Everything is inside it, so a work directory may hold the user's files too."""
_MARKS = {False: b"again\n", True: b"done!\n"}
"""Too far apart for damage to turn one into the other."""


@dataclass(frozen=True)
class Manifest:
    program: str
    """A hash of the operations, with their constants and seeds."""
    inputs: tuple[str, ...]
    """For each, what tells its contents from others."""
    plan: Plan
    """Fixes the arithmetic, whatever cluster goes on with it."""

    def continued_by(self, plan: Plan | None) -> Plan:
        """The earlier run's tiles and syncs, with what a plan knows of machines and markets."""
        if plan is None or plan.fingerprint != self.plan.fingerprint:
            return self.plan
        kept = "splits", "cuts", "syncs", "sync_every", "densities", "structure"
        return replace(plan, **{name: getattr(self.plan, name) for name in kept})


def unfinished_run(
    folder: PathLike | None,
    resume: bool,
    identity: tuple[str, tuple[str, ...]] | None,
    remote: RemoteFolder | None = None,
) -> Manifest | None:
    """The one in `folder`, if any. Refuses a folder that is not this program's to use."""
    if folder is None or identity is None:
        if resume:
            raise BadValueError("resuming needs the work directory: give workdir= or --workdir")
        return None
    program, inputs = identity
    check_folder(folder := as_path(folder, _WHAT))
    own = folder / OWN_FOLDER
    shown, shown_own = (remote.url_of(""), remote.url_of(OWN_FOLDER)) if remote else (folder, own)
    if not (own / MANIFEST).exists():
        if own.exists() and (not own.is_dir() or {path.name for path in own.iterdir()} - {_LOCK}):
            raise FileError(f"{shown_own} holds other files than a run's; use another {_WHAT}")
        return None
    if not resume:
        raise BadValueError(
            f"the {_WHAT} {shown} holds an unfinished run. Go on with it by --resume or "
            f"resume=True, or remove {shown_own}"
        )
    manifest = read_document(own / MANIFEST, _WHAT, FORMAT_VERSION, Manifest)
    if manifest.program != program:
        raise BadValueError(
            f"the {_WHAT} {shown} belongs to another program ({manifest.plan.program}). Constants "
            "and seeds count too, so a random matrix needs a seed"
        )
    for number, (then, now) in enumerate(zip(manifest.inputs, inputs, strict=False), 1):
        if then != now:
            raise BadValueError(f"the {_WHAT} {shown} was made with other data in input {number}")
    return manifest


class Workdir:
    def __init__(self, folder: Path, remote: RemoteFolder | None = None) -> None:
        """With `remote`, `folder` only stands in for the one in there."""
        self.folder, self.tiles, self.remote = folder, folder / TILES_FOLDER, remote
        self.shown = remote.url_of("") if remote else str(folder.parent)
        self._journal = folder / _VERDICTS
        with _storing(self._journal), self._journal.open("a+b") as journal:
            journal.seek(0)
            # From a damaged verdict on, they are worked out again.
            marks = list(takewhile(lambda mark: mark in _MARKS.values(), journal))
            journal.truncate(sum(map(len, marks)))
        self.verdicts = [mark == _MARKS[True] for mark in marks]

    @property
    def last_instance(self) -> int | None:
        names = (path.name for path in self.tiles.glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=None)

    def publish(self) -> None:
        if self.remote:
            self.remote.upload(self.folder, OWN_FOLDER)

    def note(self, verdicts: Sequence[bool]) -> None:
        """Journal the new ones, before anything that follows from them is stored."""
        if new := verdicts[len(self.verdicts) :]:
            with _storing(self._journal), self._journal.open("ab") as journal:
                journal.write(b"".join(_MARKS[verdict] for verdict in new))
                journal.flush()
                os.fsync(journal.fileno())
            self.verdicts += new


@contextmanager
def open_workdir(
    folder: PathLike, manifest: Manifest, remote: RemoteFolder | None = None
) -> Iterator[Workdir]:
    """Locked while in use. Its files are removed on success, and kept otherwise."""
    folder = make_folder(as_path(folder, _WHAT) / OWN_FOLDER).absolute()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise FileError(f"the {_WHAT} {folder.parent} is in use by another run") from None
        if not (folder / MANIFEST).exists():
            with _storing(folder):
                write_document(folder / MANIFEST, _WHAT, FORMAT_VERSION, manifest)
        workdir = Workdir(folder, remote)
        try:
            yield workdir
        except BaseException:
            workdir.publish()
            raise
        shutil.rmtree(folder / TILES_FOLDER, ignore_errors=True)
        (folder / _VERDICTS).unlink()
        (folder / MANIFEST).unlink()
    (folder / _LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error}. If the disk is full, free some of it"
        ) from None
