"""The draft of one output in a local or shared folder."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, ClassVar

from cumulon.tiles.errors import FileError
from cumulon.tiles.formats.writing.draft import Parts
from cumulon.tiles.io.disk import start_flush, tree
from cumulon.tiles.units import format_bytes


@dataclass(frozen=True)
class LocalDraft:
    shown: str
    """The output's path, for messages."""
    folder: Path
    min_piece_bytes: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def output(self) -> Path:
        """The file or folder that is committed."""
        return self.folder / f"output{self.folder.suffix}"

    def require_room(self, needed_bytes: float) -> None:
        free_bytes = shutil.disk_usage(next(filter(Path.exists, self.folder.parents))).free
        if needed_bytes > free_bytes:
            raise FileError(
                f"cannot write {self.shown}: it needs about {format_bytes(needed_bytes)}, "
                f"and the disk has {format_bytes(free_bytes)} free"
            )

    def start(self, parts: Parts) -> None:
        self.folder.mkdir(parents=True)
        if parts.are_pieces:
            with self.output.open("wb") as file:
                file.truncate(parts.size_bytes or 0)

    def write_files(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            with self._writing(self.output / name) as file:
                file.write(content)
                # One by one, so that a late writer cannot make a removed draft again.
                for folder in reversed(Path(name).parents):
                    (self.output / folder).mkdir(exist_ok=True)

    def write_piece(
        self, number: int, chunks: Iterable[bytes | memoryview], offset: int | None = None
    ) -> None:
        if offset is None:
            with self._writing(self._piece(number)) as file:
                file.writelines(chunks)
            return
        with self.output.open("r+b") as file:
            file.seek(offset)
            file.writelines(chunks)
            start_flush(file, offset)
        # It is in its place already, so it leaves nothing to append.
        self._piece(number).touch()

    def writing_whole(self) -> AbstractContextManager[IO[bytes]]:
        return self._writing(self.output)

    @contextmanager
    def access_check(self) -> Iterator[Callable[[], object]]:
        """The other process must be able to remove a new file here."""
        (token := self.folder / f".seen-{uuid.uuid4().hex}").touch()
        try:
            yield partial(Path.unlink, token)
        finally:
            token.unlink(missing_ok=True)

    def finish(self, parts: Parts) -> None:
        """Require all the parts, and join pieces."""
        if not parts.are_pieces:
            parts.require_written(self.shown, sum(map(Path.is_file, tree(self.output))))
            return
        pieces = list(map(self._piece, range(parts.count)))
        parts.require_written(self.shown, sum(map(Path.exists, pieces)))
        with self.output.open("ab") as joined:
            for piece in pieces:
                with piece.open("rb") as file:
                    shutil.copyfileobj(file, joined, 2**20)
                piece.unlink()

    def _piece(self, number: int) -> Path:
        return self.folder / f"piece-{number}"

    @contextmanager
    def _writing(self, path: Path) -> Iterator[IO[bytes]]:
        """A killed writer leaves no half file at `path`."""
        with (scratch := self.folder / f"scratch-{uuid.uuid4().hex}").open("wb") as file:
            yield file
        scratch.replace(path)
