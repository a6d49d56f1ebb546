"""Notices when the files behind a source change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from cumulon.tiles.caching import cached_property
from cumulon.tiles.formats.opened import FileSource
from cumulon.tiles.formats.reading.file_layout import FileLayout, Sizes
from cumulon.tiles.formats.reading.ranges import read_range
from cumulon.tiles.formats.reading.reads import Read
from cumulon.tiles.formats.versions import Version, identity_of, with_versions
from cumulon.tiles.grid import Region
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import as_matrix

SAMPLED_BLOCKS, SAMPLED_EDGE = 16, 512
_NO_VERSION = Version((), "")


@dataclass(frozen=True, eq=False, kw_only=True)
class WatchedFiles:
    """Nodes read them at any time, and again after a loss. They must all be of one version.

    Each read checks the file that it reads. This checks them all, and identifies them.
    """

    files: tuple[Location, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """Those that `cm.load` was given."""
    version: Version = _NO_VERSION

    def identity(self) -> str:
        facts = sorted(self.options.items()), self._contents_hash()
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())

    def require_found(self) -> None:
        """Check that this process can read the files that `cm.load` found."""
        # Every node would take long to ask about every remote file, which the driver does anyway.
        if self.files[0].is_local:
            self.require_unchanged()
        else:
            self._read_a_little()

    def require_unchanged(self) -> None:
        version = with_versions(self.files)[1]
        for file, then, now in zip(self.files, self.version.stamps, version.stamps, strict=True):
            if then != now:
                raise file.changed()
        if version != self.version:
            raise self.files[0].changed()

    def _contents_hash(self) -> str:
        return identity_of(self.files)

    def _read_a_little(self) -> None:
        read_range(self.files[0], 0, 1)


@dataclass(frozen=True)
class WatchedSource(WatchedFiles, FileSource):
    """A dense matrix, any region of which can be read from its files."""

    source: FileSource
    rereads_cheaply: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def reads(self, regions: Sequence[Region], sizes: Sizes) -> Iterable[Read]:
        return self.source.reads(regions, sizes)

    def file_layout(self, sizes: Sizes) -> FileLayout:
        return self.source.file_layout(sizes)

    def require_unchanged(self) -> None:
        super().require_unchanged()
        if self._is_unlisted and self._first_values != self._sample_values():
            raise self.files[0].changed()

    def _contents_hash(self) -> str:
        return self._sample_values() if self._is_unlisted else super()._contents_hash()

    def _read_a_little(self) -> None:
        if self.files[0].is_folder:
            rows, columns = (slice(0, min(length, 1)) for length in as_matrix(self.shape))
            self.read((rows, columns))
        else:
            super()._read_a_little()

    @property
    def _is_unlisted(self) -> bool:
        """A Zarr array on a web server is known only by its values."""
        return self.files[0].is_folder and self.files[0].is_http

    @cached_property
    def _first_values(self) -> str:
        return self._sample_values()

    def _sample_values(self) -> str:
        """A hash of blocks along the diagonal."""
        shape, checksum = np.array(as_matrix(self.shape)), xxhash.xxh3_128()
        corners = np.linspace(0, np.maximum(shape - SAMPLED_EDGE, 0), SAMPLED_BLOCKS, dtype=int)
        for corner in np.unique(corners, axis=0):
            rows, columns = map(slice, corner.tolist(), np.minimum(corner + SAMPLED_EDGE, shape))
            checksum.update(self.source.read((rows, columns)).tobytes())
        return checksum.hexdigest()
