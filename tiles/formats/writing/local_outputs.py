"""A local folder that gets a run's outputs."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cumulon.tiles.disk import (
    OWNER_ONLY,
    copy_access,
    flush,
    is_read_only,
    locked,
    remove_tree,
    tree,
)
from cumulon.tiles.errors import FileError
from cumulon.tiles.files import check_folder, make_folder, writing
from cumulon.tiles.formats.writing.commit import (
    DRAFT_LOCK,
    JOURNAL,
    Journal,
    commit,
    draft_of,
    place_of,
    settled,
    version_of,
)
from cumulon.tiles.formats.writing.replaceable import refusal, require_our_folder, twin_of


class LocalOutputs:
    def __init__(self, folder: Path, names: Sequence[str], overwrite: bool) -> None:
        self._given, self._folder = folder, Path(os.path.realpath(folder))
        self._names, self._overwrite = tuple(names), overwrite
        self._draft = f".draft-{uuid.uuid4().hex[:12]}"

    def shown(self, name: str) -> str:
        return str(self._given / name)

    def loadable(self, name: str) -> str:
        return self.shown(name)

    def draft_of(self, name: str) -> Path:
        return draft_of(self._folder, self._draft, name)

    def places(self) -> list[str]:
        return [self.shown(name) for name in (*self._names, *self._journal().removed)]

    def check(self) -> None:
        check_folder(self._given)
        finish_killed_commit(self._folder)
        self._check_places()

    @contextmanager
    def drafting(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            folders = [make_folder(folder) for folder in self._journal().folders(self._folder)]
            with writing(self._given), settled(folders):
                for draft in (folder / self._draft for folder in folders):
                    draft.mkdir(OWNER_ONLY)
                    cleanup.enter_context(locked(draft / DRAFT_LOCK))
                    cleanup.callback(self._discard, draft)
                for name in self._names:
                    self.draft_of(name).mkdir()
            yield

    @contextmanager
    def committed(self, finished: Mapping[str, Path]) -> Iterator[None]:
        with ExitStack() as lock:
            with writing(self._given):
                for name, path in finished.items():
                    self._prepare(name, path.rename(self.draft_of(name) / "new"))
                lock.enter_context(settled(self._journal().folders(self._folder)))
                # The folder may have changed during the run.
                self._check_places()
                commit(self._folder, self._journal())
            yield

    def _journal(self) -> Journal:
        places = {name: place_of(self._folder, name) for name in self._names}
        twins = {twin: self._folder / twin for name in self._names if (twin := twin_of(name))}
        twins = {n: p for n, p in twins.items() if os.path.lexists(p) and p not in places.values()}
        older = {n: version_of(p) for n, p in (places | twins).items() if os.path.lexists(p)}
        return Journal(self._draft, self._names, tuple(twins), older)

    def _check_places(self) -> None:
        moves = self._journal().moves(self._folder)
        if len({move.place for move in moves.values()}) < len(moves):
            raise FileError(f"cannot write into {self._given}: two outputs are links to one file")
        for name, (place, _, _) in moves.items():
            shown = self.shown(name)
            check_folder(place.parent)
            if name in self._names and os.path.lexists(place) and not _is_plain(place):
                raise FileError(f"cannot write {shown}: it is neither a file nor a folder")
            if self._folder.is_relative_to(place):
                raise FileError(f"cannot write {shown}: it leads to a folder that holds itself")
            if self._overwrite or not place.exists():
                continue
            if is_read_only(place):
                raise refusal(shown, "it is read-only")
            if place.is_dir():
                files = [path for path in tree(place) if path.is_symlink() or not path.is_dir()]
                names = (path.relative_to(place).as_posix() for path in files)
                require_our_folder(shown, names, lambda n, at=place: (at / n).read_bytes())  # type: ignore[misc]

    def _prepare(self, name: str, new: Path) -> None:
        """Give it the permissions of what it replaces, and put it on the disk."""
        olds = (self._folder / each for each in (name, twin_of(name) or name))
        old = next(filter(Path.exists, olds), None)
        old_file = old and next(filter(Path.is_file, tree(old.resolve())), old)
        for path in tree(new):
            flush(path)
            if old and old_file:
                copy_access(old if path.is_dir() or path == new else old_file, path)
        flush(new.parent)
        flush(new.parent.parent)

    def _discard(self, draft: Path) -> None:
        """While a journal stands, the draft may hold the only copy of an output."""
        journal = self._folder / JOURNAL
        if not (journal.exists() and self._draft.encode() in journal.read_bytes()):
            remove_tree(draft)


def finish_killed_commit(folder: Path) -> None:
    if os.path.lexists(folder / JOURNAL):
        try:
            with settled([Path(os.path.realpath(folder))]):
                pass
        except PermissionError:
            raise FileError(
                f"a run has not finished saving its outputs in {folder}. If it was killed, its "
                "owner finishes that by loading one of them"
            ) from None


def _is_plain(path: Path) -> bool:
    """Not a device, a pipe or a circle of links."""
    return not path.is_symlink() and (path.is_file() or path.is_dir())
