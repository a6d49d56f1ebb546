"""A local folder that gets a run's outputs."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cumulon.tiles.errors import FileError
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.formats.writing.draft import Draft, Parts
from cumulon.tiles.io.confinement import locked_in_place, make_folders, pinned, private_folder
from cumulon.tiles.io.disk import copy_access, flush, is_read_only, tree
from cumulon.tiles.io.files import check_folder, writing
from cumulon.tiles.outputs.commit import (
    DRAFT_LOCK,
    JOURNAL,
    Journal,
    commit,
    lock_and_recover,
    place_of,
    remove_draft,
    version_of,
)
from cumulon.tiles.outputs.local_draft import LocalDraft
from cumulon.tiles.outputs.replaceable import refusal, require_our_folder, twin_of


class LocalOutputs:
    def __init__(self, folder: Path, names: Sequence[str], overwrite: bool) -> None:
        self._given, self._folder = folder, Path(os.path.realpath(folder))
        self._names, self._overwrite = tuple(names), overwrite
        self._draft = f".draft-{uuid.uuid4().hex[:12]}"
        self._drafts: dict[str, Path] = {}
        """By output, while drafting."""
        self._parts: dict[str, Parts] = {}

    def shown(self, name: str) -> str:
        return str(self._given / name)

    def loadable(self, name: str) -> str:
        return self.shown(name)

    def draft_of(self, name: str) -> LocalDraft:
        draft = self._drafts.get(name) or place_of(self._folder, name).parent / self._draft
        # A pinned path may later lead to another run's draft, which has no folder of this name.
        return LocalDraft(self.shown(name), draft / self._draft / name)

    def places(self) -> list[str]:
        return [self.shown(name) for name in (*self._names, *self._journal().removed)]

    def check(self) -> None:
        check_folder(self._given)
        finish_killed_commit(self._folder)
        try:
            self._check_places()
        except OSError:
            if not self._folder.is_dir():
                raise
            # Another run's commit may have moved an output while we looked at it.
            with writing(self._given), lock_and_recover([self._folder]):
                self._check_places()

    @contextmanager
    def drafting(self, sinks: Sequence[Sink]) -> Iterator[list[Sink]]:
        self._parts = {sink.draft.name: sink.parts for sink in sinks}
        with ExitStack() as cleanup:
            parents = {name: place_of(self._folder, name).parent for name in self._names}
            folders, drafts = set(map(make_folders, {self._folder, *parents.values()})), {}
            with writing(self._given), lock_and_recover(folders):
                for folder in folders:
                    drafts[folder] = cleanup.enter_context(private_folder(folder / self._draft))
                    cleanup.enter_context(locked_in_place(folder / self._draft / DRAFT_LOCK))
                    cleanup.callback(self._discard, folder / self._draft)
                self._drafts = {name: drafts[parent] for name, parent in parents.items()}
                for name, draft in self._drafts.items():
                    (draft / name).mkdir()
                    self.draft_of(name).start(self._parts[name])
            # The drafts exist now, and may have got safer paths.
            started = [replace(sink, draft=self.draft_of(sink.draft.name)) for sink in sinks]
            for sink in started:
                with writing(sink.path):
                    sink.start()
            yield started

    @contextmanager
    def committed(self, approve: Callable[[Mapping[str, Draft]], None]) -> Iterator[None]:
        drafts = {name: self.draft_of(name) for name in self._names}
        for name, draft in drafts.items():
            with writing(draft.shown):
                draft.finish(self._parts[name])
        approve(drafts)
        with ExitStack() as lock:
            with writing(self._given):
                new = {n: d.output.rename(self._drafts[n] / n / "new") for n, d in drafts.items()}
                for path in new.values():
                    for each in (*tree(path), path.parent, path.parent.parent):
                        flush(each)
                # Until the lock is held, another run may be moving the older outputs.
                lock.enter_context(lock_and_recover(self._folders()))
                # The folder may have changed during the run.
                self._check_places()
                for name, path in new.items():
                    self._copy_access(name, path)
                commit(self._folder, self._journal())
            yield

    def _folders(self) -> set[Path]:
        return {self._folder, *(place_of(self._folder, name).parent for name in self._names)}

    def _journal(self) -> Journal:
        places = {name: place_of(self._folder, name) for name in self._names}
        twins = {twin: self._folder / twin for name in self._names if (twin := twin_of(name))}
        twins = {n: p for n, p in twins.items() if os.path.lexists(p) and p not in places.values()}
        older = {}
        for name, place in (places | twins).items():
            with suppress(FileNotFoundError, NotADirectoryError):
                older[name] = version_of(place)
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
                with pinned(place) as at:
                    files = [
                        path for path in at.rglob("*") if path.is_symlink() or not path.is_dir()
                    ]
                    names = (path.relative_to(at).as_posix() for path in files)
                    require_our_folder(shown, names, lambda n, at=at: (at / n).read_bytes())  # type: ignore[misc]

    def _copy_access(self, name: str, new: Path) -> None:
        """Give it the permissions of what it replaces."""
        olds = (self._folder / each for each in (name, twin_of(name) or name))
        if old := next(filter(Path.exists, olds), None):
            old_file = next(filter(Path.is_file, tree(old.resolve())), old)
            for path in tree(new):
                copy_access(old if path.is_dir() or path == new else old_file, path)

    def _discard(self, draft: Path) -> None:
        """While a journal exists, the draft may hold the only copy of an output."""
        journal = self._folder / JOURNAL
        if not (journal.exists() and self._draft.encode() in journal.read_bytes()):
            remove_draft(draft)


def finish_killed_commit(folder: Path) -> None:
    if os.path.lexists(folder / JOURNAL):
        try:
            with lock_and_recover([Path(os.path.realpath(folder))]):
                pass
        except PermissionError:
            raise FileError(
                f"a run has not finished saving its outputs in {folder}. If it was killed, its "
                "owner finishes that by loading one of them"
            ) from None


def _is_plain(path: Path) -> bool:
    """Not a device, a pipe or a loop of links."""
    return not path.is_symlink() and (path.is_file() or path.is_dir())
