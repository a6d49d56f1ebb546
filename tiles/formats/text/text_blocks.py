"""Reads blocks of a text file again, on any node, without parsing what precedes them."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from cumulon.tiles.formats.text.streams import open_text
from cumulon.tiles.io.locations import Location

_MAX_CURSORS = 4


class TextBlock(NamedTuple):
    position: int
    """As the text stream's `tell` gave it."""
    chars: int
    checksum: int

    @classmethod
    def of(cls, position: int, text: str) -> "TextBlock":
        return cls(position, len(text), zlib.crc32(text.encode()))


@dataclass(eq=False)
class _Cursor:
    """An open file. Gzip cannot seek, so a process keeps a few open to go on from."""

    token: str
    stream: IO[str]
    closer: ExitStack = field(repr=False)
    next_block: int = 0


_cursors: list[_Cursor] = []
_cursors_lock = threading.Lock()


@dataclass(frozen=True)
class TextBlocks:
    file: Location
    encoding: str | None
    blocks: tuple[TextBlock, ...]

    def read(self, token: str, numbers: range) -> Iterator[str]:
        cursor = self._nearest_cursor(token, numbers.start)
        with cursor.closer:
            if self.file.is_gzipped and cursor.next_block:
                for block in self.blocks[cursor.next_block : numbers.start]:
                    cursor.stream.read(block.chars)
            else:
                cursor.stream.seek(self.blocks[numbers.start].position)
            for block in self.blocks[numbers.start : numbers.stop]:
                text = cursor.stream.read(block.chars)
                if TextBlock.of(block.position, text) != block:
                    raise self.file.changed()
                yield text
            if self.file.is_gzipped and numbers.stop < len(self.blocks):
                _keep(_Cursor(token, cursor.stream, cursor.closer.pop_all(), numbers.stop))

    def _nearest_cursor(self, token: str, block: int) -> _Cursor:
        with _cursors_lock:
            if behind := [c for c in _cursors if c.token == token and c.next_block <= block]:
                _cursors.remove(nearest := max(behind, key=lambda cursor: cursor.next_block))
                return nearest
        closer = ExitStack()
        return _Cursor(token, closer.enter_context(open_text(self.file, self.encoding)), closer)


def _keep(cursor: _Cursor) -> None:
    with _cursors_lock:
        _cursors.append(cursor)
        if len(_cursors) > _MAX_CURSORS:
            _cursors.pop(0).closer.close()
