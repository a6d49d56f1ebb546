"""A work directory: what a run keeps on disk so that another can finish it."""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

from cumulon.plans.plan import Plan
from cumulon.runtime.durable.manifest import WHAT, Identity, Manifest, matching_manifest
from cumulon.runtime.durable.tile_folder import TileFolder
from cumulon.runtime.durable.workdir_places import (
    MANIFEST,
    OWN_FOLDER,
    TILES_FOLDER,
    LocalPlace,
    Place,
    RemotePlace,
)
from cumulon.tiles.errors import BadValueError, FileError, RunError
from cumulon.tiles.io.disk import remove_tree
from cumulon.tiles.io.files import PathLike, as_path
from cumulon.tiles.io.locations import as_local, is_url

_OWN_FILE = re.compile(r"tiles/\d+/(\d+-\d+-\d+\.arrow|\.\w+)|verdicts(-\w+)?\.txt|\.draft-.*")
_MARKS = {False: b"again\n", True: b"done!\n"}
"""Too far apart for damage to turn one into the other."""


class Workdir:
    """One that this process has to itself. `earlier` is the unfinished run that it holds."""

    def __init__(self, place: Place, identity: Identity, resume: bool) -> None:
        self._place, self._identity = place, identity
        self.shown, self.folder, self.is_remote = place.shown, place.folder, place.is_remote
        self.earlier = self._unfinished_run(resume)
        self.verdicts: list[bool] = []
        self.has_begun = False

    def begin(self, plan: Plan) -> None:
        """Go on with the earlier run, or else record a new one with this plan."""
        if manifest := self.earlier:
            self._place.fetch()
        else:
            program, inputs = self._identity.program, self._identity.inputs()
            manifest = Manifest(program, inputs, plan, uuid.uuid4().hex)
            self._place.clear()
            with _storing(self.folder):
                self._place.write_manifest(manifest.as_bytes())
        self.tiles = TileFolder(self.folder / TILES_FOLDER, manifest.run)
        # A run that has lost its lease cannot overwrite another's verdicts.
        name = f"verdicts-{manifest.run}.txt" if manifest.run else "verdicts.txt"
        self._journal = self.folder / name
        with _storing(self._journal), self._journal.open("a+b") as journal:
            journal.seek(0)
            # From a damaged verdict on, they are worked out again.
            marks = list(takewhile(lambda mark: mark in _MARKS.values(), journal))
            journal.truncate(sum(map(len, marks)))
        self.verdicts = [mark == _MARKS[True] for mark in marks]
        self.has_begun = True

    def start_again(self, plan: Plan) -> None:
        """Drop what is stored, and record a new run with other tiles."""
        self.earlier = None
        remove_tree(self.tiles.path)
        self.begin(plan)

    @property
    def last_instance(self) -> int | None:
        return max(self.tiles.instances(), default=None)

    def publish(self) -> None:
        self._place.publish()

    def note(self, verdicts: Sequence[bool]) -> None:
        """Journal the new ones, before anything that follows from them is stored."""
        if new := verdicts[len(self.verdicts) :]:
            with _storing(self._journal), self._journal.open("ab") as journal:
                journal.write(b"".join(_MARKS[verdict] for verdict in new))
                journal.flush()
                os.fsync(journal.fileno())
            self.verdicts += new

    def _unfinished_run(self, resume: bool) -> Manifest | None:
        own = f"{self.shown.rstrip('/')}/{OWN_FOLDER}"
        if (text := self._place.read_manifest()) is None:
            # A node that was given up may have stored a tile after its run was done.
            if not all(map(_OWN_FILE.fullmatch, self._place.names())):
                raise FileError(f"{own} holds other files than a run's; use another {WHAT}")
            return None
        if not resume:
            raise BadValueError(
                f"the {WHAT} {self.shown} holds an unfinished run. Go on with it by --resume or "
                f"resume=True, or remove {own}"
            )
        manifest = matching_manifest(text, self.shown, self._identity)
        if manifest.as_bytes() != text:
            with _storing(self.folder / MANIFEST):
                self._place.write_manifest(manifest.as_bytes())
        return manifest


@contextmanager
def claim_workdir(
    workdir: PathLike, identity: Identity, resume: bool, is_shared: bool = False
) -> Iterator[Workdir]:
    """Keep other runs out of it. A run that has begun is removed on success, and kept otherwise.

    With `is_shared`, the folder gets the outputs too, so only its subfolder is private.
    """
    place: Place
    if is_url(workdir := as_local(workdir)):
        place = RemotePlace(str(workdir))
    else:
        place = LocalPlace(as_path(workdir, WHAT), is_shared)
    with ExitStack() as stack:
        try:
            stack.enter_context(place.claimed())
        except TimeoutError:
            raise FileError(f"the {WHAT} {place.shown} is in use by another run") from None
        claimed = Workdir(place, identity, resume)
        try:
            yield claimed
        except BaseException:
            if claimed.has_begun and identity.is_in_doubt():
                place.clear()
            elif claimed.has_begun:
                place.publish()
            raise
        if claimed.has_begun:
            place.clear()


@contextmanager
def _storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error}. If the disk is full, free some of it"
        ) from None
