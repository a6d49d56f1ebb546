"""Numbers that tell one version of a file from another, without reading it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

CONTENT_TAGS = ("md5Hash", "crc32c", "ETag", "etag", "generation")
TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified")


def content_tag(info: Mapping[str, Any], is_http: bool) -> str | None:
    """A web server's own tag is often made of the size and time alone."""
    return None if is_http else next(map(str, filter(None, map(info.get, CONTENT_TAGS))), None)


def stamp(info: Mapping[str, Any], is_http: bool = False) -> int:
    """Of what a filesystem says of a file: its content tag, or else its size and time."""
    if tag := content_tag(info, is_http):
        return _number(tag.strip('"'))
    return _number(repr([str(info.get(key)) for key in ("size", *TIMES, *CONTENT_TAGS)]))


class Listing(NamedTuple):
    """The size and stamp of each file in a folder. It is compact, since every task gets a copy."""

    hashed_names: NDArray[np.uint64]
    """Sorted."""
    sizes: NDArray[np.int64]
    stamps: NDArray[np.uint64]

    @classmethod
    def of(cls, details: Mapping[str, Mapping[str, Any]]) -> "Listing":
        rows = sorted((_number(name), info["size"], stamp(info)) for name, info in details.items())
        names, sizes, stamps = np.array(rows, np.uint64).reshape(-1, 3).T
        return cls(names.copy(), sizes.astype(np.int64), stamps.copy())

    def find(self, name: str) -> tuple[int, int] | None:
        """The size and the stamp."""
        at = self.hashed_names.searchsorted(hashed := np.uint64(_number(name)))
        if at == len(self.hashed_names) or self.hashed_names[at] != hashed:
            return None
        return int(self.sizes[at]), int(self.stamps[at])


def _number(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"))
