"""Puts several finished outputs in a folder at a URL as one step, even if the process dies.

Under a lease a journal is written. Then the older files are deleted, and only then the new ones
are put in place, so no reader finds some of each. Whoever next finds the journal finishes that.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.io.files import format_document, parse_document
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.multipart import MultipartUpload
from cumulon.tiles.io.remote_folder import RemoteFolder, is_inside
from cumulon.tiles.outputs.draft_folder import JOURNAL, DraftFolder

JOURNAL_VERSION = 1
_LEASES = ".cumulon-commit/leases"
_WHAT = "remote commit journal"


@dataclass(frozen=True)
class Journal:
    draft: str
    old: tuple[str, ...]
    """The files to delete. It is emptied before the first new file is put in place."""
    new: tuple[str, ...]
    """The files to move in from the draft."""
    uploads: dict[str, str]
    """The multipart uploads to complete: the id of each, by its file."""

    def __post_init__(self) -> None:
        if not all(map(is_inside, (self.draft, *self.old, *self.new, *self.uploads))):
            raise BadValueError("it names files outside its folder")


@contextmanager
def lock_and_recover(folder: RemoteFolder) -> Iterator[Lease]:
    """Lock a folder against other commits, and finish one that was cut short."""
    lease = Lease(folder.subfolder(_LEASES))
    with lease.held(waits=True):
        _recover(folder, lease)
        yield lease


def commit(folder: RemoteFolder, journal: Journal, lease: Lease) -> None:
    """Call it inside `lock_and_recover`."""
    if folder.is_object_store and len({*journal.old, *journal.new, *journal.uploads}) == 1:
        _put_in_place(folder, journal, {*journal.new, *journal.uploads}, lease)
        return
    try:
        _write(folder, journal, lease)
        _finish(folder, journal, lease)
    except KeyboardInterrupt:
        # The older outputs may be gone, so the commit must be finished.
        _recover(folder, lease)
        raise


def finish_killed_commit(folder: RemoteFolder) -> None:
    """It also waits for a commit that is under way."""
    # A reader who may not list the bucket is refused the names that do not exist.
    journal = None
    with suppress(FileError):
        journal = folder.read(JOURNAL)
    if journal is not None:
        try:
            with lock_and_recover(folder):
                pass
        except FileError as error:
            raise FileError(
                f"a run has not finished saving its outputs in {folder.url_of('')}: {error}"
            ) from None


def _recover(folder: RemoteFolder, lease: Lease) -> None:
    if (content := folder.read(JOURNAL)) is not None:
        journal = parse_document(content, folder.url_of(JOURNAL), _WHAT, JOURNAL_VERSION, Journal)
        _finish(folder, journal, lease)
        DraftFolder(folder, journal.draft).remove()


def _write(folder: RemoteFolder, journal: Journal, lease: Lease) -> None:
    lease.require_held()
    folder.write(JOURNAL, format_document(_WHAT, JOURNAL_VERSION, journal).encode())


def _finish(folder: RemoteFolder, journal: Journal, lease: Lease) -> None:
    """Safe to repeat from any point."""
    drafted = folder.subfolder(DraftFolder(folder, journal.draft).new(""))
    waiting = drafted.listing().keys() & set(journal.new) if journal.new else set()
    waiting |= {n for n, id in journal.uploads.items() if MultipartUpload(folder, n, id).parts()}
    if lost := {*journal.new, *journal.uploads} - waiting:
        lost -= set() if journal.old else _files_of(folder, lost)
    if lost:
        # A bucket's lifecycle rule may have removed it. The journal would bar the folder for ever.
        folder.remove(JOURNAL)
        raise FileError(f"the draft of {min(lost)} has been removed, so run the program again")
    if journal.old:
        # Without its metadata, a Zarr array that lacks chunks cannot be read as zeros.
        metadata = set(filter(_is_zarr_metadata, journal.old))
        for names in filter(None, (metadata, set(journal.old) - metadata)):
            lease.require_held()
            folder.remove(*names)
        _write(folder, replace(journal, old=()), lease)
    _put_in_place(folder, journal, waiting, lease)
    folder.remove(JOURNAL)


def _put_in_place(folder: RemoteFolder, journal: Journal, waiting: set[str], lease: Lease) -> None:
    draft, files = DraftFolder(folder, journal.draft), waiting - journal.uploads.keys()
    metadata = set(filter(_is_zarr_metadata, files))
    for names in filter(None, (files - metadata, metadata)):
        lease.require_held()
        folder.move({draft.new(name): name for name in names}, draft.id)
    if uploads := [
        MultipartUpload(folder, name, journal.uploads[name]) for name in waiting - files
    ]:
        lease.require_held()
        folder.for_each(lambda upload: upload.complete(draft.id), uploads)


def _files_of(folder: RemoteFolder, names: Collection[str]) -> set[str]:
    """The files that are there now, of the outputs to which these names belong."""
    outputs = {name.partition("/")[0] for name in names}
    return {file for output in outputs for file in folder.files_at(output)}


def _is_zarr_metadata(name: str) -> bool:
    return name.endswith(("/zarr.json", "/.zarray"))
