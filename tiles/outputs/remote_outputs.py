"""A folder at a URL that gets a run's outputs, in the same steps as a local commit.

Under a lease they are uploaded to a hidden folder, and a journal is written. Then the older files
are deleted, and only then the new ones are moved in. Whoever finds the journal finishes that.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from cumulon.tiles.errors import BadValueError, FileError, RunError
from cumulon.tiles.io.disk import OWNER_ONLY, remove_tree, tree
from cumulon.tiles.io.files import format_document, parse_document, writing
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.remote_folder import RemoteFolder, is_inside
from cumulon.tiles.outputs.replaceable import require_our_folder, twin_of

JOURNAL = ".cumulon-commit/journal.json"
JOURNAL_VERSION = 1
_DRAFTS, _LEASES = ".cumulon-commit/drafts", ".cumulon-commit/leases"
_WHAT = "remote commit journal"


@dataclass(frozen=True)
class Journal:
    draft: str
    old: tuple[str, ...]
    new: tuple[str, ...]

    def __post_init__(self) -> None:
        if not all(map(is_inside, (self.draft, *self.old, *self.new))):
            raise BadValueError("it names files outside its folder")


class RemoteOutputs:
    def __init__(self, url: str, names: Sequence[str], overwrite: bool) -> None:
        self._url, self._folder = url, RemoteFolder(url)
        self._names, self._overwrite = tuple(names), overwrite
        self._draft = uuid.uuid4().hex[:12]
        self._local = Path(gettempdir(), f"cumulon-out-{self._draft}")
        self._is_kept = False

    def shown(self, name: str) -> str:
        return self._folder.url_of(name)

    def loadable(self, name: str) -> str:
        first, link, rest = self._url.partition("::")
        return f"{first.rstrip('/')}/{name}{link}{rest}"

    def draft_of(self, name: str) -> Path:
        return self._local / ".drafts" / name

    def places(self) -> list[str]:
        twins = filter(self._folder.files_at, filter(None, map(twin_of, self._names)))
        return [self.shown(name) for name in (*self._names, *twins)]

    def check(self) -> None:
        self._folder.require_writable()
        finish_killed_commit(self._folder)
        try:
            self._older_files()
        except FileError:
            # In the middle of another run's commit, its output looks like a foreign folder.
            with _lock_and_recover(self._folder):
                self._older_files()

    @contextmanager
    def drafting(self) -> Iterator[None]:
        with writing(self._local):
            self._local.mkdir(OWNER_ONLY)
        try:
            for name in self._names:
                self.draft_of(name).mkdir(parents=True)
            yield
        finally:
            remove_tree(self._local / ".drafts" if self._is_kept else self._local)

    @contextmanager
    def committed(self, finished: Mapping[str, Path]) -> Iterator[None]:
        paths = [path.rename(self._local / name) for name, path in finished.items()]
        files = [file for path in paths for file in tree(path) if file.is_file()]
        is_saved = False
        try:
            with _lock_and_recover(self._folder) as lease:
                self._commit({f.relative_to(self._local).as_posix(): f for f in files}, lease)
                is_saved = True
                yield
        except (FileError, RunError) as error:
            if is_saved:
                raise
            self._is_kept = True
            raise type(error)(f"{error}. The outputs are kept in {self._local}") from None

    def _commit(self, files: dict[str, Path], lease: Lease) -> None:
        folder, old = self._folder, self._older_files()
        if folder.is_object_store and len({*files, *old}) == 1:
            folder.upload(files)
            return
        journal = Journal(self._draft, tuple(old), tuple(files))
        draft = folder.subfolder(f"{_DRAFTS}/{self._draft}")
        try:
            draft.upload(files)
            lease.require_held()
        except BaseException:
            with suppress(FileError):
                draft.remove(*draft.listing())
            raise
        folder.write(JOURNAL, format_document(_WHAT, JOURNAL_VERSION, journal).encode())
        try:
            _finish(folder, journal, lease)
        except KeyboardInterrupt:
            # The older outputs may be gone, so the commit must be finished.
            _finish(folder, journal, lease)
            raise

    def _older_files(self) -> list[str]:
        """Refuses a folder that is not an older output."""
        found = []
        for name in (*self._names, *filter(None, map(twin_of, self._names))):
            found += (files := self._folder.files_at(name))
            if not self._overwrite:
                below = (file.partition("/")[2] for file in files if file != name)
                require_our_folder(self.shown(name), below, self._folder.subfolder(name).read)
        return found


def finish_killed_commit(folder: RemoteFolder) -> None:
    """It also waits for a commit that is under way."""
    # A reader who may not list the bucket is refused the names that do not exist.
    journal = None
    with suppress(FileError):
        journal = folder.read(JOURNAL)
    if journal is not None:
        try:
            with _lock_and_recover(folder):
                pass
        except FileError as error:
            raise FileError(
                f"a run has not finished saving its outputs in {folder.url_of('')}: {error}"
            ) from None


@contextmanager
def _lock_and_recover(folder: RemoteFolder) -> Iterator[Lease]:
    lease = Lease(folder.subfolder(_LEASES))
    with lease.held(waits=True):
        if (content := folder.read(JOURNAL)) is not None:
            where = folder.url_of(JOURNAL)
            _finish(folder, parse_document(content, where, _WHAT, JOURNAL_VERSION, Journal), lease)
        drafts = folder.subfolder(_DRAFTS)
        drafts.remove(*drafts.listing())
        yield lease


def _finish(folder: RemoteFolder, journal: Journal, lease: Lease) -> None:
    """Safe to repeat from any point: a file that has left the draft is in its place."""
    draft = f"{_DRAFTS}/{journal.draft}"
    waiting = folder.subfolder(draft).listing().keys() & set(journal.new)
    old = set(journal.old) - (set(journal.new) - waiting)
    # Without its metadata, a Zarr array that lacks chunks cannot be read as zeros.
    for is_metadata in (True, False):
        lease.require_held()
        folder.remove(*(name for name in old if _is_zarr_metadata(name) == is_metadata))
    for is_metadata in (False, True):
        lease.require_held()
        folder.move({f"{draft}/{n}": n for n in waiting if _is_zarr_metadata(n) == is_metadata})
    folder.remove(JOURNAL)


def _is_zarr_metadata(name: str) -> bool:
    return name.endswith(("/zarr.json", "/.zarray"))
