"""The ids along a matrix's axes, and how two axes that have ids are matched."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.language.origins import user_line
from cumulon.plans.ir.leaves import Loading
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.grid import Tile
from cumulon.tiles.ids import ArrayIds, IdColumn, JoinedIds, comparable, same_ids

Ids = NDArray[Any]


class LoadedIds(IdColumn):
    """The ids along an axis of a loaded matrix, with what another process needs to find them."""

    def __init__(self, ids: IdColumn, loading: Loading, axis: int, files: object) -> None:
        self.parts, self.name, self.length = (ids,), ids.name, ids.length
        self.loading, self.axis, self._files = loading, axis, files

    @property
    def type(self) -> Any:
        return self.parts[0].type

    @property
    def key(self) -> Hashable:
        return self.parts[0].key

    @cached_property
    def counts_rows(self) -> bool:
        return self.parts[0].counts_rows

    @property
    def watched(self) -> list[Any]:
        return [self._files] if self.reads_files else []

    @cached_property
    def array(self) -> Ids:
        return self.parts[0].array

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        return self.parts[0].chunks(start, stop)

    def take_sorted(self, wanted: Tile) -> Any:
        return self.parts[0].take_sorted(wanted)

    def portable(self, start: int, stop: int) -> IdColumn:
        return self.parts[0].portable(start, stop)


@dataclass(eq=False)
class Labels:
    """The ids along one axis."""

    column: IdColumn
    source: IdColumn
    """The ids of the input's axis that these were picked from."""
    of_table: bool = False

    @property
    def ids(self) -> Ids:
        """This reads them all, so it is not for an axis of any length."""
        return self.column.array

    @property
    def are_row_numbers(self) -> bool:
        """A table numbers its rows or columns from 0 when it has no ids."""
        return self.of_table and self.source.counts_rows

    def __getitem__(self, picked: range | Tile) -> "Labels":
        if isinstance(picked, range) and picked == range(self.column.length):
            return self
        return Labels(self.column.picked(picked), self.source, self.of_table)


@dataclass(eq=False)
class Pending:
    """An axis of a loop's state that starts without ids. It takes the first that it meets, so that
    each iteration leaves the state in the order in which the next one reads it."""

    labels: Labels | None = None


AxisLabels = Labels | Pending | None


class Match(NamedTuple):
    order: Tile | None
    """The positions to take along the second axis; None if it stays as it is."""
    labels: AxisLabels


def known(labels: AxisLabels) -> Labels | None:
    return labels.labels if isinstance(labels, Pending) else labels


def labels_of(ids: Any, of_table: bool = True) -> Labels | None:
    if ids is None:
        return None
    column = ids if isinstance(ids, IdColumn) else ArrayIds(np.atleast_1d(ids))
    return Labels(column, column, of_table)


def ids_to_save(labels: AxisLabels) -> IdColumn | None:
    """Row numbers say nothing that the order of the rows does not."""
    found = known(labels)
    return found.column if found and not found.are_row_numbers else None


def is_pandas(data: Any) -> bool:
    return hasattr(data, "iloc")


def pandas_labels(data: Any) -> tuple[Labels | None, ...]:
    names = [index.name if isinstance(index.name, str) else None for index in data.axes]
    return tuple(
        labels_of(ArrayIds(index.to_numpy(copy=True), name))
        for index, name in zip(data.axes, names, strict=True)
    )


def picked(labels: AxisLabels, rows: range | Tile, length: int) -> AxisLabels:
    if isinstance(rows, range) and rows == range(length):
        return labels
    whole = known(labels)
    return whole[rows] if whole else None


def joined(parts: list[AxisLabels]) -> Labels | None:
    """The ids of axes that are put end to end."""
    found = [labels for labels in map(known, parts) if labels]
    if len(found) < len(parts) or any(labels.are_row_numbers for labels in found):
        return None
    ids = JoinedIds([labels.column for labels in found])
    has_one_source = all(labels.source is found[0].source for labels in found)
    return Labels(ids, found[0].source if has_one_source else ids)


def match(leading: AxisLabels, following: AxisLabels, strict: bool = True) -> Match:
    """How to line the second of two axes of one length up with the first. Other ids are an error
    if `strict`, and otherwise go by position."""
    first, second = known(leading), known(following)
    if not first or not second or first is second:
        for axis in (leading, following):
            if isinstance(axis, Pending):
                axis.labels = first or second
        return Match(None, first or second or leading or following)
    named = second if first.are_row_numbers else first
    if _same(first.column, second.column):
        return Match(None, named)
    # Parts of one axis, as in x[1:] - x[:-1], were paired by position on purpose.
    is_one_axis = first.source is second.source
    is_one_axis = is_one_axis or first.column.length == 1
    if is_one_axis or (first.are_row_numbers and second.are_row_numbers):
        return Match(None, None)
    places = _places(first.column, second.column)
    if np.array_equal(np.sort(places), np.arange(len(places))):
        return Match(places, first)
    if not strict or _same(first.source, second.source):
        return Match(None, None)
    if (first.are_row_numbers or second.are_row_numbers) and (places < 0).all():
        return Match(None, named)
    lacking = first.column.values_at(np.flatnonzero(places < 0)[:1]).tolist()
    problem = f"only one has {lacking[0]!r}" if lacking else "some repeat, in another order"
    raise BadValueError(
        f"{user_line()}: cannot match the ids {_shown(first)} with {_shown(second)}: "
        f"{problem}. To go by position, call .drop_labels() on a matrix, or .to_numpy() on a "
        "pandas object"
    )


def _comparable(first: Ids, second: Ids) -> tuple[Ids, Ids]:
    """A file's header holds as text the ids that its first column holds as numbers."""
    is_text = [len(ids) > 0 and isinstance(ids[0], str) for ids in (first, second)]
    if is_text[0] != is_text[1]:
        return first.astype(str), second.astype(str)
    return first, second


def _suit_arrow(*columns: IdColumn) -> bool:
    """A file may have too many ids to make a Python object of each."""
    if all(column.is_numpy for column in columns):
        return False
    return all(column.is_integer or column.type == "large_string" for column in columns)


def _same(one: IdColumn, other: IdColumn) -> bool:
    if one.key == other.key or _suit_arrow(one, other):
        return same_ids(one, other)
    first, second = _comparable(one.array, other.array)
    if first.dtype != object and second.dtype != object and first.dtype.kind == second.dtype.kind:
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fmM")
    # Lists compare by identity first, so that an object that stands for a missing id equals itself.
    return _items(first) == _items(second)


def _places(sought: IdColumn, among: IdColumn) -> Tile:
    """Where each id of the first is among the second, or -1."""
    if _suit_arrow(sought, among):
        import pyarrow.compute as pc

        indices = pc.index_in(*comparable(sought.read(), among.read()))
        return np.array(indices.fill_null(-1), np.int64)
    wanted, ids = _comparable(sought.array, among.array)
    if wanted.dtype == ids.dtype != object:
        order = np.argsort(ids)
        found = order[np.searchsorted(ids[order], wanted).clip(max=len(ids) - 1)]
        are_both_missing = (ids[found] != ids[found]) & (wanted != wanted)
        return np.where((ids[found] == wanted) | are_both_missing, found, -1)
    places = {item: place for place, item in enumerate(_items(ids))}
    return np.array([places.get(item, -1) for item in _items(wanted)], np.int64)


def _items(ids: Ids) -> list[Any]:
    # As Python objects, instants of different resolutions would be unequal.
    return list(ids) if ids.dtype.kind in "mM" else list(ids.tolist())


def _shown(labels: Labels) -> str:
    ids = labels.column.values_at(np.arange(min(labels.column.length, 4)))
    return f"[{', '.join(map(str, ids[:3]))}{', ...' if len(ids) > 3 else ''}]"
