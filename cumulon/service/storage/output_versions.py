"""Tells a file that a job wrote from any other that is later put in its place."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import fsspec
import xxhash

from cumulon.tiles.formats.versions import stamp_of
from cumulon.tiles.io.locations import Location, is_url, locate

_BLOCK_BYTES = 2**22


def current_version(file: str) -> str | None:
    """Changes with the file's size, time or store's tag. None if there is no such file."""
    location = _existing(file)
    return location and _version(file, stamp_of(location))


def drafted_version(file: str, draft: Path) -> str:
    """What identifies `draft` once it has become `file`, even if the server dies just then.

    A rename keeps a file's time. An upload keeps only its contents: see `uploaded_version`.
    """
    location = Location(str(draft), fsspec.filesystem("file"), str(draft), is_folder=draft.is_dir())
    return _version(file, _checksum(location) if is_url(file) else stamp_of(location))


def uploaded_version(url: str) -> str | None:
    """The `drafted_version` of what is at the URL. It downloads all of it."""
    location = _existing(url)
    return location and _version(url, _checksum(location))


def last_modified(file: str) -> float | None:
    """In seconds of the epoch, for a folder that of its newest file."""
    if (location := _existing(file)) is None:
        return None
    with location.reading():
        times = [location.filesystem.modified(each.path) for each in _files(location).values()]
    return max((time.timestamp() for time in times), default=None)


def _existing(file: str) -> Location | None:
    (location := locate(_real(file), None)).filesystem.invalidate_cache()
    if not location.exists():
        return None
    with location.reading():
        return replace(location, is_folder=location.filesystem.isdir(location.path))


def _files(location: Location) -> dict[str, Location]:
    return {name: location.child(name) if name else location for name in sorted(location.details())}


def _checksum(location: Location) -> str:
    checksum = xxhash.xxh3_128()
    for name, each in _files(location).items():
        checksum.update(os.fsencode(name))
        with each.reading(), each.open() as file:
            while block := file.read(_BLOCK_BYTES):
                checksum.update(block)
    return checksum.hexdigest()


def _real(file: str) -> str:
    return file if is_url(file) else os.path.realpath(file)


def _version(file: str, stamp: str) -> str:
    path = _real(file).rpartition("://")[2]
    return hashlib.sha256(os.fsencode(f"{path} {stamp}")).hexdigest()
