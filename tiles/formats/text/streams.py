"""Text files as streams of lines."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.locations import Location

BLOCK_CHARS = 4 * 2**20
MAX_LINE_CHARS = 2**28


@contextmanager
def open_text(
    file: Location, encoding: str | None, skip_lines: int = 0, content: IO[bytes] | None = None
) -> Iterator[IO[str]]:
    """Unzipped if the name says so, and with every kind of line end as "\\n".

    `content` gives the file's bytes, if it is open already.
    """
    with ExitStack() as stack:
        raw: Any = stack.enter_context(content or file.open())
        if file.is_gzipped:
            raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
        is_utf_8 = codecs.lookup(encoding or "utf-8").name == "utf-8"
        stream = io.TextIOWrapper(raw, "utf-8-sig" if is_utf_8 else encoding)
        try:
            stack.enter_context(stream)
            while skip_lines and _read_line(stream):
                skip_lines -= 1
            yield stream
        except UnicodeError:
            raise encoding_error(file, encoding) from None


def encoding_error(file: Location, encoding: str | None) -> BadValueError:
    return BadValueError(
        f"the matrix file {file} is not {encoding or 'UTF-8'} text. Pass encoding=, such as "
        "'cp1252' or 'utf-16'; if it is gzipped, its name must end in .gz"
    )


def long_line_error() -> ValueError:
    return ValueError(f"it has a line of more than {MAX_LINE_CHARS:,} characters")


def _read_line(stream: IO[str]) -> str:
    line = stream.readline(MAX_LINE_CHARS)
    if len(line) == MAX_LINE_CHARS:
        raise long_line_error()
    return line


def read_block(stream: IO[str], chars: int) -> str:
    """About `chars` of text, up to the end of a line that is not inside a quoted cell."""
    pieces = [stream.read(chars) + _read_line(stream)]
    quotes, extra_chars = pieces[0].count('"'), 0
    while quotes % 2 and extra_chars < BLOCK_CHARS and (line := _read_line(stream)):
        pieces.append(line)
        quotes += line.count('"')
        extra_chars += len(line)
    return "".join(pieces)
