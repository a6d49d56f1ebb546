"""Matrix Market files. They have no index, so the driver parses them whole when opened."""

import io
import re
from pathlib import Path

import numpy as np

from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.files import read_limited
from cumulon.tiles.sources import ArraySource, check_supported

MAX_BYTES = 2**30
MAX_ENTRIES = 100_000_000

_HEADER = re.compile(rb"(?:[ \t]*(?:%[^\n]*)?\n)*+[^\n]*")
_VALUES = {
    "integer": [rb"[+-]?\d++"],
    "unsigned-integer": [rb"\d++"],
    "pattern": [],
}
_REAL = [rb"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?|(?i:nan|inf(?:inity)?))"]


def open_matrix_market(path: Path) -> ArraySource:
    from scipy.io import mminfo, mmread

    raw = io.BytesIO(read_limited(path, "matrix file", MAX_BYTES))
    content = io.TextIOWrapper(raw, "utf-8-sig", errors="replace").read().encode()
    # SciPy crashes on a last line that ends in a space and has no newline.
    content += b"\n"
    rows, columns, entries, layout, field, symmetry = mminfo(io.BytesIO(content))
    if max(rows, columns, entries) > MAX_ENTRIES:
        raise TooLargeError(
            f"the matrix file {path} is {rows:,} x {columns:,} with {entries:,} entries; the limit "
            f"for Matrix Market is {MAX_ENTRIES:,} of each. Save it as .npy"
        )
    if field == "complex":
        check_supported(f"the matrix file {path}", (rows, columns), np.dtype(complex))
    if symmetry != "general":
        if rows != columns:
            raise ValueError(f"it is {symmetry} but not square")
        if layout == "array":
            entries = rows * (rows - 1) // 2 + rows * (symmetry != "skew-symmetric")
    content = _checked_entries(content, layout, field, entries)
    if not rows * columns:
        return ArraySource(np.zeros((rows, columns)))
    matrix = mmread(io.BytesIO(content), spmatrix=False)
    if isinstance(matrix, np.ndarray):
        return ArraySource(matrix)
    summed = matrix.tocsr()
    if symmetry != "general" and summed.nnz < matrix.nnz:
        raise ValueError(f"it is {symmetry} but repeats an entry, or lists both triangles")
    return ArraySource(summed)


def _checked_entries(content: bytes, layout: str, field: str, entries: int) -> bytes:
    """SciPy reads a number as far as it can, so "1,5" would become 1, and pads some short files.

    It also refuses comments among the entries and leading plus signs, so those are taken out.
    """
    header = _HEADER.match(content)
    assert header
    body = re.sub(rb"%[^\n]*", b"", content[header.end() :])
    cells = [rb"\d++"] * 2 * (layout == "coordinate") + _VALUES.get(field, _REAL)
    good = re.match(rb"(?:[ \t]*+(?:%s[ \t]*+)?\n)*+" % rb"[ \t]++".join(cells), body)
    assert good
    if good.end() < len(body):
        number = header[0].count(b"\n") + body.count(b"\n", 0, good.end()) + 1
        line = body[good.end() : good.end() + 60].partition(b"\n")[0].decode(errors="replace")
        raise ValueError(f"line {number} is not one {field} {layout} entry: {line!r}")
    if (found := re.subn(rb"\n[ \t]*+[^\n]++", b"", body)[1]) != entries:
        raise ValueError(f"it should have {entries:,} entries, and has {found:,}")
    return header[0] + re.sub(rb"\+(?<=\s\+)", b"", body)
