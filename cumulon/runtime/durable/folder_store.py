"""A durable store in the files of a work directory."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import iglob
from itertools import takewhile
from pathlib import Path

from cumulon.runtime.durable.store import StoreSpec
from cumulon.tiles.errors import RunError
from cumulon.tiles.sparse import AnyTile
from cumulon.tiles.store.tile_file import read_tile, write_tile
from cumulon.tiles.store.tile_store import TileKey

TILES_FOLDER = "tiles"
_JOURNAL_LINES = {False: b"again\n", True: b"done!\n"}
"""They differ too much for damage to turn one into the other."""


@dataclass(frozen=True)
class FolderStore:
    """Each file is stamped with its run, matrix and position. Any other file counts as lost."""

    folder: Path
    run: str | None
    """None for a run that began in a work directory of version 1, whose tiles have no stamps."""

    # The slowest case: the driver fetches each tile from a cloud.
    spec = StoreSpec(bytes_per_second=10e6)

    def file_of(self, key: TileKey) -> Path:
        return self.folder / TILES_FOLDER / str(key.matrix) / "{}-{}-{}.arrow".format(*key[1:])

    def put(self, key: TileKey, tile: AnyTile) -> None:
        write_tile(tile, self.file_of(key), self._stamp(key))

    def get(self, key: TileKey) -> AnyTile | None:
        return read_tile(self.file_of(key), self._stamp(key))

    def tile_keys(self) -> Iterator[TileKey]:
        # Path.glob fails if another node deletes a matrix's folder meanwhile.
        names = iglob("*/*.arrow", root_dir=self.folder / TILES_FOLDER)  # noqa: PTH207
        for path in map(Path, names):
            with suppress(ValueError, TypeError):
                yield TileKey(int(path.parent.name), *map(int, path.stem.split("-")))

    def delete(self, instances: Collection[int]) -> None:
        for instance in instances:
            shutil.rmtree(self.folder / TILES_FOLDER / str(instance), ignore_errors=True)

    def read_journal(self) -> list[bool]:
        """It is cut off at the first damaged line. The run works out the rest again."""
        with write_errors(self._journal), self._journal.open("a+b") as journal:
            journal.seek(0)
            lines = list(takewhile(lambda line: line in _JOURNAL_LINES.values(), journal))
            journal.truncate(sum(map(len, lines)))
        return [line == _JOURNAL_LINES[True] for line in lines]

    def append_journal(self, verdicts: Sequence[bool]) -> None:
        with write_errors(self._journal), self._journal.open("ab") as journal:
            journal.write(b"".join(_JOURNAL_LINES[verdict] for verdict in verdicts))
            journal.flush()
            os.fsync(journal.fileno())

    @property
    def _journal(self) -> Path:
        # Named for the run, so that one that has lost its lease cannot overwrite another's.
        return self.folder / (f"verdicts-{self.run}.txt" if self.run else "verdicts.txt")

    def _stamp(self, key: TileKey) -> str | None:
        return self.run and "{}/{}/{}-{}-{}".format(self.run, *key)


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a failure of the run."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error}. If the disk is full, free some of it"
        ) from None
