"""A work directory: what a run keeps outside its nodes, so that it or another can finish it."""

import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cumulon.plans.plan import Plan
from cumulon.runtime.durable.manifest import DOCUMENT_KIND, Manifest, RunIdentity, matching_manifest
from cumulon.runtime.durable.migration import pack_version_1
from cumulon.runtime.durable.object_store import ObjectStore
from cumulon.runtime.durable.workdir_storage import (
    BESIDE_SUFFIX,
    OWN_FOLDER,
    TILES_FOLDER,
    LocalStorage,
    RemoteStorage,
    own_folder,
)
from cumulon.tiles.errors import BadValueError, FileError, warn
from cumulon.tiles.io.files import PathLike, as_path
from cumulon.tiles.io.locations import as_local, is_url

MANIFEST = "run.json"
_OWN_FILE = re.compile(
    r"tiles/(\d+/)?([\d-]+\w+\.arrow|\..+)|verdicts\.txt|run\.lock|\.(draft|scratch)-.*"
)


class Workdir:
    """A work directory that this process has claimed."""

    store: ObjectStore
    """Set by `begin`."""

    def __init__(
        self, storage: LocalStorage | RemoteStorage, identity: RunIdentity, resume: bool
    ) -> None:
        self.shown, self._storage, self._identity = storage.shown, storage, identity
        self.earlier = self._unfinished_run(resume)
        """The manifest of the run to resume, if there is one."""
        self.has_begun = False

    @property
    def tile_bytes(self) -> int:
        sizes = self._storage.folder.listing()
        return sum(nbytes for name, nbytes in sizes.items() if name.endswith(".arrow"))

    def begin(self, plan: Plan) -> None:
        """Resume the earlier run, or else record a new one with this plan."""
        if not (manifest := self.earlier):
            identity = self._identity
            manifest = Manifest(identity.program_hash(), identity.inputs(), plan, uuid.uuid4().hex)
            self.clear()
            self._write(manifest)
        self.store, self.has_begun = self._store_of(manifest), True

    def require_not_taken_over(self) -> None:
        if self._storage.was_lost:
            self._storage.require_held()

    def start_again(self, plan: Plan) -> None:
        """Delete what is stored, and record a new run with another tiling."""
        self.earlier = None
        self.begin(plan)

    def clear(self) -> None:
        """The manifest goes last, so that what an interruption leaves is still a run's."""
        if self._storage.is_held:
            self._storage.folder.remove(*self._file_names())
            self._storage.remove_empty_folders()
            self._storage.folder.remove(MANIFEST)

    def _unfinished_run(self, resume: bool) -> Manifest | None:
        folder, own = self._storage.folder, f"{self.shown}/{OWN_FOLDER}"
        if (text := folder.read(MANIFEST)) is None:
            # A node that was given up may have stored a pack after its run was done.
            if not all(map(_OWN_FILE.fullmatch, self._file_names())):
                raise FileError(f"{own} holds other files than a run's; use another work directory")
            return None
        if not resume:
            raise BadValueError(
                f"the work directory {self.shown} holds an unfinished run. Go on with it by "
                f"--resume or resume=True, or remove {own}"
            )
        manifest = matching_manifest(text, self.shown, self._identity)
        if manifest.run is None:
            manifest = replace(manifest, run=uuid.uuid4().hex)
            replaced = pack_version_1(folder, self._store_of(manifest))
            self._write(manifest)
            folder.remove(*replaced)
        return manifest

    def _store_of(self, manifest: Manifest) -> ObjectStore:
        assert manifest.run
        return ObjectStore(self._storage.folder.subfolder(TILES_FOLDER), manifest.run)

    def _write(self, manifest: Manifest) -> None:
        self._storage.require_held()
        self._storage.folder.write(MANIFEST, manifest.as_bytes())

    def _file_names(self) -> list[str]:
        names, others = self._storage.folder.listing(), (*self._storage.claim_names, MANIFEST)
        return [name for name in names if name.split("/")[0] not in others]


@contextmanager
def claim_workdir(
    workdir: PathLike, identity: RunIdentity, resume: bool, holds_outputs: bool = False
) -> Iterator[Workdir]:
    """Keep other runs out of it. A run that has begun is removed on success, and kept otherwise.

    With `holds_outputs`, only the run's own subfolder is made private.
    """
    storage: LocalStorage | RemoteStorage
    if is_url(workdir := as_local(workdir)):
        storage = RemoteStorage(str(workdir))
    else:
        storage = LocalStorage(as_path(workdir, DOCUMENT_KIND), holds_outputs)
    with ExitStack() as stack:
        try:
            stack.enter_context(storage.claimed())
        except TimeoutError:
            raise FileError(
                f"the work directory {storage.shown} is in use by another run"
            ) from None
        yield (claimed := Workdir(storage, identity, resume))
        try:
            if claimed.has_begun:
                claimed.clear()
        except FileError as error:
            warn(f"{error}. The run is done, but you must remove {storage.shown}/{OWN_FOLDER}")


def workdir_beside(out: PathLike) -> PathLike:
    """The work directory of a run that was given none. Nothing lies beside a whole bucket."""
    if not is_url(out := as_local(out)):
        folder = as_path(out, "output folder").resolve()
        return folder.with_name(folder.name + BESIDE_SUFFIX) if folder.name else folder
    first, link, rest = str(out).partition("::")
    has_folder = "/" in first.partition("://")[2].strip("/")
    return f"{first.rstrip('/')}{BESIDE_SUFFIX if has_folder else ''}{link}{rest}"


@contextmanager
def temporary_store(parent: Path | None) -> Iterator[ObjectStore]:
    """For a run that has nowhere else to keep tiles. It cannot be resumed."""
    with TemporaryDirectory(
        prefix="cumulon-work-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield ObjectStore(own_folder(Path(folder)), uuid.uuid4().hex)


@contextmanager
def emergency_workdir(run: str, identity: RunIdentity, plan: Plan) -> Iterator[Workdir]:
    """A new one in the current folder, for a run that must stop early and was given none."""
    with claim_workdir(f"cumulon-stopped-{run[:8]}", identity, resume=False) as workdir:
        workdir.begin(plan)
        yield workdir
