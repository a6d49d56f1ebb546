"""Puts several finished outputs in a local folder as one step, even if the process dies.

A journal is written first. Then every older output is moved aside, and only then the new ones are
moved in, so no reader finds some of each. Whoever next finds the journal finishes those moves.
Every change goes through `confinement`, which keeps a job of the queue to its own outputs.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.io.confinement import locked_in_place, pinned, pinned_name, rename, unlink
from cumulon.tiles.io.disk import flush, make_writable, remove_tree
from cumulon.tiles.io.files import format_document, read_document

JOURNAL = ".cumulon-commit.json"
JOURNAL_VERSION = 1
DRAFT_LOCK = "in-use"
_FOLDER_LOCK = ".cumulon-commit.lock"
_DRAFT = re.compile(r"\.draft-[0-9a-f]{12}")
_WHAT = "commit journal"


class Move(NamedTuple):
    place: Path
    old: Path
    """Where the older output is moved to."""
    new: Path | None
    """None for a file that is only removed."""


@dataclass(frozen=True)
class Journal:
    """It holds plain names only, so one that came with a download can move nothing elsewhere."""

    draft: str
    outputs: tuple[str, ...]
    removed: tuple[str, ...]
    older: dict[str, str]
    """The size and time of each file that was there."""

    def __post_init__(self) -> None:
        names = (*self.outputs, *self.removed)
        if not _DRAFT.fullmatch(self.draft) or not all(
            re.fullmatch(r"[^/]+\.\w+", n) for n in names
        ):
            raise BadValueError("it names other files than outputs")

    def moves(self, folder: Path) -> dict[str, Move]:
        moves = {n: Move(folder / n, folder / self.draft / n, None) for n in self.removed}
        for name in self.outputs:
            draft = draft_of(folder, self.draft, name)
            moves[name] = Move(place_of(folder, name), draft / "old", draft / "new")
        return moves

    def folders(self, folder: Path) -> set[Path]:
        return {folder, *(move.place.parent for move in self.moves(folder).values())}


def place_of(folder: Path, name: str) -> Path:
    """An output is written through a symbolic link."""
    return Path(os.path.realpath(folder / name))


def draft_of(folder: Path, draft: str, name: str) -> Path:
    """Beside the output's place, since a rename cannot leave its disk."""
    return place_of(folder, name).parent / draft / name


def version_of(path: Path) -> str:
    found = path.lstat()
    return f"{found.st_size} {found.st_mtime_ns}"


@contextmanager
def lock_and_recover(folders: Iterable[Path]) -> Iterator[None]:
    """Lock folders against other commits, and clean up after the runs that were killed there."""
    wanted = set(folders)
    while True:
        with ExitStack() as locks:
            for folder in sorted(wanted):
                locks.enter_context(locked_in_place(folder / _FOLDER_LOCK))
            # A folder that a link leads to has a link to the journal.
            files = {place_of(folder, JOURNAL) for folder in wanted}
            journals = {file.parent: _read(file) for file in files if file.exists()}
            needed = wanted.union(*(journal.folders(home) for home, journal in journals.items()))
            if needed == wanted:
                for home, journal in journals.items():
                    _finish(home, journal)
                for folder in wanted:
                    unlink(folder / JOURNAL)
                    _remove_dead_drafts(folder)
                yield
                return
        wanted = needed


def commit(folder: Path, journal: Journal) -> None:
    """Call it inside `lock_and_recover`. After an error or Ctrl-C, the older outputs are back."""
    moves = list(journal.moves(folder).values())
    if len(moves) == 1 and (new := moves[0].new) and new.is_file() and not moves[0].place.is_dir():
        rename(new, moves[0].place)
        flush(moves[0].place.parent)
        return
    try:
        for other in journal.folders(folder) - {folder}:
            with pinned_name(other / JOURNAL) as link:
                link.symlink_to(folder / JOURNAL)
            flush(other)
        with pinned_name(folder / journal.draft / JOURNAL) as draft:
            with draft.open("x", encoding="utf-8") as file:
                file.write(format_document(_WHAT, JOURNAL_VERSION, journal))
            flush(draft)
        rename(folder / journal.draft / JOURNAL, folder / JOURNAL)
        flush(folder)
        _finish(folder, journal)
    except BaseException:
        if (folder / JOURNAL).exists():
            _undo(folder, journal)
        _close(folder, journal)
        raise


def _read(file: Path) -> Journal:
    with pinned(file) as handle:
        return read_document(handle, _WHAT, JOURNAL_VERSION, Journal)


def _finish(folder: Path, journal: Journal) -> None:
    """Safe to repeat from any point, also from one that `_undo` has reached."""
    moves = journal.moves(folder) if (folder / journal.draft).is_dir() else {}
    moves = {
        n: m for n, m in moves.items() if (m.new.exists() if m.new else not os.path.lexists(m.old))
    }
    older = {name: move for name, move in moves.items() if os.path.lexists(move.place)}
    for name, move in older.items():
        if version_of(move.place) != journal.older.get(name):
            raise FileError(
                f"a run was killed while it saved its outputs in {folder}, and {move.place} has "
                "changed since. Move that file away, so that the run's own can take its place"
            )
    for move in older.values():
        if stat.S_ISDIR(mode := move.place.lstat().st_mode) and not mode & stat.S_IWUSR:
            # A folder must be writable to get another parent.
            with pinned_name(move.place) as place:
                make_writable(place)
        rename(move.place, move.old)
    _flush_folders(folder, journal)
    for move in moves.values():
        if move.new:
            rename(move.new, move.place)
    _close(folder, journal)


def _undo(folder: Path, journal: Journal) -> None:
    moves = journal.moves(folder).values()
    for move in moves:
        if move.new and not move.new.exists():
            rename(move.place, move.new)
    _flush_folders(folder, journal)
    for move in moves:
        if os.path.lexists(move.old):
            rename(move.old, move.place)


def _close(folder: Path, journal: Journal) -> None:
    _flush_folders(folder, journal)
    for each in (folder, *journal.folders(folder)):
        unlink(each / JOURNAL)


def _flush_folders(folder: Path, journal: Journal) -> None:
    for each in journal.folders(folder):
        flush(each)


def _remove_dead_drafts(folder: Path) -> None:
    """A run that is alive holds its draft's lock."""
    for draft in folder.glob(".draft-*"):
        if _DRAFT.fullmatch(draft.name) and draft.is_dir() and not draft.is_symlink():
            with suppress(OSError), locked_in_place(draft / DRAFT_LOCK, waits=False):
                remove_draft(draft)


def remove_draft(draft: Path) -> None:
    with suppress(OSError), pinned_name(draft) as name:
        remove_tree(name)
