"""Who owns each output. A job may replace only what its user's finished jobs have written.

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

from cumulon.service.storage.output_versions import current_version
from cumulon.service.storage.tables import UNFINISHED, Attempt, Job, OutputClaim, OutputVersion
from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.writing import OUTPUT_FORMATS
from cumulon.tiles.io.locations import is_url


class OutputTakenError(CumulonError, FileExistsError):
    """An output that is not the job's to replace."""


class OutputFile(NamedTuple):
    file: str
    """Its path or URL, with no link in it."""
    version: str | None
    """None if it does not exist."""
    names: dict[str, bool]
    """Its path without the extension, and the same for enclosing folders such as Y.zarr. For
    each, whether it exists in any format."""


def inspect_outputs(files: Iterable[str]) -> list[OutputFile]:
    version, output_files = cache(current_version), []
    for file in sorted({path for each in files for path in real_paths(each)}):
        folders = accumulate(file.split("/")[:-1], "{}/{}".format)
        names = {
            name: any(version(f"{name}.{format}") for format in OUTPUT_FORMATS)
            for path in (file, *folders)
            if (name := _without_format(path)) != path
        }
        output_files.append(OutputFile(file, version(file), names))
    return output_files


def real_paths(file: str) -> set[str]:
    """A link has two real paths: its own, and its target's."""
    if is_url(file):
        return {file}
    folder, name = os.path.split(file)
    return {os.path.realpath(file), str(Path(os.path.realpath(folder), name))}


def keys_of(file: str) -> set[str]:
    return {_key(file), _key(_without_format(file))}


def claim(session: Session, output_files: list[OutputFile], job: Job) -> None:
    """A claim holds while its job is under way, and after that while the output exists."""
    for output in output_files:
        for path, exists in (output.names | {output.file: bool(output.version)}).items():
            earlier = session.get(OutputClaim, _key(path))
            if earlier and earlier.job_id != job.id:
                _check_released(session, path, exists, session.get_one(Job, earlier.job_id), job)
        if output.version and not session.get(OutputVersion, (output.version, job.user_id)):
            raise OutputTakenError(
                f"{output.file} exists, and no job of yours wrote it, or it has changed since. "
                "Choose another --out, or remove it"
            )
    for key in {key for output in output_files for key in keys_of(output.file)}:
        session.merge(OutputClaim(place=key, job_id=job.id))


def _check_released(session: Session, path: str, exists: bool, holder: Job, job: Job) -> None:
    whose = f"{path} is an output of {holder.user.name}'s job {holder.id}"
    # A job that was cancelled may still be saving its outputs.
    running = select(Attempt.id).filter_by(job_id=holder.id, ended=None)
    if holder.state in UNFINISHED or session.scalar(running):
        raise OutputTakenError(f"{whose}, which has not finished. Choose another --out")
    if exists and holder.user_id != job.user_id:
        raise OutputTakenError(f"{whose}. Choose another --out, or ask them to remove it")


def _without_format(path: str) -> str:
    stem, _, extension = path.rpartition(".")
    return stem if extension.lower() in OUTPUT_FORMATS else path


def _key(path: str) -> str:
    """Many disks ignore case, and a store may have several schemes."""
    plain = posixpath.normpath(path.rpartition("://")[2]).casefold()
    # A path may be too long for a database's key, and hold bytes that are not text.
    return hashlib.sha256(os.fsencode(plain)).hexdigest()
