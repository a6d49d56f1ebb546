"""Tells a file that a job wrote from any other that is later put in its place."""

import hashlib
import os
from dataclasses import replace

import fsspec
import xxhash

from cumulon.tiles.formats.versions import stamp_of
from cumulon.tiles.formats.writing.draft import Draft
from cumulon.tiles.io.locations import Location, is_url, locate
from cumulon.tiles.io.remote_folder import RemoteFolder
from cumulon.tiles.outputs.local_draft import LocalDraft
from cumulon.tiles.outputs.remote_draft import RemoteDraft

_BLOCK_BYTES = 2**22


def current_version(file: str) -> str | None:
    """Changes with the file's size, time or store's tag. None if there is no such file."""
    location = _existing(file)
    return _version(file, stamp_of(location)) if location else None


def drafted_version(file: str, draft: Draft) -> str:
    """What identifies `draft` once it has become `file`, even if the server dies just then.

    A rename keeps a file's time. On S3 each file gets its draft's id as a tag. A copy in another
    store keeps only the contents.
    """
    if isinstance(draft, LocalDraft):
        path, is_folder = str(draft.output), draft.output.is_dir()
        location = Location(path, fsspec.filesystem("file"), path, is_folder=is_folder)
        return _version(file, stamp_of(location))
    assert isinstance(draft, RemoteDraft)
    if draft.run.out.is_s3:
        return _version(file, draft.run.id)
    drafted = _existing(file.removesuffix(draft.name) + draft.run.new(draft.name))
    return _version(file, _checksum(drafted) if drafted else "")


def uploaded_version(url: str) -> str | None:
    """The `drafted_version` of what is at the URL. Except from S3, it downloads all of it."""
    if (location := _existing(url)) is None:
        return None
    if not (folder := RemoteFolder(location.parent)).is_s3:
        return _version(url, _checksum(location))
    tags = {folder.tag_of(name) or "" for name in folder.files_at(location.name)}
    return _version(url, " ".join(sorted(tags)))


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
