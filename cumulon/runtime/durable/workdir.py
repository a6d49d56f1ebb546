"""A work directory: what a run keeps on disk so that another can finish it."""

import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cumulon.plans.plan import Plan
from cumulon.runtime.durable.folder_store import TILES_FOLDER, FolderStore, write_errors
from cumulon.runtime.durable.manifest import DOCUMENT_KIND, Manifest, RunIdentity, matching_manifest
from cumulon.runtime.durable.workdir_storage import (
    MANIFEST,
    OWN_FOLDER,
    LocalStorage,
    RemoteStorage,
)
from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.io.disk import remove_tree
from cumulon.tiles.io.files import PathLike, as_path
from cumulon.tiles.io.locations import as_local, is_url

_OWN_FILE = re.compile(r"tiles/\d+/(\d+-\d+-\d+\.arrow|\.\w+)|verdicts(-\w+)?\.txt|\.draft-.*")


class Workdir:
    """A work directory that this process has claimed."""

    store: FolderStore
    """Set by `begin`."""

    def __init__(
        self, storage: LocalStorage | RemoteStorage, identity: RunIdentity, resume: bool
    ) -> None:
        self.storage, self._identity = storage, identity
        self.earlier = self._unfinished_run(resume)
        """The manifest of the run to resume, if there is one."""
        self.has_begun = False

    def begin(self, plan: Plan) -> None:
        """Resume the earlier run, or else record a new one with this plan."""
        if manifest := self.earlier:
            self.storage.download()
        else:
            identity = self._identity
            manifest = Manifest(identity.program_hash(), identity.inputs(), plan, uuid.uuid4().hex)
            self.storage.clear()
            with write_errors(self.storage.folder):
                self.storage.write_manifest(manifest.as_bytes())
        self.store = FolderStore(self.storage.folder, manifest.run)
        self.has_begun = True

    def start_again(self, plan: Plan) -> None:
        """Delete what is stored, and record a new run with another tiling."""
        self.earlier = None
        remove_tree(self.storage.folder / TILES_FOLDER)
        self.begin(plan)

    def _unfinished_run(self, resume: bool) -> Manifest | None:
        storage = self.storage
        own = f"{storage.shown.rstrip('/')}/{OWN_FOLDER}"
        if (text := storage.read_manifest()) is None:
            # A node that was given up may have stored a tile after its run was done.
            if not all(map(_OWN_FILE.fullmatch, storage.file_names())):
                raise FileError(f"{own} holds other files than a run's; use another work directory")
            return None
        if not resume:
            raise BadValueError(
                f"the work directory {storage.shown} holds an unfinished run. Go on with it by "
                f"--resume or resume=True, or remove {own}"
            )
        manifest = matching_manifest(text, storage.shown, self._identity)
        if manifest.as_bytes() != text:
            with write_errors(storage.folder / MANIFEST):
                storage.write_manifest(manifest.as_bytes())
        return manifest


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
        claimed = Workdir(storage, identity, resume)
        try:
            yield claimed
        except BaseException:
            if claimed.has_begun and identity.inputs_may_have_changed():
                storage.clear()
            elif claimed.has_begun:
                storage.upload()
            raise
        if claimed.has_begun:
            storage.clear()


@contextmanager
def emergency_workdir(run: str, identity: RunIdentity, plan: Plan) -> Iterator[Workdir]:
    """A new one in the current folder, for a run that must stop early and was given none."""
    with claim_workdir(f"cumulon-stopped-{run[:8]}", identity, resume=False) as workdir:
        workdir.begin(plan)
        yield workdir
