"""Tells one version of an input's files from another, wherever they are."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cumulon.tiles.formats.reading.read_ahead import map_ahead
from cumulon.tiles.grid import axis_overlaps
from cumulon.tiles.io.locations import Location
from cumulon.tiles.io.stamps import CONTENT_TAGS, TIMES, Listing, content_tag, stamp


class Sampling(NamedTuple):
    """Blocks that are spread evenly over the files, from their first byte to their last."""

    blocks: int
    block_bytes: int


QUICK = Sampling(16, 2**16)
THOROUGH = Sampling(1024, 2**20)


class Version(NamedTuple):
    """Quick enough to take at every `cm.load` and every run."""

    stamps: tuple[str, ...]
    sample: str


class _File(NamedTuple):
    name: str
    """Inside its folder."""
    location: Location
    info: Mapping[str, Any]

    @property
    def tag(self) -> str | None:
        return content_tag(self.info, self.location.is_http)

    @property
    def stamp(self) -> list[str]:
        keys = ("size", *TIMES) if self.tag is None else ("size",)
        return [self.name, *(str(self.info.get(key)) for key in (*keys, *CONTENT_TAGS))]


def stamp_of(location: Location) -> str:
    """Changes when a file's size, time or tag does. It reads no content."""
    return _hash([file.stamp for file in _files_of(location)])


def with_versions(locations: Sequence[Location]) -> tuple[list[Location], Version]:
    """Locations from which only the present version can be read, and that version."""
    each = _files_of_each(locations)
    stamps = tuple(_hash([file.stamp for file in files]) for files in each)
    version = Version(stamps, _sample([file for files in each for file in files], QUICK))
    return list(map(_as_loaded, locations, each)), version


def _as_loaded(location: Location, files: Sequence[_File]) -> Location:
    if not location.is_folder:
        info = files[0].info
        size_bytes = location.size_bytes if info["size"] is None else info["size"]
        return replace(location, size_bytes=size_bytes, stamp=stamp(info, location.is_http))
    if location.is_http:
        return replace(location, loaded_at=time.time())
    return replace(location, listing=Listing.of({file.name: file.info for file in files}))


def identity_of(locations: Sequence[Location]) -> str:
    """The same for files that were moved, and different for other contents.

    A file is identified by its store's tag, such as an ETag. Files without one are hashed, in full
    if they are small enough. Otherwise they are sampled, and their times count too.
    """
    files = [file for files in _files_of_each(locations) for file in files]
    facts: list[object] = [[file.name, file.info["size"], file.tag] for file in files]
    untagged = [file for file in files if file.tag is None]
    if sum(file.info["size"] or 0 for file in untagged) > THOROUGH.blocks * THOROUGH.block_bytes:
        facts += [file.stamp for file in untagged]
    return _hash([facts, _sample(files, THOROUGH)])


def _files_of_each(locations: Sequence[Location]) -> list[list[_File]]:
    return list(map_ahead(_files_of, locations, locations[0].is_local))


def _files_of(location: Location) -> list[_File]:
    files = []
    for name, listed in sorted(location.details().items()):
        at = location.child(name) if name else location
        # A listing gives the size and time of a link, not those of its file.
        info = at.details()[""] if name and listed.get("islink") else listed
        if info["type"] != "directory":
            files.append(_File(name, at, info))
        elif name and listed.get("islink"):
            below = _files_of(replace(at, is_folder=True))
            files += (file._replace(name=f"{name}/{file.name}") for file in below)
    return files


def _sample(files: Sequence[_File], sampling: Sampling) -> str:
    files = [file for file in files if file.tag is None and file.info["size"]]
    cuts = np.cumsum([0, *(file.info["size"] for file in files)]).tolist()
    blocks, block_bytes = sampling
    if cuts[-1] <= blocks * block_bytes:
        starts = list(range(0, cuts[-1], block_bytes))
    else:
        starts = [number * (cuts[-1] - block_bytes) // (blocks - 1) for number in range(blocks)]
    checksum = xxhash.xxh3_128()
    for start in starts:
        block = slice(start, min(start + block_bytes, cuts[-1]))
        for number, inside, _ in axis_overlaps(cuts, block):
            with (at := files[number].location).reading():
                checksum.update(
                    at.filesystem.cat_file(at.path, start=inside.start, end=inside.stop)
                )
    return checksum.hexdigest()


def _hash(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())
