"""The folders and buckets in which jobs may read and write."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

import fsspec

from cumulon.language.loading import load
from cumulon.language.matrix import Matrix
from cumulon.plans.ir.leaves import Loading
from cumulon.tiles.errors import BadValueError, MissingFileError
from cumulon.tiles.formats.options import Options
from cumulon.tiles.io.confinement import Confinement, Forbidden
from cumulon.tiles.io.locations import is_url, locate

_NOT_IN_URLS = "::", "@", "\\", "%", "#", "?"


class AllowedPaths:
    def __init__(self, locations: Iterable[str], private: Path) -> None:
        """`private` is forbidden even inside an allowed folder."""
        self._prefixes, self._folders = list[str](), list[Path]()
        self._private = private.resolve()
        for location in locations:
            if is_url(location):
                has_bucket = location.split("://")[1].strip("/")
                if location.lower().startswith(("file:", "local:")) or not has_bucket:
                    raise BadValueError(f"--allow takes a folder or a bucket's URL, not {location}")
                self._prefixes.append(location.rstrip("/") + "/")
            elif (folder := Path(location).expanduser().resolve()).is_dir():
                self._folders.append(folder)
            else:
                raise MissingFileError(f"the folder {location} to allow does not exist")

    def confinement(self, outputs: Iterable[str] = ()) -> Confinement:
        """The file access rules for a job that may replace `outputs`."""
        return Confinement(tuple(self._folders), self._private, frozenset(map(Path, outputs)))

    def require(self, location: str) -> None:
        if not self._allows(location):
            allowed = ", ".join([*map(str, self._folders), *self._prefixes]) or "none"
            raise Forbidden(
                f"{location[:300]} is outside the places that the queue allows: {allowed}"
            )

    def load(self, loading: Loading) -> Matrix:
        """A glob, folder or link may lead elsewhere, and is then refused before any work."""
        self.require(loading.path)
        if not is_url(loading.path):
            # A confined listing would leave out what it may not see, instead of refusing it.
            location = replace(locate(loading.path, None), filesystem=fsspec.filesystem("file"))
            for path in (path for match in location.matches() for path in _walk(match.path)):
                if not self._allows(path):
                    raise Forbidden(
                        f"{loading.path} leads outside the places that the queue allows"
                    )
        if unknown := loading.options.keys() - {field.name for field in fields(Options)}:
            raise BadValueError(f"a graph cannot load a file with {', '.join(sorted(unknown))}")
        return load(loading.path, loading.format, **loading.options)

    def _allows(self, location: str) -> bool:
        if is_url(location):
            is_plain = ".." not in location.split("/") and not any(
                m in location for m in _NOT_IN_URLS
            )
            return is_plain and f"{location}/".startswith(tuple(self._prefixes))
        if "\0" in location or not Path(location).is_absolute():
            return False
        return self.confinement().allows(Path(os.path.realpath(location)))


def _walk(path: str) -> Iterator[str]:
    """The path and everything under it. A folder is yielded before it is listed."""
    yield path
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
        seen.add(real)
        yield from (f"{folder}/{name}" for name in folders + files)
