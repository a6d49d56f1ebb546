"""Sorts entries into tiles, in two steps that different nodes may take.

A *group* is a range of tiles, which are numbered row by row. The first step cuts a batch of
entries into a *piece* for each group: an array with their keys, tile after tile, above the bits of
their values. The second makes the tiles of a group from its pieces.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cumulon.tiles.cores import in_parallel
from cumulon.tiles.formats.entries.parts import Entries
from cumulon.tiles.formats.entries.repeats import RepeatRule, Run, combined, joined
from cumulon.tiles.grid import Cuts, Grid, Shape, Tile, region_shape
from cumulon.tiles.memory_limit import OverLimitError
from cumulon.tiles.sparse import (
    AnyTile,
    compact_with_zeros,
    is_hypersparse,
    sorted_entries,
    suits_coo,
)

PIECE_BYTES = 16
"""Of an entry in a piece."""
SORTING_BYTES = 64
"""The most memory that an entry takes in either step."""
_MAX_TABLE_LENGTH = 2**21


class Keys:
    """A position as one number, whose bits are its tile, and its row and column in that tile."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        row_bits, self._column_bits = (int(np.diff(cuts).max()).bit_length() for cuts in grid)
        self.tile_shift = row_bits + self._column_bits
        rows, columns = (np.arange(count) << self.tile_shift for count in grid.counts)
        tops, lefts = (np.array(cuts[:-1]) for cuts in grid)
        self._row_offsets = _Steps(grid.rows, rows * len(columns) - (tops << self._column_bits))
        self._column_offsets = _Steps(grid.columns, columns - lefts)

    def of(self, entries: Entries) -> Run:
        keys = entries.rows.astype(np.int64)
        keys <<= self._column_bits
        keys += self._row_offsets.at(entries.rows)
        keys += self._column_offsets.at(entries.columns)
        np.add(keys, entries.columns, out=keys, dtype=np.int64, casting="unsafe")
        return Run(keys, entries.values)

    def positions(self, keys: Tile) -> tuple[Tile, Tile]:
        down, across = np.divmod(keys >> self.tile_shift, self.grid.counts[1])
        rows, columns = self.in_tile(keys)
        return rows + np.take(self.grid.rows, down), columns + np.take(self.grid.columns, across)

    def as_sparse(self, run: Run, number: int, is_coo: bool | None = None) -> AnyTile:
        """A tile from its sorted entries."""
        from scipy.sparse import csr_array

        shape = region_shape(self.grid.region(*divmod(number, self.grid.counts[1])))
        values = run.values_or_ones()
        rows, columns = self.in_tile(run.keys)
        if suits_coo(shape, len(values)) if is_coo is None else is_coo:
            return sorted_entries(values, rows, columns, shape)
        starts = np.zeros(shape[0] + 1, np.int32)
        np.bincount(rows, minlength=shape[0]).cumsum(out=starts[1:])
        tile = csr_array((values, columns, starts), shape)
        tile.has_canonical_format = True
        return tile

    def in_tile(self, keys: Tile) -> tuple[Tile, Tile]:
        rows, columns = np.empty(len(keys), np.int32), keys.astype(np.int32)
        np.right_shift(keys, self._column_bits, out=rows, casting="unsafe")
        rows &= (1 << (self.tile_shift - self._column_bits)) - 1
        columns &= (1 << self._column_bits) - 1
        return rows, columns


class _Steps:
    """A value for each tile along an axis. A table finds it much faster than a binary search."""

    def __init__(self, cuts: Cuts, values: Tile) -> None:
        self._values, self._ends = values, np.array(cuts[1:])
        # Along a long axis, positions share a place in the table, but with at most one cut.
        least_edge = int(np.diff(cuts[:-1]).min(initial=max(cuts[-1], 1)))
        self._shift = 0 if cuts[-1] <= _MAX_TABLE_LENGTH else least_edge.bit_length() - 1
        places = np.diff(-(-np.array(cuts) >> self._shift))
        self._tiles = np.arange(len(values), dtype=np.min_scalar_type(len(values))).repeat(places)

    def at(self, positions: Tile) -> Any:
        if not positions.size:
            return 0
        first, last = self._ends.searchsorted([positions.min(), positions.max()], "right")
        if first == last:
            return self._values[last]
        if not self._shift:
            return self._values.take(self._tiles.take(positions))
        tiles = self._tiles.take(positions >> self._shift).astype(np.intp)
        tiles += positions >= self._ends.take(tiles)
        return self._values.take(tiles)


def whole_matrix(
    found: Iterable[Entries], shape: Shape, dtype: np.dtype[Any], rule: RepeatRule
) -> tuple[AnyTile, int]:
    """As `whole_sparse` gives it, with the number of repeats."""
    keys = Keys(Grid((0, shape[0]), (0, shape[1])))
    run = joined(list(map(keys.of, found)) or [Run(np.empty(0, np.int64), np.empty(0, dtype))])
    count, run = len(run.keys), combined(run, rule, keys.positions)
    return keys.as_sparse(run, 0, is_hypersparse(shape[:1], count)), count - len(run.keys)


def in_batches(found: Iterable[Entries], keys: Keys, most_entries: int) -> Iterator[Run]:
    """Each has at most so many entries, unless one block has more."""
    runs: list[Run] = []
    count = 0
    for entries in found:
        if count and count + len(entries.rows) > most_entries:
            yield _taken(runs)
            count = 0
        runs.append(keys.of(entries))
        count += len(entries.rows)
    if count:
        yield _taken(runs)


def _taken(runs: list[Run]) -> Run:
    run = joined(runs)
    runs.clear()
    return run


def cut_into_pieces(batch: Run, keys: Keys, groups: Cuts) -> tuple[Tile, dict[int, Tile]]:
    """The entries of each tile, and the piece of each group that has any."""
    tiles = np.empty(len(batch.keys), np.min_scalar_type(groups[-1]))
    np.right_shift(batch.keys, keys.tile_shift, out=tiles, casting="unsafe")
    # NumPy sorts small integers by radix.
    order = tiles.argsort(kind="stable")
    starts = tiles.searchsorted(np.arange(groups[-1] + 1, dtype=tiles.dtype), sorter=order)
    arrays = [a.astype(_wide(a.dtype), copy=False).view(np.int64) for a in batch if a is not None]
    pieces = {}
    for group, (start, stop) in enumerate(pairwise(starts[list(groups)].tolist())):
        if start < stop:
            pieces[group] = np.empty((len(arrays), stop - start), np.int64)
            for array, row in zip(arrays, pieces[group], strict=True):
                # In its default mode, `take` would copy the result once more.
                array.take(order[start:stop], out=row, mode="clip")
    return np.diff(starts), pieces


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """As a piece holds such values."""
    return np.dtype(np.int64 if dtype.kind == "b" else f"{dtype.kind}8")


def tiles_from_pieces(
    pieces: Iterable[Tile],
    keys: Keys,
    numbers: Sequence[int],
    dtype: np.dtype[Any],
    rule: RepeatRule,
    most_entries: int,
) -> list[tuple[AnyTile, int]]:
    """Each of the tiles `numbers`, with its number of repeats. Pieces come in the files' order."""
    runs: list[list[Run]] = [[] for _ in numbers]
    counts, held = np.zeros(len(numbers), np.int64), 0
    bounds = np.add.outer([0, 1], numbers) << keys.tile_shift
    for piece in pieces:
        starts, stops = piece[0].searchsorted(bounds)
        counts += (lengths := stops - starts)
        if held + lengths.sum() > most_entries:
            # Only repeats can make room.
            runs = [[combined(_taken(each), rule, keys.positions)] if each else [] for each in runs]
            held = sum(len(each[0].keys) for each in runs if each)
            if held > 0.75 * most_entries:
                raise OverLimitError("a tile has more entries than a task can sort")
        held += (taken := int(lengths.sum()))
        for at in np.flatnonzero(lengths).tolist():
            # A view would keep the rest of the piece in memory.
            own = np.array(piece[:, starts[at] : stops[at]], copy=taken < piece.shape[1] or None)
            values = own[-1].view(_wide(dtype)).astype(dtype.type, copy=False)
            runs[at].append(Run(own[0], values if len(own) > 1 else None))

    def tile(at: int) -> tuple[AnyTile, int]:
        run = _taken(runs[at]) if runs[at] else Run(np.empty(0, np.int64), np.empty(0, dtype))
        run = combined(run, rule, keys.positions)
        return compact_with_zeros(keys.as_sparse(run, numbers[at])), int(counts[at]) - len(run.keys)

    return in_parallel(tile, range(len(numbers)))
