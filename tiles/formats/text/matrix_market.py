"""Matrix Market files. The header gives the shape, so only nodes read the rest of a large one."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.io import mminfo

from cumulon.tiles.errors import BadValueError, TooLargeError
from cumulon.tiles.formats import limits
from cumulon.tiles.formats.entries.parts import Entries, Labels, Part
from cumulon.tiles.formats.entries.repeats import RepeatRule
from cumulon.tiles.formats.entries.source import EntrySource, check_count
from cumulon.tiles.formats.exact import first_rounded, may_round, rounding_error
from cumulon.tiles.formats.opened import (
    STACKING_ADVICE,
    OpenedMatrix,
    check_sparse_shape,
    check_width,
    stack_files,
)
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.reading.read_ahead import map_ahead
from cumulon.tiles.formats.text.blocks import TextBlock, TextStretch, scan, uncounted_stretches
from cumulon.tiles.formats.text.market_lines import Header, parse_lines
from cumulon.tiles.grid import Tile
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource, check_supported

_HEADER = re.compile(rb"(?:[ \t]*(?:%[^\n]*)?\n)*+[^\n]*")
_LEAST_LINE_BYTES = len("1 1\n")
_MAX_HEADER_BYTES = 2**28


class _File(NamedTuple):
    location: Location
    header: Header
    stretches: list[TextStretch]

    @property
    def most_entries(self) -> int:
        """Of its matrix. A header may promise more than the file has room for."""
        listed = self.header.entries
        if self.stretches[0].span:
            listed = min(listed, self.location.size_bytes // _LEAST_LINE_BYTES)
        return listed * (1 if self.header.symmetry == "general" else 2)


class _WholeFile(NamedTuple):
    """A stretch that is read from end to end, which even a server without ranges allows."""

    file: Location

    def read(self) -> Iterator[TextBlock]:
        return scan(self.file, None)


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    opened = list(map_ahead(_open, files, files[0].is_local))
    if any(file.header.layout == "array" for file in opened):
        if (entries := sum(file.header.entries for file in opened)) > limits.MAX_ENTRIES:
            raise TooLargeError(
                f"the matrix file {location} has {entries:,} entries; the limit for dense Matrix "
                f"Market is {limits.MAX_ENTRIES:,}. Save it as .npy"
            )
    elif sum(file.most_entries for file in opened) > limits.MAX_HELD_ENTRIES:
        source = _stacked(location, [file for file in opened if file.header.shape[0]] or opened[:1])
        check_sparse_shape(location, source.shape)
        # A fault of every line, such as a decimal comma, need not wait for a run.
        first = source.parts[0]
        with first.stretch.file.reading():
            next(first.parser.entries(first.stretch.read(), ()))
        return OpenedMatrix(source)
    by_location = {file.location: file for file in opened}
    return stack_files(files, lambda file: OpenedMatrix(_in_memory(by_location[file])))


def _open(file: Location) -> _File:
    head, stretches = b"", []
    # By default, a bucket's file would fetch far more than the header.
    with file.reading(), file.open(block_size=limits.BLOCK_BYTES) as content:
        for block in scan(file, None, content):
            head += block.data
            stretches.append(block.stretch)
            if len(_header_in(head)) < len(head):
                break
            if len(head) > _MAX_HEADER_BYTES:
                raise ValueError("its comments do not end")
        header = _parse_header(file, _header_in(head))
    if span := stretches[-1].span:
        return _File(file, header, stretches + uncounted_stretches(file, span[1]))
    return _File(file, header, stretches[:1])


def _header_in(head: bytes) -> bytes:
    found = _HEADER.match(head)
    assert found
    return found[0]


def _parse_header(file: Location, text: bytes) -> Header:
    # SciPy crashes on a last line that ends in a space and has no newline.
    content = text.decode(errors="replace").encode() + b"\n"
    rows, columns, entries, layout, field, symmetry = mminfo(io.BytesIO(content))
    check_sparse_shape(file, (rows, columns))
    if field == "complex":
        check_supported(f"the matrix file {file}", (rows, columns), np.dtype(complex))
    if text.split()[1].lower() == b"vector":
        raise ValueError("Vector Matrix Market files not supported.")
    if (layout, field) == ("array", "pattern"):
        raise ValueError("Array matrices may not be pattern.")
    if symmetry != "general":
        if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
            raise ValueError("it is skew-symmetric, but its field has no negative numbers")
        if rows != columns:
            raise ValueError(f"it is {symmetry} but not square")
        if layout == "array":
            entries = rows * (rows - 1) // 2 + rows * (symmetry != "skew-symmetric")
    return Header((rows, columns), entries, layout, field, symmetry, text.count(b"\n") + 2)


def _in_memory(file: _File) -> ArraySource:
    if file.header.layout == "array":
        return ArraySource(_dense(file))
    source = _stacked(file.location, [file])
    whole = source.parts[0]._replace(stretch=_WholeFile(file.location))
    return replace(source, parts=(whole,)).in_memory()


def _dense(file: _File) -> Tile:
    """The values go down each column, in a symmetric file from the diagonal on."""
    header, listed = file.header, 0
    found = [np.empty(0, header.dtype)]
    for block in scan(file.location, None):
        (values,) = parse_lines(header, block)
        if (listed := listed + len(values)) <= header.entries:
            found.append(values)
    check_count(file.location, header.entries, listed)
    # As in SciPy, a zero has no sign.
    values = np.concatenate(found) + 0
    if header.symmetry == "general":
        return np.ascontiguousarray(values.reshape(header.shape, order="F"))
    is_skew = header.symmetry == "skew-symmetric"
    matrix = np.zeros(header.shape, header.dtype)
    upper = ~np.tri(*header.shape, k=is_skew - 1, dtype=bool)
    matrix[upper], matrix.T[upper] = 0 - values if is_skew else values, values
    return matrix


def _stacked(location: Location, files: Sequence[_File]) -> EntrySource:
    dtype, width = np.result_type(*{file.header.dtype for file in files}), files[0].header.shape[1]
    parts, top, symmetric = list[Part](), 0, {}
    for file in files:
        check_width(file.location, file.header.shape[1], files[0].location, width)
        parser = _Parser(file.header, top, dtype)
        spans = (stretch.span or (0, 1) for stretch in file.stretches)
        ends = np.array([0, *(stop for _, stop in spans)])
        shares = np.diff(np.round(ends / ends[-1] * file.most_entries)).astype(int).tolist()
        parts += map(Part, file.stretches, [parser] * len(shares), shares)
        rows = range(top, top := top + file.header.shape[0])
        if file.header.symmetry != "general":
            symmetric[rows] = file
    return EntrySource(
        (top, width),
        dtype,
        tuple(parts),
        RepeatRule(str(location), refused_rows=tuple(symmetric)),
        declared={file.location: file.header.entries for file in files},
        repeat_error=partial(_repeat_error, symmetric),
    )


def _repeat_error(symmetric: dict[range, _File], row: int, column: int) -> Exception:
    file = next(file for rows, file in symmetric.items() if row in rows)
    return BadValueError(
        f"the matrix file {file.location} is damaged: it is {file.header.symmetry} but repeats an "
        "entry, or lists both triangles"
    )


class _Parser(NamedTuple):
    header: Header
    top: int
    dtype: np.dtype[Any]

    def entries(self, blocks: Iterable[TextBlock], labels: Labels) -> Iterator[Entries]:
        for block in blocks:
            rows, columns, *values = parse_lines(self.header, block)
            entries = Entries(rows, columns, values[0] if values else np.ones(len(rows)))
            if self.header.symmetry != "general":
                entries = _mirrored(entries, self.header.symmetry == "skew-symmetric")
            if self.dtype != self.header.dtype:
                entries = self._widened(entries, block.stretch.file)
            yield entries._replace(rows=entries.rows + self.top) if self.top else entries

    def _widened(self, entries: Entries, file: Location) -> Entries:
        values = entries.values_or_ones()
        if may_round(values.dtype, self.dtype) and (place := first_rounded(values)) is not None:
            raise rounding_error(file, int(entries.columns[place]), values[place], STACKING_ADVICE)
        return entries._replace(values=values.astype(self.dtype))


def _mirrored(entries: Entries, is_skew: bool) -> Entries:
    rows, columns, values = entries.rows, entries.columns, entries.values_or_ones()
    others = np.flatnonzero(rows != columns)
    return Entries(
        np.append(rows, columns[others]),
        np.append(columns, rows[others]),
        np.append(values, -values[others] if is_skew else values[others]),
        len(others),
    )
