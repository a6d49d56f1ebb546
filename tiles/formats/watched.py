"""Notices when the files behind a source change."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from cumulon.tiles.errors import BadValueError, FileError
from cumulon.tiles.formats.opened import FileSource
from cumulon.tiles.formats.versions import Version, identity_of, stamp_of, version_of
from cumulon.tiles.grid import Region, Tile
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import Source, as_matrix

MAX_FILES_CHECKED_EACH_READ = 16
SAMPLED_BLOCKS, SAMPLED_EDGE = 16, 512


@dataclass(frozen=True)
class WatchedSource(FileSource):
    """Tiles are read at any time, and again after a loss. They must all be of one version."""

    source: Source
    files: tuple[Location, ...]
    options: dict[str, Any]
    """Those that `cm.load` was given."""
    version: Version
    rereads_cheaply: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def read(self, region: Region) -> Tile:
        is_read = False
        try:
            tile: Tile = self.source.read(region)
            is_read = True
        finally:
            # After an error, a change is the likely cause.
            if self._is_checked_each_read or not is_read:
                self._require_stamps(tuple(map(stamp_of, self.files)))
        return tile

    def identity(self) -> str:
        contents = self._sample_values() if self._is_unlisted else identity_of(self.files)
        return xxhash.xxh3_128_hexdigest(repr((sorted(self.options.items()), contents)).encode())

    def require_found(self) -> None:
        """Check that this process can read the files that `cm.load` found."""
        if self.files[0].is_local or not self.files[0].is_folder:
            self.require_unchanged()
        if not self.files[0].is_local:
            # Every node would take long to list a large store, which the driver does anyway.
            self.source.read((slice(0, 1), slice(0, 1)))

    def require_unchanged(self) -> None:
        version = version_of(self.files)
        self._require_stamps(version.stamps)
        is_same = not self._is_unlisted or self._first_values == self._sample_values()
        if version != self.version or not is_same:
            raise self.files[0].changed()

    def may_have_given_other_data(self) -> bool:
        """Whether it has changed, and a read could have missed that."""
        try:
            if not self._is_checked_each_read:
                self.require_unchanged()
        except (BadValueError, FileError) as error:
            # No wrong data was read from files that are gone.
            return isinstance(error, BadValueError)
        return False

    @property
    def _is_checked_each_read(self) -> bool:
        """Many files, or a folder, would take too long; they are checked when the run ends."""
        return len(self.files) <= MAX_FILES_CHECKED_EACH_READ and not self.files[0].is_folder

    def _require_stamps(self, stamps: tuple[str, ...]) -> None:
        for file, then, now in zip(self.files, self.version.stamps, stamps, strict=True):
            if then != now:
                raise file.changed()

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
