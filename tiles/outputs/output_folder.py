"""The folder that gets a run's outputs, all as one commit."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.writing import Sink
from cumulon.tiles.formats.writing.draft import Draft
from cumulon.tiles.io.files import PathLike, as_path
from cumulon.tiles.io.locations import Location, as_local, is_url
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.outputs import local_outputs, remote_commit, remote_outputs


class OutputFolder(Protocol):
    """Its methods take an output's file name."""

    def shown(self, name: str) -> str:
        """Its path or URL, without credentials."""

    def loadable(self, name: str) -> str:
        """Its path or URL with any credentials, for `cm.load`."""

    def draft_of(self, name: str) -> Draft:
        """Where it will be built."""

    def places(self) -> list[str]:
        """The paths or URLs that would be written or removed."""

    def check(self) -> None:
        """Refuse outputs that could not or should not be written, before any work is done."""

    def drafting(self, sinks: Sequence[Sink]) -> AbstractContextManager[list[Sink]]:
        """Make the drafts, and yield the sinks ready for writes. The drafts go at the end."""

    def committed(
        self, approve: Callable[[Mapping[str, Draft]], None]
    ) -> AbstractContextManager[None]:
        """Put them all in place, unless one is not whole or `approve` raises.

        Inside the context, no other run can replace them.
        """


def output_folder(out: PathLike, names: Sequence[str], overwrite: bool) -> OutputFolder:
    if is_url(out := as_local(out)):
        return remote_outputs.RemoteOutputs(str(out), names, overwrite)
    if re.match(r"\w\w+:/", str(out)):
        raise BadValueError(f"give the URL of an output folder as text, not as a path: {out}")
    return local_outputs.LocalOutputs(as_path(out, "output folder"), names, overwrite)


def finish_killed_commits(loaded: Location) -> None:
    """Before a file, folder or glob is read, finish any commit that it may be a part of."""
    if loaded.is_local:
        for path in (Path(loaded.path), Path(os.path.realpath(loaded.path))):
            local_outputs.finish_killed_commit(path.parent)
            local_outputs.finish_killed_commit(path)
    elif not loaded.is_http:
        remote_commit.finish_killed_commit(RemoteFolder(loaded.parent))
        if not loaded.extension:
            remote_commit.finish_killed_commit(RemoteFolder(loaded))
