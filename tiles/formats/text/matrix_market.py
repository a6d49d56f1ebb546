"""Matrix Market files. They have no index, so the driver parses them whole when opened."""

import io
import re

import numpy as np
from scipy.io import mminfo, mmread
from scipy.sparse import coo_array

from cumulon.tiles.errors import BadValueError, TooLargeError
from cumulon.tiles.formats.exact import EXACT_BELOW, check_sums
from cumulon.tiles.formats.limits import MAX_ENTRIES
from cumulon.tiles.formats.opened import OpenedMatrix, stack_files
from cumulon.tiles.formats.options import Options
from cumulon.tiles.formats.text.streams import TextLimit, open_text
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource, check_supported
from cumulon.tiles.sparse import whole_sparse

_HEADER = re.compile(rb"(?:[ \t]*(?:%[^\n]*)?\n)*+[^\n]*")
_VALUES = {"integer": [rb"[+-]?\d++"], "unsigned-integer": [rb"\d++"], "pattern": []}
_DTYPES = {"integer": np.int64, "unsigned-integer": np.uint64}
_EXACT_ADVICE = "The field 'integer' keeps whole numbers exact"
# Possessive, unlike `number_style.REAL`, since Python would backtrack through long digits.
_REAL = [rb"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?|(?i:nan|inf(?:inity)?))"]


def open_files(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    limit = TextLimit(location, files)
    return stack_files(files, lambda file: OpenedMatrix(_read_matrix(file, limit)))


def _read_matrix(file: Location, limit: TextLimit) -> ArraySource:
    with open_text(file, None, errors="replace") as stream:
        # SciPy crashes on a last line that ends in a space and has no newline.
        content = b"".join([*map(str.encode, limit.blocks(stream)), b"\n"])
    rows, columns, entries, layout, field, symmetry = mminfo(io.BytesIO(content))
    if max(rows, columns, entries) > MAX_ENTRIES:
        raise TooLargeError(
            f"the matrix file {file} is {rows:,} x {columns:,} with {entries:,} entries; the limit "
            f"for Matrix Market is {MAX_ENTRIES:,} of each. Save it as .npz, or if dense as .npy"
        )
    if field == "complex":
        check_supported(f"the matrix file {file}", (rows, columns), np.dtype(complex))
    if symmetry != "general":
        if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
            raise ValueError("it is skew-symmetric, but its field has no negative numbers")
        if rows != columns:
            raise ValueError(f"it is {symmetry} but not square")
        if layout == "array":
            entries = rows * (rows - 1) // 2 + rows * (symmetry != "skew-symmetric")
    content = _checked_entries(content, layout, field, entries)
    if not rows * columns:
        empty = np.zeros((rows, columns), _DTYPES.get(field, np.float64))
        return ArraySource(empty if layout == "array" else whole_sparse(coo_array(empty)))
    matrix = mmread(io.BytesIO(content), spmatrix=False)
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    if values.dtype.kind == "f" and (abs(values) >= EXACT_BELOW).any():
        _check_exact(file, content)
    if isinstance(matrix, np.ndarray):
        return ArraySource(matrix)
    check_sums(f"the matrix file {file}", matrix)
    listed_entries, summed = matrix.nnz, whole_sparse(matrix)
    if symmetry != "general" and summed.nnz < listed_entries:
        raise ValueError(f"it is {symmetry} but repeats an entry, or lists both triangles")
    return ArraySource(summed)


def _check_exact(file: Location, content: bytes) -> None:
    # SciPy's reader needs no Arrow, which is slow to load.
    import pyarrow as pa

    from cumulon.tiles.formats.text.number_style import NumberStyle

    values = re.findall(rb"(?m)^[ \t]*+(?:[^%\s]++[ \t]++)*([^%\s]++)[ \t]*+$", content)
    NumberStyle().parse(
        pa.array(values, pa.string()),
        lambda _, problem: BadValueError(f"the matrix file {file}: {problem}. {_EXACT_ADVICE}"),
    )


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
