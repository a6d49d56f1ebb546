"""Local stand-ins for an output folder and a work directory that are at URLs."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cumulon.runtime.outputs import Output
from cumulon.runtime.workdir import MANIFEST, OWN_FOLDER
from cumulon.tiles.errors import FileError
from cumulon.tiles.files import PathLike, make_folder
from cumulon.tiles.formats.locations import is_url
from cumulon.tiles.formats.remote_folder import RemoteFolder


class Staged(NamedTuple):
    folder: PathLike | None
    remote: RemoteFolder | None = None


@contextmanager
def staged_outputs(out: PathLike | None) -> Iterator[Staged]:
    """The outputs are uploaded if the run succeeds."""
    if not is_url(out):
        yield Staged(out)
        return
    (remote := RemoteFolder(str(out))).require_writable()
    folder = Path(tempfile.mkdtemp(prefix="cumulon-out-"))
    try:
        yield Staged(folder, remote)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    try:
        for path in folder.iterdir():
            remote.upload(path, path.name)
    except FileError as error:
        raise FileError(f"{error}. The outputs are kept in {folder}") from None
    shutil.rmtree(folder, ignore_errors=True)


def require_free_names(out: Staged, wanted: Mapping[str, Output]) -> None:
    """A file at a URL is replaced in one step, but a folder could be left half old and half new."""
    for output in wanted.values():
        if out.remote and output.path and out.remote.listing(output.path.name):
            raise FileError(
                f"cannot write {out.remote.url_of(output.path.name)}: a folder at a URL is never "
                "replaced. Remove it, or choose another place"
            )


@contextmanager
def glimpsed_workdir(workdir: PathLike | None) -> Iterator[Staged]:
    """Of a remote one, only what tells whose it is."""
    if not is_url(workdir):
        yield Staged(workdir)
        return
    (remote := RemoteFolder(str(workdir))).require_writable()
    with tempfile.TemporaryDirectory(prefix="cumulon-work-") as folder:
        if (manifest := remote.read(f"{OWN_FOLDER}/{MANIFEST}")) is not None:
            (make_folder(Path(folder, OWN_FOLDER)) / MANIFEST).write_bytes(manifest)
        elif remote.listing(OWN_FOLDER):
            raise FileError(f"{remote.url_of(OWN_FOLDER)} holds other files than a run's")
        yield Staged(folder, remote)


@contextmanager
def staged_workdir(workdir: PathLike | None, resume: bool) -> Iterator[Staged]:
    """The remote one is emptied if the run succeeds."""
    with glimpsed_workdir(workdir) as staged:
        folder, remote = staged
        if remote and folder and resume:
            remote.download(OWN_FOLDER, Path(folder, OWN_FOLDER))
        yield staged
    if remote:
        # The manifest goes last, so that what an interruption leaves is still a run's.
        for name in sorted(remote.listing(OWN_FOLDER), key=lambda name: name == MANIFEST):
            remote.remove(f"{OWN_FOLDER}/{name}")
