"""Notices when the files behind a source change."""

import hashlib
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cumulon.tiles.formats.locations import Location
from cumulon.tiles.grid import Region, Tile
from cumulon.tiles.sources import Source

MAX_FILES_CHECKED_EACH_READ = 16


@dataclass(frozen=True)
class WatchedSource:
    """Tiles are read at any time, and again after a loss. They must all be of one version."""

    source: Source
    files: tuple[Location, ...]
    options: str
    stamps: tuple[str, ...]
    rereads_cheaply: bool
    on_driver: ClassVar[bool] = False
    density: ClassVar[None] = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    def read(self, region: Region) -> Tile:
        try:
            tile: Tile = self.source.read(region)
        finally:
            # Many files, or a folder, would take too long; they are checked when the run ends.
            if len(self.files) <= MAX_FILES_CHECKED_EACH_READ and not self.files[0].is_folder:
                self.require_unchanged()
        return tile

    def identity(self) -> str:
        return hashlib.sha256(repr((self.options, self.stamps)).encode()).hexdigest()[:32]

    def require_found(self) -> None:
        """That this process can read the files that `cm.load` found."""
        self.require_unchanged()
        if not self.files[0].is_local:
            # A remote folder has no stamp.
            self.source.read((slice(0, 1), slice(0, 1)))

    def require_unchanged(self) -> None:
        for file, stamp in zip(self.files, self.stamps, strict=True):
            if file.stamp() != stamp:
                raise file.changed()
