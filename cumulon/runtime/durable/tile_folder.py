"""The tiles of a work directory."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import NamedTuple

from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_file import read_tile, write_tile
from cumulon.tiles.store.tile_store import TileKey


class TileFolder(NamedTuple):
    """Each file is stamped with its run, matrix and position. Any other counts as lost."""

    path: Path
    run: str | None
    """None for a run that began in a work directory of version 1, whose tiles have no stamps."""

    def file_of(self, key: TileKey) -> Path:
        return self.path / str(key.matrix) / "{}-{}-{}.arrow".format(*key[1:])

    def write(self, key: TileKey, tile: AnyTile) -> None:
        write_tile(tile, self.file_of(key), self._stamp(key))

    def read(self, key: TileKey) -> AnyTile | None:
        return read_tile(self.file_of(key), self._stamp(key))

    def tile_keys(self) -> Iterator[TileKey]:
        # Path.glob fails if another node drops a matrix's folder meanwhile.
        for path in map(Path, iglob("*/*.arrow", root_dir=self.path)):  # noqa: PTH207
            with suppress(ValueError, TypeError):
                yield TileKey(int(path.parent.name), *map(int, path.stem.split("-")))

    def instances(self) -> list[int]:
        return [int(path.name) for path in self.path.glob("*") if path.name.isdecimal()]

    def drop(self, instance: int) -> None:
        shutil.rmtree(self.path / str(instance), ignore_errors=True)

    def _stamp(self, key: TileKey) -> str | None:
        return self.run and "{}/{}/{}-{}-{}".format(self.run, *key)
