"""Where a work directory keeps each tile."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cumulon.tiles.store import TileKey


def tile_file(folder: Path, key: TileKey) -> Path:
    return folder / str(key.matrix) / "{}-{}-{}.arrow".format(*key[1:])


def tile_files(folder: Path) -> Iterator[tuple[TileKey, Path]]:
    for path in folder.glob("*/*.arrow"):
        with suppress(ValueError, TypeError):
            yield TileKey(int(path.parent.name), *map(int, path.stem.split("-"))), path
