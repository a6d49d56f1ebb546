"""svmlight and LIBSVM files. The label is column 0, and the features follow."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.entries.parts import Entries, Labels, Part, map_in_threads
from cumulon.tiles.formats.entries.repeats import RepeatRule
from cumulon.tiles.formats.entries.source import EntrySource, SmallList, add_part
from cumulon.tiles.formats.opened import OpenedMatrix, check_sparse_shape
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.blocks import TextBlock, scan
from cumulon.tiles.formats.text.number_style import REAL, NumberStyle
from cumulon.tiles.grid import Tile
from cumulon.tiles.io.locations import Location

_QUERY_ID = r"qid:-?\d+"
_ROW = rf"{REAL}([ \t]+{_QUERY_ID})?([ \t]+[0-9]{{1,18}}:{REAL})*"
_ZERO_BASED_COMMENT = b"# Column indices are zero-based\n"
"""scikit-learn writes this line if it is given a comment."""
_HEAD_BYTES = 2**16


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    """One pass checks every line, and finds the shape and the first row of each part."""

    def parse(given: tuple[TextBlock, bool]) -> tuple[TextBlock, bool, Entries, int]:
        with given[0].stretch.file.reading():
            return *given, *_entries(*given)

    parts, kept, height, needed = list[Part](), SmallList(), 0, 0
    blocks = (block for file in files for block in _blocks(file, options))
    for block, zero_based, entries, rows in map_in_threads(parse, blocks):
        # Lines of zeros have no entries, but move the rows below them in a gzipped file.
        add_part(parts, Part(block.stretch, _Parser(zero_based, height), len(entries.rows) or rows))
        kept.add(entries._replace(rows=entries.rows + height), len(entries.rows))
        height, needed = height + rows, max(needed, int(entries.columns.max(initial=0)))
    width = needed if options.n_features is None else options.n_features
    if width < needed:
        raise BadValueError(
            f"the matrix file {location} has {needed:,} features, and n_features is {width:,}"
        )
    check_sparse_shape(location, shape := (height, width + 1))
    source = EntrySource(shape, np.dtype(float), tuple(parts), RepeatRule(str(location)))
    return OpenedMatrix(source.held(kept)[0] if kept.is_complete else source)


def _blocks(file: Location, options: Options) -> Iterator[tuple[TextBlock, bool]]:
    """Each with whether the file's indices start at 0."""
    with file.reading():
        blocks, head = scan(file, options.encoding), list[TextBlock]()
        while sum(len(b.data) for b in head) < _HEAD_BYTES and (block := next(blocks, None)):
            head.append(block)
        if (zero_based := options.zero_based) is None:
            zero_based = any(_ZERO_BASED_COMMENT in block.data for block in head)
        yield from ((block, zero_based) for block in chain(head, blocks))


class _Parser(NamedTuple):
    zero_based: bool
    first_row: int

    def entries(self, blocks: Iterable[TextBlock], labels: Labels) -> Iterator[Entries]:
        top = self.first_row
        for block in blocks:
            entries, rows = _entries(block, self.zero_based)
            yield entries._replace(rows=entries.rows + top)
            top += rows


def _entries(block: TextBlock, zero_based: bool) -> tuple[Entries, int]:
    """With rows that count from the block's first; and the number of rows."""
    labels, lengths, indices, values = _parse(
        block.text(), block.line, block.stretch.file, zero_based
    )
    labelled = np.flatnonzero(labels)
    starts = (np.cumsum(lengths) - lengths)[labelled]
    rows = np.repeat(np.arange(len(labels)), lengths + (labels != 0))
    columns, values = np.insert(indices + 1, starts, 0), np.insert(values, starts, labels[labelled])
    return Entries(rows, columns, values), len(labels)


def _parse(text: str, first_line: int, file: Location, zero_based: bool) -> tuple[Tile, ...]:
    """The label and the number of features of each line, and the features' indices and values."""
    lines = pc.split_pattern(pa.array([re.sub(r"#[^\n]*", "", text)]), "\n").flatten()
    lines = pc.utf8_trim_whitespace(lines)
    is_filled = pc.not_equal(lines, "")
    line_numbers = first_line + np.flatnonzero(is_filled.to_numpy(zero_copy_only=False))
    lines = lines.filter(is_filled)

    def error(row: Any, problem: str) -> BadValueError:
        return BadValueError(f"the matrix file {file}, line {line_numbers[row]}: {problem}")

    if (row := pc.index(pc.match_substring_regex(lines, f"^{_ROW}$"), False).as_py()) >= 0:
        rest = re.sub(rf"^{_ROW}\s+", "", lines[row].as_py())
        raise error(row, f"expected one label and then index:value pairs, at {rest[:40]!r}")
    if "qid" in text:
        lines = pc.replace_substring_regex(lines, _QUERY_ID, "")
    words = pc.ascii_split_whitespace(
        pc.ascii_rtrim_whitespace(pc.replace_substring(lines, ":", " "))
    )
    cells, starts = words.flatten(), words.offsets.to_numpy()
    numbers, _ = NumberStyle().parse(
        cells, lambda cell, problem: error(np.searchsorted(starts, cell, "right") - 1, problem)
    )
    lengths = np.diff(starts) // 2
    indices, values = np.delete(numbers, starts[:-1]).reshape(-1, 2).T
    rows = np.repeat(np.arange(len(lengths)), lengths)
    if not zero_based and not indices.all():
        raise error(
            rows[indices.argmin()],
            "it has the index 0, and the format counts from 1. Pass zero_based=True, for this "
            "file and for those made with it, such as a test set, which may have no 0",
        )
    if ((np.diff(indices) <= 0) & (np.diff(rows) == 0)).any():
        order = np.lexsort((indices, rows))
        if (repeats := order[1:][(np.diff(indices[order]) == 0) & (np.diff(rows) == 0)]).size:
            raise error(rows[repeats[0]], f"the index {indices[repeats[0]]:.0f} is repeated")
    return numbers[starts[:-1]], lengths, indices.astype(np.int64) - (not zero_based), values
