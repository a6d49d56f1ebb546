"""Edge lists and triplets: turns their ids into the positions of a sparse matrix."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.errors import BadValueError
from cumulon.tiles.formats.exact import EXACT_BELOW
from cumulon.tiles.formats.opened import OpenedMatrix, check_sparse_shape
from cumulon.tiles.formats.options import Options, listed
from cumulon.tiles.formats.text.pairs import Pairs
from cumulon.tiles.formats.text.rows import MISSING, SPREADSHEET_ERROR
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.io.locations import Location
from cumulon.tiles.sources import ArraySource
from cumulon.tiles.sparse import count_positions, from_entries, whole_sparse
from cumulon.tiles.units import format_count

_PLAIN_INTEGER = r"^(0|-?[1-9]\d*)$"
_WRITTEN_NUMBER = r"^(0|-?[1-9]\d*)(\.\d+)?([eE]\+\d+)?$"
"""As programs write a number: 7, 7.0 or 7e+00, but never 007 or +7."""


def open_edges(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    """Entry (i, j) of the square matrix is the edge from i to j."""
    pairs = Pairs(location, files, options, needs_values=False)
    positions, vertices, labels = _index_ids(pairs, (0, 1))
    sources, targets = positions.reshape(2, -1)
    duplicates = options.duplicates or (None if pairs.has_values else "last")
    matrix = _as_matrix(pairs, sources, targets, (vertices, vertices), duplicates)
    warnings = pairs.warnings
    if options.duplicates is None and (repeats := len(sources) - matrix.nnz):
        warnings.append(
            f"the matrix file {location} has {format_count(repeats, 'repeated edge')}, counted "
            "once; duplicates='sum' adds them up"
        )
    if gaps := vertices - len(count_positions(positions, vertices)[0]):
        warnings.append(
            f"the ids in the matrix file {location} have gaps: {gaps:,} of the {vertices:,} from 0 "
            f"to {vertices - 1:,} have no edge. relabel=True closes the gaps"
        )
    return OpenedMatrix(ArraySource(matrix), labels, labels, tuple(warnings))


def open_triplets(location: Location, files: list[Location], options: Options) -> OpenedMatrix:
    pairs = Pairs(location, files, options, needs_values=True)
    rows, height, row_labels = _index_ids(pairs, (0,))
    columns, width, column_labels = _index_ids(pairs, (1,))
    matrix = _as_matrix(pairs, rows, columns, (height, width), options.duplicates)
    return OpenedMatrix(ArraySource(matrix), row_labels, column_labels, tuple(pairs.warnings))


def _index_ids(pairs: Pairs, axes: Sequence[int]) -> tuple[Tile, int, Tile | None]:
    """The position of each id of these axes, one after another; the length; and the labels."""
    ids = pa.chunked_array([chunk for n in axes for chunk in pairs.ids[n].chunks], pa.string())
    if pairs.options.relabel:
        keys = _as_labels(pairs, axes, ids)
        labels = pc.unique(keys).sort()
        if keys is ids:
            _check_text_ids(pairs, ids, labels)
        return pc.index_in(keys, labels).to_numpy(), len(labels), np.array(labels)
    try:
        # numpy.savetxt writes 7 as 7.000e+00. Arrow refuses a cast that would change a value.
        positions = ids.cast(pa.float64()).cast(pa.uint64()).to_numpy()
    except pa.ArrowInvalid:
        is_position = pc.match_substring_regex(ids, r"^\+?(\d{1,18}(\.0*)?|\d\.\d+[eE]\+\d+)$")
        entry = max(pc.index(is_position, False).as_py(), 0)
        raise BadValueError(
            f"{pairs.place(entry)}: the id {ids[entry].as_py()[:60]!r} is not "
            "a position, which is a whole number from 0. To number such ids, pass relabel=True"
        ) from None
    length = int(positions.max()) + 1 if len(ids) else 0
    check_sparse_shape(pairs.location, (length,), ". To close the gaps, pass relabel=True")
    return positions.astype(np.int32), length, None


def _as_labels(pairs: Pairs, axes: Sequence[int], ids: Any) -> Any:
    """Integers if each column has whole numbers that differ wherever their text does."""
    with suppress(pa.ArrowInvalid):
        if _all_match(ids, _PLAIN_INTEGER):
            return ids.cast(pa.int64())
        columns = [pc.unique(pairs.ids[n]) for n in axes]
        if all(_all_match(texts, _WRITTEN_NUMBER) for texts in columns):
            reals = [pc.unique(texts.cast(pa.float64())).to_numpy() for texts in columns]
            are_exact = all((abs(numbers) < EXACT_BELOW).all() for numbers in reals)
            if are_exact and list(map(len, reals)) == list(map(len, columns)):
                return ids.cast(pa.float64()).cast(pa.int64())
    return ids


def _all_match(ids: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(ids, pattern), min_count=0).as_py())


def _check_text_ids(pairs: Pairs, ids: Any, labels: Any) -> None:
    words = labels.filter(pc.invert(pc.match_substring_regex(labels, _WRITTEN_NUMBER)))
    marks = "|".join([*map(re.escape, MISSING), "nan|NaN", SPREADSHEET_ERROR])
    if 0 < len(words) < len(labels) and _all_match(words, f"^({marks})$"):
        entry = pc.index(pc.is_in(ids, words), True).as_py()
        raise BadValueError(
            f"{pairs.place(entry)}: an id is missing: it is "
            f"{ids[entry].as_py()!r}, and the others are numbers"
        )
    folded = pc.utf8_lower(pc.utf8_normalize(labels, "NFKD"))
    folded = pc.replace_substring_regex(folded, r"\.0?$", "").dictionary_encode().indices
    if len(alike := labels.filter(pc.is_in(folded, pc.mode(folded).field("mode")))) > 1:
        pairs.warnings.append(
            f"the matrix file {pairs.location} has ids that look alike, such as "
            f"{listed(alike.to_pylist())}; they are kept apart"
        )


def _as_matrix(
    pairs: Pairs, rows: Tile, columns: Tile, shape: Shape, duplicates: str | None
) -> Any:
    values = pairs.values
    matrix = whole_sparse(from_entries(values, rows, columns, shape))
    if matrix.nnz == len(values) or duplicates == "sum":
        return matrix
    keys = rows.astype(np.int64) * shape[1] + columns
    if duplicates == "last":
        last = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
        return whole_sparse(from_entries(values[last], rows[last], columns[last], shape))
    is_repeat = np.ones(len(keys), bool)
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    entry = int(is_repeat.argmax())
    pair = ", ".join(ids[entry].as_py() for ids in pairs.ids)
    raise BadValueError(
        f"{pairs.place(entry)}: the pair ({pair}) is repeated. "
        "Pass duplicates='sum' or duplicates='last'"
    )
