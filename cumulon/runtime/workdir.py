"""A work directory: what a run keeps on disk so that another can finish it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cumulon.plans.plan import Plan
from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.files import (
    PathLike,
    as_path,
    check_folder,
    make_folder,
    read_document,
    write_document,
)

FORMAT_VERSION = 1
_MANIFEST, _VERDICTS, _TILES = "run.json", "verdicts.txt", "tiles"
_LOCK = "run.lock"
_WHAT = "work directory"


@dataclass(frozen=True)
class Manifest:
    program: str
    """A hash of the operations, with their constants and seeds."""
    inputs: tuple[str, ...]
    """For each, what tells its contents from others."""
    plan: Plan
    """Fixes the arithmetic, whatever cluster goes on with it."""


def unfinished_run(
    folder: PathLike | None, resume: bool, identity: tuple[str, tuple[str, ...]] | None
) -> Manifest | None:
    """The one in `folder`, if any. Refuses a folder that is not this program's to use."""
    if folder is None or identity is None:
        if resume:
            raise BadValueError("resuming needs the work directory: give workdir= or --workdir")
        return None
    program, inputs = identity
    check_folder(folder := as_path(folder, _WHAT))
    if not (folder / _MANIFEST).exists():
        if any((folder / name).exists() for name in (_TILES, _VERDICTS)):
            raise FileError(f"the {_WHAT} {folder} has other files named {_TILES} or {_VERDICTS}")
        return None
    if not resume:
        raise BadValueError(
            f"the {_WHAT} {folder} holds an unfinished run. Go on with it by --resume or "
            "resume=True, or remove the folder"
        )
    manifest = read_document(folder / _MANIFEST, _WHAT, FORMAT_VERSION, Manifest)
    if manifest.program != program:
        raise BadValueError(
            f"the {_WHAT} {folder} belongs to another program ({manifest.plan.program}). Constants "
            "and seeds count too, so a random matrix needs a seed"
        )
    for number, (then, now) in enumerate(zip(manifest.inputs, inputs, strict=False), 1):
        if then != now:
            raise BadValueError(f"the {_WHAT} {folder} was made with other data in input {number}")
    return manifest


class Workdir:
    def __init__(self, folder: Path) -> None:
        self.tiles = folder / _TILES
        self._journal = folder / _VERDICTS
        self._journal.touch()
        marks = self._journal.read_bytes()
        if marks.strip(b"01"):
            raise BadValueError(f"{self._journal} is damaged")
        self.verdicts = [mark == ord("1") for mark in marks]

    @property
    def last_instance(self) -> int | None:
        names = (path.name for path in self.tiles.glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=None)

    def note(self, verdicts: Sequence[bool]) -> None:
        """Journal the new ones, before anything that follows from them is stored."""
        if new := verdicts[len(self.verdicts) :]:
            with self._journal.open("ab") as journal:
                journal.write(bytes(ord("0") + verdict for verdict in new))
                journal.flush()
                os.fsync(journal.fileno())
            self.verdicts += new


@contextmanager
def open_workdir(folder: PathLike, manifest: Manifest) -> Iterator[Workdir]:
    """Locked while in use. Its files are removed on success, and kept otherwise."""
    folder = make_folder(folder).absolute()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise FileError(f"the {_WHAT} {folder} is in use by another run") from None
        if not (folder / _MANIFEST).exists():
            write_document(folder / _MANIFEST, _WHAT, FORMAT_VERSION, manifest)
        yield Workdir(folder)
        shutil.rmtree(folder / _TILES, ignore_errors=True)
        (folder / _VERDICTS).unlink()
        (folder / _MANIFEST).unlink()
    (folder / _LOCK).unlink(missing_ok=True)
