"""Where a work directory is kept: in a local folder under a lock, or at a URL under a lease.

Either way a run works in the local `folder`, and messages name the work directory as `shown`.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cumulon.runtime.durable.folder_store import TILES_FOLDER
from cumulon.tiles.io.disk import OWNER_ONLY, locked, remove_tree, tree
from cumulon.tiles.io.files import check_folder, make_folder, replacing, writing
from cumulon.tiles.io.lease import Lease
from cumulon.tiles.io.remote_folder import RemoteFolder

OWN_FOLDER = "cumulon-run"
"""Everything is inside it, so a work directory may hold the user's files too."""
MANIFEST = "run.json"
_LOCK, _LEASES = "run.lock", "leases"


class LocalStorage:
    is_remote = False

    def __init__(self, workdir: Path, holds_outputs: bool) -> None:
        self.shown, self.folder = str(workdir.absolute()), workdir.absolute() / OWN_FOLDER
        self._workdir, self._holds_outputs = workdir, holds_outputs

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Raises TimeoutError if another run is using it."""
        check_folder(self._workdir / OWN_FOLDER)
        with ExitStack() as stack:
            with writing(self.folder):
                if not self._workdir.exists():
                    make_folder(self._workdir.parent)
                    self._workdir.mkdir(0o777 if self._holds_outputs else OWNER_ONLY, exist_ok=True)
                    stack.callback(_remove_if_empty, self._workdir)
                self.folder.mkdir(OWNER_ONLY, exist_ok=True)
                stack.callback(_remove_if_empty, self.folder)
                self.folder.chmod(OWNER_ONLY)
            stack.enter_context(locked(self.folder / _LOCK, waits=False))
            yield

    def file_names(self) -> list[str]:
        return [name for name in _files_in(self.folder) if name != _LOCK]

    def read_manifest(self) -> bytes | None:
        path = self.folder / MANIFEST
        return path.read_bytes() if path.is_file() else None

    def write_manifest(self, text: bytes) -> None:
        with replacing(self.folder / MANIFEST) as draft:
            draft.write_bytes(text)

    def download(self) -> None:
        """The files are already in `folder`."""

    def upload(self) -> None:
        """The files are stored as they are written."""

    def clear(self) -> None:
        """The manifest goes last, so that what an interruption leaves is still a run's."""
        for folder in (self.folder / TILES_FOLDER, *self.folder.glob(".draft-*")):
            remove_tree(folder)
        for file in (*self.folder.glob("verdicts*.txt"), self.folder / MANIFEST):
            file.unlink(missing_ok=True)


class RemoteStorage:
    """`folder` is a temporary copy of the files at the URL."""

    is_remote = True

    def __init__(self, url: str) -> None:
        workdir = RemoteFolder(url)
        self.shown, self._remote = workdir.url_of(""), workdir.subfolder(OWN_FOLDER)
        self._lease = Lease(self._remote.subfolder(_LEASES))
        self.folder = Path(os.devnull)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._lease.held(waits=False), TemporaryDirectory(prefix="cumulon-work-") as folder:
            self.folder = Path(folder)
            yield

    def file_names(self) -> list[str]:
        return list(self._sizes())

    def read_manifest(self) -> bytes | None:
        return self._remote.read(MANIFEST)

    def write_manifest(self, text: bytes) -> None:
        self._lease.require_held()
        self._remote.write(MANIFEST, text)

    def download(self) -> None:
        self._remote.download(self._sizes(), self.folder)

    def upload(self) -> None:
        """A tile never changes, so a file of the same size is not sent again."""
        self._lease.require_held()
        there, here = self._sizes(), _files_in(self.folder)
        new = {name: path for name, path in here.items() if there.get(name) != path.stat().st_size}
        # The journal says what the tiles mean, so it goes first.
        for is_tile in (False, True):
            self._remote.upload({n: path for n, path in new.items() if ("/" in n) == is_tile})
        self._lease.require_held()
        self._remote.remove(*(there.keys() - here.keys()))

    def clear(self) -> None:
        if self._lease.is_held:
            self._remote.remove(*self._sizes())
            self._remote.remove(MANIFEST)

    def _sizes(self) -> dict[str, int]:
        found = self._remote.listing().items()
        return {n: size for n, size in found if n.split("/")[0] not in (_LEASES, _LOCK, MANIFEST)}


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in tree(folder) if path.is_file()}


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
