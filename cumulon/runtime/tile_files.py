"""Where a work directory keeps each tile."""

from collections.abc import Iterator
from contextlib import suppress
from glob import iglob
from pathlib import Path

from cumulon.tiles.store import TileKey


def tile_file(folder: Path, key: TileKey) -> Path:
    return folder / str(key.matrix) / "{}-{}-{}.arrow".format(*key[1:])


def tile_files(folder: Path) -> Iterator[tuple[TileKey, Path]]:
    # Path.glob fails if another node drops a matrix's folder meanwhile.
    for name in iglob("*/*.arrow", root_dir=folder):  # noqa: PTH207
        path = folder / name
        with suppress(ValueError, TypeError):
            yield TileKey(int(path.parent.name), *map(int, path.stem.split("-"))), path
