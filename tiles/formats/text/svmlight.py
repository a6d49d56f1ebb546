"""svmlight and LIBSVM files. The label is column 0, and the features follow."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, hstack

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.opened import OpenedMatrix, check_sparse_shape
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.number_style import REAL, NumberStyle
from cumulon.tiles.formats.text.streams import TextLimit, open_text
from cumulon.tiles.grid import Tile
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource

_QUERY_ID = r"qid:-?\d+"
_ROW = rf"{REAL}([ \t]+{_QUERY_ID})?([ \t]+[0-9]{{1,18}}:{REAL})*"
_ZERO_BASED_COMMENT = "# Column indices are zero-based\n"
"""scikit-learn writes this line if it is given a comment."""


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    limit = TextLimit(location, files)
    blocks = [_parse("", 1, location, True)]
    for file in files:
        with file.reading(), open_text(file, options.encoding) as stream:
            line, zero_based = 1, options.zero_based
            for text in limit.blocks(stream):
                if zero_based is None:
                    zero_based = _ZERO_BASED_COMMENT in text
                blocks.append(_parse(text, line, file, zero_based))
                line += text.count("\n")
    labels, lengths, indices, values = map(np.concatenate, zip(*blocks, strict=True))
    needed = int(indices.max(initial=-1)) + 1
    width = needed if options.n_features is None else options.n_features
    if width < needed:
        raise BadValueError(
            f"the matrix file {location} has {needed:,} features, and n_features is {width:,}"
        )
    check_sparse_shape(location, (len(labels), width + 1))
    starts = np.cumsum(np.append(0, lengths), dtype=np.int32)
    features = csr_array((values, indices.astype(np.int32), starts), shape=(len(labels), width))
    matrix: Any = hstack([csr_array(labels[:, None]), features], format="csr")
    matrix.sort_indices()
    return OpenedMatrix(ArraySource(matrix))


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
    return numbers[starts[:-1]], lengths, indices.astype(np.int64) - (not zero_based), values.copy()
