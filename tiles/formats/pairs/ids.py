"""The ids of edges and triplets: which there are, and their positions in the matrix.

A column of ids is an Arrow array, of integers or of text. With `relabel`, only all the ids together
tell the type of the labels.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cumulon.tiles.formats.exact import EXACT_BELOW
from cumulon.tiles.formats.limits import MAX_ENTRIES
from cumulon.tiles.formats.text.number_style import REAL
from cumulon.tiles.formats.text.rows import MISSING, SPREADSHEET_ERROR
from cumulon.tiles.grid import Tile

_WRITTEN_NUMBER = r"^(0|-?[1-9]\d*)(\.\d+)?([eE]\+\d+)?$"
"""As programs write a number: 7, 7.0 or 7e+00, but never 007 or +7."""
_FLAGS_PER_ID = 64
_LEAST_MERGED_IDS = 2**20


def is_text(ids: Any) -> bool:
    return not pa.types.is_integer(ids.type)


def as_positions(ids: Any) -> tuple[Tile, int | None]:
    """The ids as whole numbers from 0, or else the place of the first that is none."""
    if is_text(ids):
        # numpy.savetxt writes 7 as 7.000e+00.
        try:
            ids = ids.cast(pa.float64())
        except pa.ArrowInvalid:
            is_number = pc.match_substring_regex(ids, f"^{REAL}$")
            ids = pc.if_else(is_number, ids, "nan").cast(pa.float64())
    numbers = ids.to_numpy()
    if numbers.dtype.kind == "f":
        is_position = (numbers >= 0) & (numbers < 2.0**64) & (numbers == np.floor(numbers))
        numbers = np.where(is_position, numbers, 0).astype(np.uint64)
    else:
        is_position = numbers >= 0
    return numbers, None if is_position.all() else int(is_position.argmin())


class DistinctIds:
    """Its memory grows with the distinct ids, and not with the lines that it has seen."""

    def __init__(self) -> None:
        self._flags, self._seen = np.zeros(0, bool), 0
        self._integers: list[Tile] = [np.empty(0, np.int64)]
        self._texts: list[Any] = [pa.array([], pa.large_string())]

    def add_integers(self, ids: Tile) -> None:
        self._seen += len(ids)
        length = int(ids.max(initial=0)) + 1
        # A flag for each number is many times quicker than sorting, if the ids lie close together.
        if ids.min(initial=0) >= 0 and length <= min(_FLAGS_PER_ID * self._seen, MAX_ENTRIES):
            if length > len(self._flags):
                self._flags = np.pad(self._flags, (0, length + length // 8 - len(self._flags)))
            self._flags[ids] = True
            return
        self._integers.append(_sorted_distinct([ids.astype(np.int64)]))
        if _are_due(self._integers):
            self._integers = [_sorted_distinct(self._integers)]

    def add_texts(self, ids: Any) -> None:
        self._texts.append(pc.unique(ids).cast(pa.large_string()))
        if _are_due(self._texts):
            self._texts = [pc.unique(pa.chunked_array(self._texts))]

    @property
    def has_texts(self) -> bool:
        return any(map(len, self._texts))

    def texts(self) -> Any:
        """All the ids, as they are written."""
        written = pa.array(distinct_integers([self])).cast(pa.large_string())
        return pc.unique(pa.chunked_array([written, *self._texts]))


def distinct_integers(axes: Sequence[DistinctIds]) -> Tile:
    """Sorted."""
    flags, others = _merged(axes)
    flagged = np.flatnonzero(flags)
    return _sorted_distinct([flagged, others]) if others.size else flagged


def count_integers(axes: Sequence[DistinctIds]) -> int:
    flags, others = _merged(axes)
    return int(np.count_nonzero(flags)) + len(others)


def _merged(axes: Sequence[DistinctIds]) -> tuple[Tile, Tile]:
    """The flags of them all, and the integers that have no flag."""
    flags = np.zeros(max(len(axis._flags) for axis in axes), bool)
    for axis in axes:
        flags[: len(axis._flags)] |= axis._flags
    others = _sorted_distinct([array for axis in axes for array in axis._integers])
    has_flag = (others >= 0) & (others < len(flags))
    flags[others[has_flag]] = True
    return flags, others[~has_flag]


def _are_due(arrays: Sequence[Any]) -> bool:
    """Whether the later arrays have grown enough to be merged into the first."""
    return sum(map(len, arrays[1:])) > max(len(arrays[0]), _LEAST_MERGED_IDS)


def _sorted_distinct(arrays: Sequence[Tile]) -> Tile:
    """`np.unique` hashes, which takes much longer for integers."""
    ids = np.concatenate(arrays)
    ids.sort()
    distinct: Tile = ids[np.append(True, ids[1:] != ids[:-1])[: len(ids)]]
    return distinct


def sorted_labels(axes: Sequence[DistinctIds], keeps_text: bool) -> Any:
    """Integers if each column has whole numbers that differ wherever their text does."""
    if not any(axis.has_texts for axis in axes):
        return pa.array(distinct_integers(axes))
    columns = [axis.texts() for axis in axes]
    ids = pc.unique(pa.chunked_array(columns))
    with suppress(pa.ArrowInvalid):
        if not keeps_text and _all_match(ids, _WRITTEN_NUMBER):
            reals = [pc.unique(texts.cast(pa.float64())).to_numpy() for texts in columns]
            are_exact = all((abs(numbers) < EXACT_BELOW).all() for numbers in reals)
            if are_exact and list(map(len, reals)) == list(map(len, columns)):
                return pc.unique(ids.cast(pa.float64()).cast(pa.int64())).sort()
    return ids.sort()


def positions_among(labels: Any, ids: Any) -> Tile:
    """Every id must be one of the labels."""
    if is_text(labels):
        # A hash table of all the labels would take far more memory than one of a block's ids.
        encoded = ids.cast(labels.type).dictionary_encode()
        found = pc.index_in(labels, encoded.dictionary)
        places = np.zeros(len(encoded.dictionary), np.int64)
        places[found.drop_null().to_numpy()] = pc.indices_nonzero(found.is_valid()).to_numpy()
        return np.asarray(places[encoded.indices.to_numpy()])
    numbers = (ids.cast(pa.float64()) if is_text(ids) else ids).cast(pa.int64()).to_numpy()
    # A search for sorted numbers stays in the cache.
    order, places = numbers.argsort(), np.empty(len(numbers), np.int64)
    places[order] = labels.to_numpy().searchsorted(numbers[order])
    return places


def missing_marks(labels: Any) -> Any:
    """Such as NA, if all other labels are numbers; otherwise none."""
    words = labels.filter(pc.invert(pc.match_substring_regex(labels, _WRITTEN_NUMBER)))
    marks = "|".join([*map(re.escape, MISSING), "nan|NaN", SPREADSHEET_ERROR])
    return words if len(words) < len(labels) and _all_match(words, f"^({marks})$") else words[:0]


def lookalikes(labels: Any) -> list[str]:
    """The most labels that differ only in case, in how an accent is encoded, or by ".0"."""
    folded = pc.utf8_lower(pc.utf8_normalize(labels, "NFKD"))
    folded = pc.replace_substring_regex(folded, r"\.0?$", "").dictionary_encode().indices
    alike = labels.filter(pc.is_in(folded, pc.mode(folded).field("mode")))
    return list(alike.to_pylist()) if len(alike) > 1 else []


def _all_match(ids: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(ids, pattern), min_count=0).as_py())
