"""The options of `cm.load`. None means that the user gave none."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.tiles.errors import BadTypeError, BadValueError, whole_number
from cumulon.tiles.formats.limits import MAX_ENTRIES

Columns = str | int | slice | Iterable[str | int]


@dataclass(frozen=True)
class Options:
    columns: Columns | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    skip_rows: int | None = None
    keep_empty_rows: bool | None = None
    encoding: str | None = None
    relabel: bool | None = None
    duplicates: str | None = None
    zero_based: bool | None = None
    n_features: int | None = None
    array: str | None = None
    index_col: str | int | None = None
    """Or False, for no ids."""

    def __post_init__(self) -> None:
        for name in ("header", "keep_empty_rows", "relabel", "zero_based"):
            if not isinstance(value := getattr(self, name), bool | np.bool_ | None):
                raise BadTypeError(f"{name} must be True or False, not {value!r}")
            object.__setattr__(self, name, None if value is None else bool(value))
        for name in ("delimiter", "thousands", "encoding", "array"):
            if not isinstance(value := getattr(self, name), str | None):
                raise BadTypeError(f"{name} must be a string, not {value!r}")
        for name in ("skip_rows", "n_features"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, 0, MAX_ENTRIES)
        for name, choices in (("decimal", (".", ",")), ("duplicates", ("sum", "last"))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise BadValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}: {value!r}")
        if self.index_col is True or not isinstance(self.index_col, str | int | np.integer | None):
            raise BadTypeError(f"index_col must be one name or position, not {self.index_col!r}")
        if isinstance(self.index_col, np.generic):
            object.__setattr__(self, "index_col", self.index_col.item())
        self._check_text_options()
        if not isinstance(self.columns, slice | None):
            object.__setattr__(self, "columns", _as_keys(self.columns))

    def _check_text_options(self) -> None:
        if (mark := self.delimiter) not in (None, "::") and (
            len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0'
        ):
            raise BadValueError(f"delimiter must be one separating character, not {mark!r}")
        if (mark := self.thousands) is not None and (
            len(mark) != 1 or mark.isalnum() or mark == self.decimal
        ):
            raise BadValueError(f"thousands must be one mark, and not the decimal one: {mark!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise BadValueError(f"unknown encoding {self.encoding!r}") from None

    def picks_by_name_from(self, cells: Sequence[str]) -> bool:
        """Whether columns are chosen by name and all are among these cells, as in a header."""
        keys = self.columns if isinstance(self.columns, tuple) else ()
        names = {key for key in (*keys, self.index_col) if isinstance(key, str)}
        return bool(names) and names.issubset(cells)

    def chosen_columns(self, names: Sequence[str] | None, count: int, file: object) -> list[int]:
        """The positions that `columns` picks among the `count` columns of a file."""
        if isinstance(self.columns, slice):
            try:
                chosen = list(range(count)[self.columns])
            except (TypeError, ValueError):
                raise BadTypeError(f"columns cannot be {self.columns}; slice positions") from None
        else:
            places = _places(names)
            chosen = [_position(key, places, count, file) for key in _as_keys(self.columns)]
        if not chosen:
            raise BadValueError(f"columns picks no column of the matrix file {file}")
        return chosen

    def chosen_index(self, names: Sequence[str] | None, count: int, file: object) -> int | None:
        """The position that `index_col` picks, if it picks one."""
        if self.index_col is None or self.index_col is False:
            return None
        return _position(self.index_col, _places(names), count, file)

    def chosen_array(self, names: Sequence[str], file: object) -> str:
        """The one of an archive's arrays that `array` names, or its only one."""
        if self.array in names or (self.array is None and len(names) == 1):
            return self.array or names[0]
        if not names:
            raise BadValueError(f"the matrix file {file} holds no array")
        problem = "several arrays" if self.array is None else f"no array {self.array!r}"
        raise BadValueError(
            f"the matrix file {file} holds {problem}; pass array= with one of {listed(names)}"
        )


def _as_keys(columns: Any) -> tuple[str | int, ...]:
    keys = tuple(columns) if np.iterable(columns) and not isinstance(columns, str) else (columns,)
    for key in keys:
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise BadTypeError(f"columns must hold names or positions, not {key!r}")
    return keys


def without_ids(positions: Sequence[int], id_column: int | None, file: object) -> Sequence[int]:
    if id_column not in positions:
        return positions
    if not (others := [position for position in positions if position != id_column]):
        raise BadValueError(f"the matrix file {file} has no column to read but that of the ids")
    return others


def _places(names: Sequence[str] | None) -> dict[str, int | None]:
    """None for a name that repeats."""
    places: dict[str, int | None] = {}
    for place, name in enumerate(names or ()):
        places[name] = None if name in places else place
    return places


def _position(key: str | int, places: dict[str, int | None], count: int, file: object) -> int:
    if not isinstance(key, str):
        if -count <= key < count:
            return int(key) % count
        problem = f"has no column {key}: positions go from 0 to {count - 1}"
    elif (place := places.get(key)) is not None:
        return place
    elif key in places:
        problem = f"has several columns named {key!r}; choose by position"
    elif places:
        problem = f"has no column {key!r}; it has {listed(list(places))}"
    else:
        problem = f"has no header to find {key!r} in; choose by position, or pass header=True"
    raise BadValueError(f"the matrix file {file} {problem}")


def listed(names: Sequence[object], most: int = 8) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
