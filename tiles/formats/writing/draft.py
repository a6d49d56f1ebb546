"""The hidden place, at its destination, in which an output is built."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Protocol

from cumulon.tiles.errors import RunError


@dataclass(frozen=True)
class Parts:
    """What an output consists of: files, or the pieces of one file."""

    count: int
    are_pieces: bool = False
    size_bytes: int | None = None
    """Of a file of pieces, if it is known beforehand. Its pieces then come with offsets."""

    def require_written(self, path: str, written: int) -> None:
        if written != self.count:
            raise RunError(
                f"the output {path} is not whole: {written:,} of its {self.count:,} parts are there"
            )


class Draft(Protocol):
    """It has no state but in its store, so each node may have a copy. A write may be repeated."""

    @property
    def name(self) -> str:
        """The output's file name."""

    @property
    def min_piece_bytes(self) -> int:
        """Of each piece but the last."""

    def require_room(self, needed_bytes: float) -> None: ...

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Add files to an output that is a folder."""

    def write_piece(
        self, number: int, chunks: Iterable[bytes | memoryview], offset: int | None = None
    ) -> None:
        """Add a piece to an output that is one file."""

    def writing_whole(self) -> AbstractContextManager[IO[bytes]]:
        """Write an output that is one file from start to end."""

    def access_check(self) -> AbstractContextManager[Callable[[], object]]:
        """Yield a function that raises in a process which cannot write to this draft."""
