"""Cuts the text of a sparse file into blocks of whole lines, which can be parsed in any order."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np

from cumulon.tiles.formats import limits
from cumulon.tiles.formats.reading.ranges import FetchedFile, Span, read_range
from cumulon.tiles.formats.text.streams import (
    MAX_LINE_CHARS,
    encoding_error,
    long_line_error,
    open_text,
)
from cumulon.tiles.io.locations import Location

_MAX_QUOTED_BYTES = 8 * 2**20
"""A quote that is not closed within so much text is taken for a part of its cell."""
_FIRST_BLOCK_BYTES = 2**17
"""It may be read only for its header."""
_USUAL_LINE_BYTES = 2**10
_LINE_END = re.compile(rb"\r\n?|\n")


class TextStretch(NamedTuple):
    file: Location
    encoding: str | None = None
    span: Span | None = None
    """It has the lines that start within this. None stands for a file that cannot be cut."""
    line: int | None = 1
    """The number of its first line, if the lines above it were counted."""

    def read(self) -> Iterable["TextBlock"]:
        if self.span is None:
            return scan(self.file, self.encoding, as_loaded(self.file))
        data = (_lines_in if self.line is None else _bytes_in)(self.file, *self.span)
        data = data if self.span[0] else data.removeprefix(codecs.BOM_UTF8)
        return [TextBlock(self, _with_plain_ends(data), self.line or 1)]


class TextBlock(NamedTuple):
    stretch: TextStretch
    data: bytes
    """Whole lines of UTF-8, with "\\n" for every kind of line end."""
    line: int

    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeError:
            raise encoding_error(self.stretch.file, self.stretch.encoding) from None

    def from_line(self, line: int) -> "TextBlock":
        if (above := line - self.line) <= 0:
            return self
        *_, rest = lines = self.data.split(b"\n", above)
        return TextBlock(self.stretch, rest if len(lines) > above else b"", line)


def scan(
    file: Location, encoding: str | None, content: IO[bytes] | None = None
) -> Generator[TextBlock, None, None]:
    """The whole file. `content` gives its bytes, if it is open already."""
    is_utf_8 = codecs.lookup(encoding or "utf-8").name in ("utf-8", "utf-8-sig")
    can_be_cut = is_utf_8 and not file.is_gzipped and file.size_bytes >= 0
    with ExitStack() as stack:
        stream: Any = stack.enter_context(content or file.open())
        if not is_utf_8:
            stream = stack.enter_context(open_text(file, encoding, content=stream))
        elif file.is_gzipped:
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        start, line = 0, 1
        for raw in _cut(stream.read if is_utf_8 else lambda size: stream.read(size).encode()):
            stretch = TextStretch(file, encoding)
            if can_be_cut:
                stretch = TextStretch(file, encoding, (start, start + len(raw)), line)
            data = _with_plain_ends(raw if start else raw.removeprefix(codecs.BOM_UTF8))
            yield TextBlock(stretch, data, line)
            start += len(raw)
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def as_loaded(file: Location) -> IO[bytes]:
    """Opened so that a change since `cm.load` is an error, unless its size is unknown."""
    if file.size_bytes < 0:
        return file.open()
    return io.BufferedReader(FetchedFile(file), limits.BLOCK_BYTES)


def uncounted_stretches(file: Location, start: int) -> list[TextStretch]:
    """The rest of a file that has no quotes, cut without reading it."""
    size, step = file.size_bytes, limits.BLOCK_BYTES
    spans = ((at, min(at + step, size)) for at in range(start, size, step))
    return [TextStretch(file, None, span, None) for span in spans]


def _cut(read: Callable[[int], bytes]) -> Iterator[bytes]:
    rest, size = b"", min(limits.BLOCK_BYTES, _FIRST_BLOCK_BYTES)
    while more := read(max(size, min(len(rest), MAX_LINE_CHARS - len(rest)))):
        data, size = rest + more, limits.BLOCK_BYTES
        # A "\r" at the very end may be half of "\r\n".
        end = _last_line_end(data, len(data) - data.endswith(b"\r"))
        if b'"' in data:
            end = _outside_quotes(data, end) or (end if len(data) > _MAX_QUOTED_BYTES else 0)
        if not end and len(data) >= MAX_LINE_CHARS:
            raise long_line_error()
        rest = data[end:]
        if end:
            yield data[:end]
    if rest:
        yield rest


def _last_line_end(data: bytes, stop: int) -> int:
    end = data.rfind(b"\n", 0, stop) + 1
    return data.rfind(b"\r", end, stop) + 1 or end


def _outside_quotes(data: bytes, end: int) -> int:
    """The last end of a line, up to `end`, that is not inside a quoted cell."""
    quotes = data.count(b'"', 0, end)
    while quotes % 2:
        earlier = _last_line_end(data, data.rfind(b'"', 0, end))
        quotes, end = quotes - data.count(b'"', earlier, end), earlier
    return end


def _lines_in(file: Location, start: int, stop: int) -> bytes:
    """Those that start within a span, which is not the first."""
    if file.is_local:
        # Two more reads are quicker than a copy.
        return _bytes_in(file, _line_start(file, start), _line_start(file, stop))
    first = start - 1
    data = _bytes_in(file, first, stop + _USUAL_LINE_BYTES)
    start = _line_start(file, start, data[:_USUAL_LINE_BYTES])
    stop = _line_start(file, stop, data[stop - 1 - first :])
    if stop > first + len(data):
        data += _bytes_in(file, first + len(data), stop)
    return data[start - first : stop - first]


def _line_start(file: Location, at: int, known: bytes = b"") -> int:
    """The first from `at` on, or the file's end. `known` are some bytes from the one before it."""
    while at < file.size_bytes:
        end, stop = _LINE_END.search(known), at - 1 + len(known)
        # A "\r" at the very end may be half of "\r\n".
        if (end and end.end() < len(known)) or stop >= file.size_bytes:
            return at - 1 + end.end() if end else stop
        if len(known) >= MAX_LINE_CHARS:
            raise long_line_error()
        known += _bytes_in(file, stop, stop + max(4 * len(known), _USUAL_LINE_BYTES))
    return at


def _bytes_in(file: Location, start: int, stop: int) -> bytes:
    content = read_range(file, start, min(stop, file.size_bytes))
    whole: object = content.base
    return whole if isinstance(whole, bytes) and len(whole) == len(content) else content.tobytes()


def _with_plain_ends(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
