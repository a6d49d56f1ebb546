"""Reads bytes of an input, and checks with each read that the file is the one that was loaded."""

import errno
import io
import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from email.utils import formatdate
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.formats.reading.spool import Kept
from cumulon.tiles.io.locations import Location
from cumulon.tiles.io.stamps import stamp
from cumulon.tiles.io.traffic import Traffic, record

Bytes = NDArray[np.uint8]
Span = tuple[int, int]
"""A first byte, and the one after the last."""
_PRECONDITION_FAILED = 412


def read_range(file: Location, start: int | None = None, stop: int | None = None) -> Bytes:
    """By default the whole file. Fewer bytes come back where the file ends."""
    with file.reading():
        if start is not None and start == stop:
            return np.empty(0, np.uint8)
        if file.is_local:
            with file.open() as stream:
                return _read_local(file, stream, start or 0, stop)
        if hasattr(file.filesystem, "get_with_tag"):
            return _read_tagged(file, start, stop)
        if file.is_http and file.stamp is None and file.loaded_at is not None:
            return _read_unlisted(file, file.loaded_at, start, stop)
        with _checked_afterwards(file):
            return np.frombuffer(file.filesystem.cat_file(file.path, start=start, end=stop), "B")


def _read_local(file: Location, stream: IO[bytes], start: int, stop: int | None) -> Bytes:
    with checked_on_disk(file, stream):
        stream.seek(start)
        content = stream.read(-1 if stop is None else stop - start)
    record(Traffic(bytes_read=len(content)))
    return np.frombuffer(content, np.uint8)


@contextmanager
def checked_on_disk(file: Location, stream: IO[bytes]) -> Iterator[None]:
    """The check comes last, and so also finds a write that began during the read."""
    try:
        yield
    finally:
        status = os.fstat(stream.fileno())
        _require_stamp(file, {"size": status.st_size, "mtime": status.st_mtime})


def _read_tagged(file: Location, start: int | None, stop: int | None) -> Bytes:
    """S3 names the version in each answer. Unlike If-Match, that works with all its imitations."""
    try:
        content, tag = file.filesystem.get_with_tag(file.path, start, stop)
    except OSError as error:
        # The range is beyond the end, perhaps because the file has shrunk.
        if error.errno == errno.EINVAL:
            _require_stamp(file, file.details()[""])
        raise
    _require_stamp(file, {"ETag": tag} if tag else file.details()[""])
    return np.asarray(content, np.uint8)


def _read_unlisted(file: Location, loaded_at: float, start: int | None, stop: int | None) -> Bytes:
    """A folder on a web server cannot be listed, so its files have no stamps."""
    since = {"If-Unmodified-Since": formatdate(loaded_at, usegmt=True)}
    headers = file.filesystem.kwargs.get("headers", {}) | since
    try:
        content = file.filesystem.cat_file(file.path, start=start, end=stop, headers=headers)
    except Exception as error:
        if getattr(error, "status", None) == _PRECONDITION_FAILED:
            raise file.changed() from None
        raise
    return np.frombuffer(content, np.uint8)


@contextmanager
def _checked_afterwards(file: Location) -> Iterator[None]:
    try:
        yield
    finally:
        if file.stamp is not None:
            _require_stamp(file, file.details()[""])


def _require_stamp(file: Location, info: Any) -> None:
    if file.stamp is not None and file.stamp != stamp(info, file.is_http):
        raise file.changed()


class FetchedFile(io.RawIOBase):
    """A file that is read from ranges which were fetched ahead, and elsewhere from the store."""

    def __init__(
        self,
        file: Location,
        spans: Sequence[Span] = (),
        next_content: Callable[[], Bytes | Kept] | None = None,
        opened: IO[bytes] | None = None,
    ) -> None:
        """`next_content` gives the bytes of each span in turn. Spans are in the file's order.

        A local file that is `opened` already is not opened again for each read.
        """
        self._read = partial(_read_local, file, opened) if opened else partial(read_range, file)
        self._file, self._spans, self._next_content = file, spans, next_content
        self._stops = [stop for _, stop in spans]
        self._position, self._held = 0, -1
        self._content: Bytes | Kept = np.empty(0, np.uint8)

    def held(self, span: Span) -> Bytes | Kept | None:
        """The range that is being read, if it is exactly this one."""
        return self._content if self._held >= 0 and self._spans[self._held] == span else None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Spares the two copies that the base class would make."""
        stop = min(self._position + size if size >= 0 else math.inf, self._file.size_bytes)
        return b"".join(piece.data for piece in self._pieces_before(int(stop)))

    def readinto(self, buffer: Any) -> int:
        target, done = np.frombuffer(buffer, np.uint8), 0
        for piece in self._pieces_before(min(self._position + len(target), self._file.size_bytes)):
            target[done : done + len(piece)] = piece
            done += len(piece)
        return done

    def _pieces_before(self, stop: int) -> Iterator[Bytes]:
        if self._stops and self._position < self._stops[-1]:
            # A reader that only fills its buffer must not cause a request.
            stop = min(stop, self._stops[-1])
        while self._position < stop and len(piece := self._piece_before(stop)):
            self._position += len(piece)
            yield piece

    def _piece_before(self, stop: int) -> Bytes:
        number = bisect_right(self._stops, self._position)
        if not self._held <= number < len(self._spans):
            return self._read(self._position, stop)
        start = self._spans[number][0]
        if self._position < start:
            return self._read(self._position, min(stop, start))
        assert self._next_content
        while self._held < number:
            self._content, self._held = self._next_content(), self._held + 1
        return self._content[self._position - start : stop - start]
