"""Whose each output is. A job may replace only what its user's finished jobs have written.

A job claims each of its files, and also the file's name, which stands for all formats.
"""

import hashlib
import os
import posixpath
from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from cumulon.service.storage.tables import UNFINISHED, Attempt, Job, OutputClaim
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.writing import OUTPUT_FORMATS
from cumulon.tiles.io.locations import is_url, locate


class Taken(CumulonError, FileExistsError):
    """An output that is not the job's to replace."""


class Place(NamedTuple):
    file: str
    """Its path or URL, with no link in it."""
    exists: bool
    names: dict[str, bool]
    """Its name, and those of folders around it that are named like outputs, such as Y.zarr. For
    each, whether it exists in any format."""


def find_places(files: Iterable[str]) -> list[Place]:
    exists, places = cache(_exists), []
    for file in sorted({path for each in files for path in real_paths(each)}):
        folders = accumulate(file.split("/")[:-1], "{}/{}".format)
        names = {
            name: any(exists(f"{name}.{format}") for format in OUTPUT_FORMATS)
            for path in (file, *folders)
            if (name := _name_of(path)) != path
        }
        places.append(Place(file, exists(file), names))
    return places


def real_paths(file: str) -> set[str]:
    """A link has two: its own, and the one that it is written through to."""
    if is_url(file):
        return {file}
    folder, name = os.path.split(file)
    return {os.path.realpath(file), str(Path(os.path.realpath(folder), name))}


def keys_of(file: str) -> set[str]:
    return {_key(file), _key(_name_of(file))}


def claim(session: Session, places: list[Place], job: Job) -> None:
    """A claim holds while its job is under way, and after that while the output exists."""
    for place in places:
        for path, exists in (place.names | {place.file: place.exists}).items():
            earlier = session.get(OutputClaim, _key(path))
            if earlier and earlier.job_id != job.id:
                _require_given_up(session, path, exists, session.get_one(Job, earlier.job_id), job)
        if place.exists and not session.get(OutputClaim, _key(place.file)):
            raise Taken(
                f"{place.file} exists, and no job of yours wrote it. Choose another --out, or "
                "remove it"
            )
    for key in {key for place in places for key in keys_of(place.file)}:
        session.merge(OutputClaim(place=key, job_id=job.id))


def _require_given_up(session: Session, path: str, exists: bool, holder: Job, job: Job) -> None:
    whose = f"{path} is an output of {holder.user.name}'s job {holder.id}"
    # A job that was cancelled may still be saving its outputs.
    running = select(Attempt.id).filter_by(job_id=holder.id, ended=None)
    if holder.state in UNFINISHED or session.scalar(running):
        raise Taken(f"{whose}, which has not finished. Choose another --out")
    if exists and holder.user_id != job.user_id:
        raise Taken(f"{whose}. Choose another --out, or ask them to remove it")


def _name_of(path: str) -> str:
    stem, _, extension = path.rpartition(".")
    return stem if extension.lower() in OUTPUT_FORMATS else path


def _key(path: str) -> str:
    """Many disks ignore case, and a store may have several schemes."""
    plain = posixpath.normpath(path.rpartition("://")[2]).casefold()
    # A path may be too long for a database's key, and hold bytes that are not text.
    return hashlib.sha256(os.fsencode(plain)).hexdigest()


def _exists(file: str) -> bool:
    (location := locate(file, None)).filesystem.invalidate_cache()
    return location.exists()
