"""The parts of a sparse file. Each can be parsed without the others, by the driver or a node."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from cumulon.tiles.errors import CumulonError
from cumulon.tiles.formats.reading.read_ahead import Fetch, map_ahead, read_ahead
from cumulon.tiles.grid import Tile
from cumulon.tiles.io.locations import Location

MAX_DRIVER_THREADS = 4
FETCHED_AHEAD_PARTS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
Labels = Sequence[Any]
"""For a file that is relabelled, the sorted ids of both axes or of each, as Arrow arrays."""


class Entries(NamedTuple):
    """In the order of the file. A position may be repeated."""

    rows: Tile
    columns: Tile
    values: Tile | None
    """None if all are 1."""
    mirrored: int = 0
    """How many of them the file does not list, because it is symmetric."""

    @property
    def listed(self) -> int:
        return len(self.rows) - self.mirrored

    def values_or_ones(self) -> Tile:
        return np.ones(len(self.rows)) if self.values is None else self.values


class Stretch(Protocol):
    """A range of a file's bytes or rows."""

    @property
    def file(self) -> Location: ...

    def read(self) -> Iterable[Any]:
        """Its blocks. A short stretch is fetched at once, and a long one as it is used."""


class Parser(Protocol):
    def entries(self, blocks: Iterable[Any], labels: Labels) -> Iterator[Entries]:
        """From the blocks of one stretch."""


class Part(NamedTuple):
    stretch: Stretch
    parser: Parser
    entries: int
    """About how many it gives."""


def parse_parts(parts: Sequence[Part], labels: Labels) -> Iterator[tuple[int, Entries]]:
    """The entries of each block, with the number of its part."""
    is_local = all(part.stretch.file.is_local for part in parts)
    fetched = map_ahead(lambda part: part.stretch.read(), parts, is_local, FETCHED_AHEAD_PARTS)
    for number, part in enumerate(parts):
        with part.stretch.file.reading():
            for entries in part.parser.entries(next(fetched), labels):
                yield number, entries


def label_array(labels: Any) -> Tile:
    """Labels in a form that travels like a tile: the integers, or the bytes of an Arrow stream."""
    import pyarrow as pa

    if pa.types.is_integer(labels.type):
        return np.asarray(labels)
    batch = pa.record_batch({"labels": labels})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def labels_in(array: Tile) -> Any:
    import pyarrow as pa

    if array.dtype != np.uint8:
        return pa.array(array.ravel())
    return pa.ipc.open_stream(pa.py_buffer(array.ravel())).read_next_batch().column(0)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on a few cores, for a function that spends its time in Arrow or NumPy. Errors come in
    the order of the items, so the first bad line of a file is the one that is reported."""
    threads, errors = min(os.cpu_count() or 1, MAX_DRIVER_THREADS), []

    def calls() -> Iterator[Fetch]:
        try:
            for item in items:
                yield Fetch(partial(function, item), 1, False)
        except CumulonError as error:
            errors.append(error)

    yield from read_ahead(calls(), lambda: threads)
    if errors:
        raise errors[0]
