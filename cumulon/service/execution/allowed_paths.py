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
    def __init__(self, places: Iterable[str], private: Path) -> None:
        """`private` is barred even inside an allowed folder."""
        self._prefixes, self._folders = list[str](), list[Path]()
        self._private = private.resolve()
        for place in places:
            if is_url(place):
                has_bucket = place.split("://")[1].strip("/")
                if place.lower().startswith(("file:", "local:")) or not has_bucket:
                    raise BadValueError(f"--allow takes a folder or a bucket's URL, not {place}")
                self._prefixes.append(place.rstrip("/") + "/")
            elif (folder := Path(place).expanduser().resolve()).is_dir():
                self._folders.append(folder)
            else:
                raise MissingFileError(f"the folder {place} to allow does not exist")

    def confinement(self, outputs: Iterable[str] = ()) -> Confinement:
        """For a job that may replace these files."""
        return Confinement(tuple(self._folders), self._private, frozenset(map(Path, outputs)))

    def require(self, place: str) -> None:
        if not self._allows(place):
            allowed = ", ".join([*map(str, self._folders), *self._prefixes]) or "none"
            raise Forbidden(f"{place[:300]} is outside the places that the queue allows: {allowed}")

    def load(self, loading: Loading) -> Matrix:
        """A glob, folder or link may lead elsewhere, and is then refused before any work."""
        self.require(loading.path)
        if not is_url(loading.path):
            # A confined listing would leave out what it may not see, instead of refusing it.
            location = replace(locate(loading.path, None), filesystem=fsspec.filesystem("file"))
            for path in (path for match in location.matches() for path in _within(match.path)):
                if not self._allows(path):
                    raise Forbidden(
                        f"{loading.path} leads outside the places that the queue allows"
                    )
        if unknown := loading.options.keys() - {field.name for field in fields(Options)}:
            raise BadValueError(f"a graph cannot load a file with {', '.join(sorted(unknown))}")
        return load(loading.path, loading.format, **loading.options)

    def _allows(self, place: str) -> bool:
        if is_url(place):
            is_plain = ".." not in place.split("/") and not any(m in place for m in _NOT_IN_URLS)
            return is_plain and f"{place}/".startswith(tuple(self._prefixes))
        if "\0" in place or not Path(place).is_absolute():
            return False
        return self.confinement().allows(Path(os.path.realpath(place)))


def _within(path: str) -> Iterator[str]:
    """A folder comes before anything in it is looked at."""
    yield path
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
        seen.add(real)
        yield from (f"{folder}/{name}" for name in folders + files)
