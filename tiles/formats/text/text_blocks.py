"""Reads blocks of a text file again, on any node, without parsing what precedes them."""

import threading
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from cumulon.tiles.formats.text.streams import open_text
from cumulon.tiles.io.locations import Location


class TextBlock(NamedTuple):
    position: int
    """As the text stream's `tell` gave it."""
    chars: int
    checksum: int

    @classmethod
    def of(cls, position: int, text: str) -> "TextBlock":
        return cls(position, len(text), zlib.crc32(text.encode()))


class _Cursor(NamedTuple):
    """An open file. Gzip cannot seek, so a process keeps a few open to go on from."""

    token: str
    next_block: int
    texts: Iterator[str]
    """A generator, which closes the file when it is dropped."""


_cursors: deque[_Cursor] = deque(maxlen=4)
_cursors_lock = threading.Lock()


@dataclass(frozen=True)
class TextBlocks:
    file: Location
    encoding: str | None
    blocks: tuple[TextBlock, ...]

    def read(self, token: str, numbers: range) -> Iterator[str]:
        cursor = _Cursor(token, numbers.start, self._read_from(numbers.start))
        with _cursors_lock:
            if behind := [c for c in _cursors if c.token == token and c.next_block <= numbers[0]]:
                _cursors.remove(cursor := max(behind, key=lambda c: c.next_block))
        skipped = numbers.start - cursor.next_block
        yield from islice(cursor.texts, skipped, skipped + len(numbers))
        if self.file.is_gzipped and numbers.stop < len(self.blocks):
            with _cursors_lock:
                _cursors.append(cursor._replace(next_block=numbers.stop))

    def _read_from(self, first: int) -> Iterator[str]:
        with open_text(self.file, self.encoding) as stream:
            stream.seek(self.blocks[first].position)
            for block in self.blocks[first:]:
                text = stream.read(block.chars)
                if TextBlock.of(block.position, text) != block:
                    raise self.file.changed()
                yield text
