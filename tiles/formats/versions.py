"""Tells one version of an input's files from another, wherever they are."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cumulon.tiles.grid import axis_overlaps
from cumulon.tiles.io.locations import Location

_CONTENT_TAGS = ("md5Hash", "crc32c", "ETag", "etag", "generation")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified")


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
        """A web server's own tag is often made of the size and time alone."""
        tags = () if self.location.is_http else filter(None, map(self.info.get, _CONTENT_TAGS))
        return next(map(str, tags), None)

    @property
    def stamp(self) -> list[str]:
        keys = ("size", *_TIMES) if self.tag is None else ("size",)
        return [self.name, *(str(self.info.get(key)) for key in (*keys, *_CONTENT_TAGS))]


def stamp_of(location: Location) -> str:
    """Changes when a file's size, time or tag does. It reads no content."""
    return _hash([file.stamp for file in _files_of(location)])


def version_of(locations: Sequence[Location]) -> Version:
    each = [_files_of(location) for location in locations]
    stamps = tuple(_hash([file.stamp for file in files]) for files in each)
    return Version(stamps, _sample([file for files in each for file in files], QUICK))


def identity_of(locations: Sequence[Location]) -> str:
    """The same for files that were moved, and different for other contents.

    A file is identified by its store's tag, such as an ETag. Files without one are hashed, in full
    if they are small enough. Otherwise they are sampled, and their times count too.
    """
    files = [file for location in locations for file in _files_of(location)]
    facts: list[object] = [[file.name, file.info["size"], file.tag] for file in files]
    untagged = [file for file in files if file.tag is None]
    if sum(file.info["size"] or 0 for file in untagged) > THOROUGH.blocks * THOROUGH.block_bytes:
        facts += [file.stamp for file in untagged]
    return _hash([facts, _sample(files, THOROUGH)])


def _files_of(location: Location) -> list[_File]:
    files = []
    for name, info in sorted(location.details().items()):
        at = location.child(name) if name else location
        # A listing gives the size and time of a link, not those of its file.
        files.append(_File(name, at, at.details()[""] if name and info.get("islink") else info))
    return [file for file in files if file.info["type"] != "directory"]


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
