"""The file or URL that gets a run's report."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cumulon.tiles.errors import FileError, warn
from cumulon.tiles.io.files import PathLike, as_path, check_file, replacing, writing
from cumulon.tiles.io.locations import as_local, is_url, without_credentials
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.outputs.replaceable import changes_input


class ReportRequest(NamedTuple):
    """What `cumulon run --report` asked for."""

    path: str
    name: str
    """Of the program's file."""
    arguments: Sequence[str]
    """The command's, as typed."""


class ReportFile:
    def __init__(self, place: PathLike) -> None:
        """Refuses one that could not be written. Its name must be a page's, so that a slip cannot
        replace a program, a plan or an output."""
        self._folder: RemoteFolder | None = None
        if is_url(place := as_local(place)):
            self._place, self.shown = str(place), without_credentials(str(place))
            folder, _, self._name = self._place.rpartition("/")
            if not is_url(folder):
                raise FileError(f"cannot write the report {self.shown}: it names no file")
            self._folder = RemoteFolder(folder)
            self._folder.require_writable()
        else:
            self._place = self.shown = str(path := as_path(place, "report"))
            with writing(path):
                for each in (path, Path(os.path.realpath(path))):
                    check_file(each)
            self._name = each.name
        if not self._name.lower().endswith((".html", ".htm")):
            raise FileError(f"cannot write the report {self.shown}: its name must end in .html")

    def require_apart_from(self, inputs: Iterable[str], folders: Iterable[PathLike]) -> None:
        """`folders` are those that the run is about to make."""
        for loaded in inputs:
            if changes_input(self._place, loaded):
                cause = f"that would change the program's input {without_credentials(loaded)}"
                raise FileError(f"cannot write the report {self.shown}: {cause}")
        for folder in folders:
            if f"{_resolved(folder)}/".startswith(f"{_resolved(self._place)}/"):
                raise FileError(
                    f"cannot write the report {self.shown}: the run needs a folder there"
                )

    def write(self, page: str) -> None:
        content = page.encode(errors="replace")
        if self._folder:
            self._folder.write(self._name, content)
            return
        with replacing(self._place) as draft:
            draft.write_bytes(content)


def save_page(render: Callable[[], str], path: str, has_fallback: bool = True) -> str:
    """Returns a sentence that says where it is. The run is over and paid for, so a failure is only
    a warning. The fallback is a temporary folder."""
    try:
        ReportFile(path).write(render())
    except Exception as error:
        warn(f"the run's report was not saved: {without_credentials(str(error))}")
        if has_fallback:
            with suppress(Exception):
                page, spare = render(), f"{tempfile.mkdtemp(prefix='cumulon-')}/run.html"
                ReportFile(spare).write(page)
                return f"The report is in {spare} instead."
        return "There is no report."
    return f"The report is in {without_credentials(path)}."


def _resolved(place: PathLike) -> str:
    if is_url(place := as_local(place)):
        return str(place).rstrip("/")
    return Path(place).expanduser().resolve().as_posix()
