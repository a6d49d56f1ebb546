"""Sequences of ids, in memory or in files. Those in files are read only when they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.caching import cached_property
from cumulon.tiles.errors import BadIndexError
from cumulon.tiles.grid import Tile, axis_overlaps

CHUNK_IDS = 2**20
NO_POSITION = -1


class IdColumn(ABC):
    """The ids come as Arrow arrays, which hold text without Python objects."""

    name: str | None
    length: int
    parts: tuple["IdColumn", ...] = ()
    """The columns that this one is made from."""

    @property
    @abstractmethod
    def type(self) -> Any:
        """Arrow's. Text is `large_string`."""

    @abstractmethod
    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        """The ids from `start` to `stop`, a few at a time."""

    @abstractmethod
    def take_sorted(self, wanted: Tile) -> Any:
        """The ids at rising positions."""

    @property
    def key(self) -> Hashable:
        """Columns with equal keys have the same ids, which then need not be read and compared."""
        return id(self)

    @property
    def reads_files(self) -> bool:
        return any(part.reads_files for part in self.parts)

    @property
    def is_numpy(self) -> bool:
        """Whether the ids came as NumPy arrays, which may hold any object."""
        return bool(self.parts) and all(part.is_numpy for part in self.parts)

    @property
    def held_bytes(self) -> int:
        return sum(part.held_bytes for part in self.parts)

    @property
    def watched(self) -> list[Any]:
        """The inputs whose files a process must reach to read these ids."""
        return [source for part in self.parts for source in part.watched]

    @property
    def is_integer(self) -> bool:
        return str(self.type).startswith(("int", "uint"))

    def walk(self) -> Iterator["IdColumn"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def read(self, start: int = 0, stop: int | None = None) -> Any:
        stop = self.length if stop is None else min(stop, self.length)
        return self._joined(list(self.chunks(start, stop)) if start < stop else [])

    def take(self, positions: Tile) -> Any:
        """Positions may repeat, and come in any order."""
        wanted, places = np.unique(positions, return_inverse=True)
        return self.take_sorted(wanted).take(places.ravel())

    def values_at(self, positions: Tile) -> NDArray[Any]:
        """As `take`, for NumPy and in the shape of `positions`."""
        if self.is_numpy or "array" in vars(self):
            return self.array[positions.ravel()].reshape(positions.shape)
        wanted, places = np.unique(positions, return_inverse=True)
        return as_numpy(self.take_sorted(wanted))[places.ravel()].reshape(positions.shape)

    @cached_property
    def array(self) -> NDArray[Any]:
        return as_numpy(self.read())

    @cached_property
    def counts_rows(self) -> bool:
        """Whether it has no name and goes 0, 1, 2 and so on, like the index of a plain table."""
        if self.name is not None:
            return False
        if self.is_numpy:
            # The first two rule out most ids at once.
            return all(map(_counts_from_zero, (self.array[:2], self.array)))
        return self.is_integer and same_ids(self, RangeIds(range(self.length)))

    @cached_property
    def equals(self) -> "WeakSet[IdColumn]":
        """The columns that have been read and found to have the same ids."""
        return WeakSet()

    def picked(self, picks: range | Tile) -> "IdColumn":
        return PickedIds(self, picks)

    def portable(self, start: int, stop: int) -> "IdColumn":
        """These ids, with no more than another process needs to get at them."""
        if self.reads_files:
            return self.picked(range(start, stop))
        return ArrowIds(self.read(start, stop), self.name)

    def _joined(self, chunks: list[Any]) -> Any:
        """A copy, since a slice would keep all of its array, even in a pickle."""
        import pyarrow as pa

        return pa.concat_arrays([pa.nulls(0, self.type), *chunks])

    def __getstate__(self) -> dict[str, Any]:
        cached = "array", "_arrow", "equals"
        return {name: value for name, value in vars(self).items() if name not in cached}


class ArrayIds(IdColumn):
    """Ids that came as a NumPy array. Those that Arrow cannot hold as they are become text."""

    is_numpy = True

    def __init__(self, ids: NDArray[Any], name: str | None = None) -> None:
        self._ids, self.name, self.length = ids, name, len(ids)

    @cached_property
    def array(self) -> NDArray[Any]:
        return self._ids

    @cached_property
    def _arrow(self) -> Any:
        import pyarrow as pa

        with suppress(pa.ArrowException, OverflowError):
            ids = pa.array(self._ids, from_pandas=True)
            if (kind := id_type(ids.type)) is not None:
                # Arrow makes several chunks of a long array of text.
                return pa.chunked_array(ids).cast(kind).combine_chunks()
        return pa.array(list(map(str, self._ids)), pa.large_string())

    @property
    def type(self) -> Any:
        return self._arrow.type

    @property
    def held_bytes(self) -> int:
        return int(self._arrow.nbytes)

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        yield self._arrow[start:stop]

    def take_sorted(self, wanted: Tile) -> Any:
        return self._arrow.take(wanted)


class ArrowIds(IdColumn):
    def __init__(self, ids: Any, name: str | None = None) -> None:
        self._ids, self.name, self.length = ids, name, len(ids)

    @property
    def type(self) -> Any:
        return self._ids.type

    @property
    def held_bytes(self) -> int:
        return int(self._ids.nbytes)

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        yield self._ids[start:stop]

    def take_sorted(self, wanted: Tile) -> Any:
        return self._ids.take(wanted)


class RangeIds(IdColumn):
    def __init__(self, numbers: range, name: str | None = None) -> None:
        self._numbers, self.name, self.length = numbers, name, len(numbers)

    @property
    def type(self) -> Any:
        import pyarrow as pa

        return pa.int64()

    @property
    def key(self) -> Hashable:
        return self._numbers

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        import pyarrow as pa

        for first in range(start, stop, CHUNK_IDS):
            yield pa.array(_as_array(self._numbers[first : min(first + CHUNK_IDS, stop)]))

    def take_sorted(self, wanted: Tile) -> Any:
        import pyarrow as pa

        return pa.array(_at(self._numbers, wanted))

    def portable(self, start: int, stop: int) -> IdColumn:
        return RangeIds(self._numbers[start:stop], self.name)


class PickedIds(IdColumn):
    def __init__(self, whole: IdColumn, picks: range | Tile) -> None:
        self.whole, self.picks, self.parts = whole, picks, (whole,)
        self.name, self.length = whole.name, len(picks)

    @property
    def type(self) -> Any:
        return self.whole.type

    @property
    def key(self) -> Hashable:
        return self.whole.key, self.picks if isinstance(self.picks, range) else self.picks.tobytes()

    @cached_property
    def array(self) -> NDArray[Any]:
        return self.whole.values_at(_as_array(self.picks))

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        picks = self.picks[start:stop]
        if isinstance(picks, range) and picks.step == 1:
            return self.whole.chunks(picks.start, picks.stop)
        return iter([self.whole.take(_as_array(picks))])

    def picked(self, picks: range | Tile) -> IdColumn:
        if isinstance(picks, range):
            return PickedIds(self.whole, self.picks[picks.start :: picks.step][: len(picks)])
        return PickedIds(self.whole, _at(self.picks, picks))

    def take_sorted(self, wanted: Tile) -> Any:
        return self.whole.take(_at(self.picks, wanted))

    def portable(self, start: int, stop: int) -> IdColumn:
        picks = self.picks[start:stop]
        if isinstance(picks, range) and picks.step == 1:
            return self.whole.portable(picks.start, picks.stop)
        if self.reads_files:
            return PickedIds(self.whole.portable(0, self.whole.length), picks)
        return super().portable(start, stop)


class JoinedIds(IdColumn):
    """Columns end to end. If their types differ, the ids are text, or int64 if that holds them."""

    def __init__(self, parts: Sequence[IdColumn], type: Any = None) -> None:
        self.parts = tuple(
            inner
            for part in parts
            for inner in (part.parts if isinstance(part, JoinedIds) else [part])
        )
        self._cuts, self._type = (0, *accumulate(part.length for part in self.parts)), type
        self.name, self.length = parts[0].name, self._cuts[-1]

    @property
    def type(self) -> Any:
        import pyarrow as pa

        if self._type is None:
            kinds = {part.type for part in self.parts}
            are_int64 = pa.uint64() not in kinds and all(map(pa.types.is_integer, kinds))
            mixed = pa.int64() if are_int64 else pa.large_string()
            self._type = kinds.pop() if len(kinds) == 1 else mixed
        return self._type

    @property
    def key(self) -> Hashable:
        return tuple(part.key for part in self.parts)

    @cached_property
    def array(self) -> NDArray[Any]:
        if not self.is_numpy:
            return as_numpy(self.read())
        arrays = [part.array for part in self.parts]
        is_mixed = len({array.dtype for array in arrays}) > 1
        return np.concatenate(arrays, dtype=object if is_mixed else None)

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        for part, inside in self._overlaps(start, stop):
            yield from (chunk.cast(self.type) for chunk in part.chunks(inside.start, inside.stop))

    def take_sorted(self, wanted: Tile) -> Any:
        runs = zip(self.parts, self._cuts, _split(wanted, self._cuts), strict=False)
        found = (part.take_sorted(run - start) for part, start, run in runs if run.size)
        return self._joined([ids.cast(self.type) for ids in found])

    @cached_property
    def counts_rows(self) -> bool:
        """The files of one table may each count their own rows."""
        return all(part.counts_rows for part in self.parts) or super().counts_rows

    def portable(self, start: int, stop: int) -> IdColumn:
        parts = [part.portable(at.start, at.stop) for part, at in self._overlaps(start, stop)]
        joined = JoinedIds(parts or [RangeIds(range(0))], self.type)
        joined.name = self.name
        return joined

    def _overlaps(self, start: int, stop: int) -> list[tuple[IdColumn, slice]]:
        return [(self.parts[n], at) for n, at, _ in axis_overlaps(self._cuts, slice(start, stop))]


@dataclass(eq=False)
class FileIds(IdColumn):
    """The base of the columns that stay in a file."""

    file: Any
    name: str | None
    length: int
    kind: Any
    reads_files = True

    @property
    def type(self) -> Any:
        return self.kind

    @property
    def cuts(self) -> Sequence[int]:
        """Where reading can start cheaply, and then the end."""
        return 0, self.length

    def take_sorted(self, wanted: Tile) -> Any:
        """In one pass, which keeps only the ids that are wanted."""
        found = []
        for run in filter(len, _split(wanted, self.cuts)):
            for chunk in self.chunks(start := int(run[0]), int(run[-1]) + 1):
                first, last = run.searchsorted([start, start + len(chunk)])
                found.append(chunk.take(run[first:last] - start))
                start += len(chunk)
        return self._joined(found)


def located(positions: Tile, column: IdColumn) -> tuple[IdColumn, Tile]:
    """Ids, and positions among them from 0. The position -1 stands for no id: it gives -1 among
    signed integers, which keeps their type, and otherwise a null."""
    if (outside := positions[(positions < NO_POSITION) | (positions >= column.length)]).size:
        raise BadIndexError(f"there is no id at position {outside[0]}, of {column.length:,} ids")
    if (places := positions.astype(np.int64)).min(initial=0) >= 0:
        return column, places
    import pyarrow as pa

    none = pa.array([NO_POSITION if pa.types.is_signed_integer(column.type) else None], column.type)
    return JoinedIds([column, ArrowIds(none)]), np.where(places < 0, column.length, places)


def id_type(stored: Any) -> Any:
    """The Arrow type in which ids of this type are kept, or None if it cannot be an id."""
    import pyarrow as pa

    kind = stored.value_type if pa.types.is_dictionary(stored) else stored
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    if pa.types.is_decimal(kind):
        # Databases export their integers so.
        return pa.int64() if kind.scale == 0 and kind.precision < 19 else pa.large_string()
    is_plain = pa.types.is_integer(kind) or kind in (pa.bool_(), pa.float32(), pa.float64())
    return kind if is_plain or pa.types.is_timestamp(kind) or pa.types.is_date(kind) else None


def as_numpy(ids: Any) -> NDArray[Any]:
    if ids.null_count and str(ids.type).startswith(("int", "uint")):
        # As floats beside NaN, large ids would be rounded.
        return np.array(ids.to_pylist(), object)
    array: NDArray[Any] = ids.to_numpy(zero_copy_only=False, writable=True)
    return array


def comparable(first: Any, second: Any) -> tuple[Any, Any]:
    """Two Arrow arrays in one type. One file may hold as text what another holds as numbers."""
    kind = JoinedIds([ArrowIds(first), ArrowIds(second)]).type
    return first.cast(kind), second.cast(kind)


def same_ids(first: IdColumn, second: IdColumn) -> bool:
    """It reads no further than the first difference."""
    if first.length != second.length:
        return False
    if first.key == second.key or second in first.equals or not first.length:
        return True
    others, rest = second.chunks(0, second.length), first.read(0, 0)
    for chunk in first.chunks(0, first.length):
        while len(chunk):
            rest = rest if len(rest) else next(others)
            count = min(len(chunk), len(rest))
            ours, theirs = comparable(chunk[:count], rest[:count])
            if not ours.equals(theirs):
                return False
            chunk, rest = chunk[count:], rest[count:]
    first.equals.add(second)
    second.equals.add(first)
    return True


def _split(wanted: Tile, cuts: Sequence[int]) -> list[Tile]:
    return np.split(wanted, wanted.searchsorted(cuts[1:-1]))


def _at(picks: range | Tile, places: Tile) -> Tile:
    return np.asarray(
        picks.start + places * picks.step if isinstance(picks, range) else picks[places]
    )


def _as_array(picks: range | Tile) -> Tile:
    return _at(picks, np.arange(len(picks))) if isinstance(picks, range) else picks


def _counts_from_zero(ids: NDArray[Any]) -> bool:
    numbers = np.arange(len(ids))
    if len(ids) and isinstance(ids[0], str):
        return bool(ids.tolist() == numbers.astype(str).tolist())
    if ids.dtype.kind in "iuf":
        return np.array_equal(ids, numbers)
    return ids.dtype.kind == "O" and all(type(n) is int and n == at for at, n in enumerate(ids))
