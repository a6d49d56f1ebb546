"""Cuts a Parquet column chunk into runs of pages, which PyArrow can then decode one at a time.

PyArrow's own reader of a column holds megabytes, so it cannot go down thousands side by side.
"""

import io
from typing import IO, Any

import numpy as np

from cumulon.tiles.formats.reading.ranges import Bytes, FetchedFile
from cumulon.tiles.formats.reading.spool import Kept, Spool

# Field numbers and constants of parquet.thrift.
_PAGE_BYTES, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 3, 5, 7, 8
_VALUE_COUNT = 1
_ENCODING = {_DATA_PAGE: 2, _DATA_PAGE_V2: 4}
_DICTIONARY_ENCODINGS = (2, 8)
# Types of Thrift's compact protocol. A page header has no others.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12
_HEADER_BUFFER_BYTES = 256


class PageRuns:
    """Of a column that is no list, so that each value is a row."""

    def __init__(self, chunk: FetchedFile, start: int, spool: Spool | None) -> None:
        """Without a spool, the dictionary is read again for each run that needs it."""
        self._stream, self._spool = io.BufferedReader(chunk, _HEADER_BUFFER_BYTES), spool
        self._stream.seek(start)
        self._chunk = chunk
        self._dictionary: Bytes | Kept | None = None
        self._dictionary_span = 0, 0

    def skip(self, most_rows: int) -> int:
        """Pass over the pages that end within so many rows. Returns their rows."""
        skipped = 0
        while True:
            start, stop, rows, _ = self._next_page()
            if skipped + rows > most_rows:
                self._stream.seek(start)
                return skipped
            self._stream.seek(stop)
            skipped += rows

    def take(self, least_rows: int) -> tuple[bytes, int]:
        """The next pages as a chunk of their own, and their rows."""
        pages, taken, needs_dictionary = [], 0, False
        while taken < least_rows:
            start, stop, rows, is_indices = self._next_page()
            pages.append(self._read(start, stop))
            taken, needs_dictionary = taken + rows, needs_dictionary or is_indices
        if needs_dictionary:
            held = self._dictionary
            pages.insert(
                0, self._read(*self._dictionary_span) if held is None else held[:].tobytes()
            )
            self._stream.seek(stop)
        if not is_indices:
            # A writer gives its dictionary up for good, once that has grown too large.
            self._dictionary = None
        return b"".join(pages), taken

    def _next_page(self) -> tuple[int, int, int, bool]:
        """The start and stop of a data page, its rows, and whether it needs the dictionary."""
        while True:
            start, header = self._stream.tell(), _read_struct(self._stream)
            if not isinstance(size := header.get(_PAGE_BYTES), int) or not 0 <= size < 2**31:
                raise ValueError("a page has no size")
            stop = self._stream.tell() + size
            for kind in _ENCODING.keys() & header.keys():
                rows, encoding = header[kind][_VALUE_COUNT], header[kind][_ENCODING[kind]]
                return start, stop, rows, encoding in _DICTIONARY_ENCODINGS
            if _DICTIONARY_PAGE in header:
                self._dictionary_span = start, stop
                self._dictionary = self._chunk.held((start, stop))
                if self._spool and self._dictionary is None:
                    self._dictionary = self._spool.keep(np.frombuffer(self._read(start, stop), "B"))
            self._stream.seek(stop)

    def _read(self, start: int, stop: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(stop - start)


def _read_struct(stream: IO[bytes]) -> dict[int, Any]:
    """In Thrift's compact protocol: the integers and structs, by the numbers of their fields."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := _read_byte(stream):
        step, kind = divmod(byte, 16)
        number = number + step if step else _read_signed(stream)
        if kind in _INTEGERS:
            fields[number] = _read_signed(stream)
        elif kind == _STRUCT:
            fields[number] = _read_struct(stream)
        elif kind == _BINARY:
            stream.seek(_read_unsigned(stream), io.SEEK_CUR)
        elif kind not in _BOOLEANS:
            raise ValueError("a page's header cannot be read")
    return fields


def _read_signed(stream: IO[bytes]) -> int:
    zigzag = _read_unsigned(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_unsigned(stream: IO[bytes]) -> int:
    number = shift = 0
    while (byte := _read_byte(stream)) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    return number | byte << shift


def _read_byte(stream: IO[bytes]) -> int:
    if not (content := stream.read(1)):
        raise EOFError("it ends inside a page's header")
    return content[0]
