"""Finds the start or the end of each line's stable sort, in one pass over its blocks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cumulon.tiles.blocks import true_places
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.ordering.sorting import as_keys, as_pairs, from_pairs, in_order
from cumulon.tiles.sparse import AnyTile, as_dense, entry_rows, is_sparse

BLOCK_ELEMENTS = 2**20
MIN_LINES = 1024
"""Lines often run down a tile, and a narrower strip of it is slow to read."""
FIRST_WIDTH, GROWTH = 256, 3
"""A block is a few times as wide as all before it, so that few of its elements pass the bar."""


class Ranks(NamedTuple):
    """The first `length` of a sort, or the last. Either way they are in the sort's order."""

    length: int
    descending: bool = False
    from_end: bool = False

    @property
    def few(self) -> int:
        """So many candidates in a line are quicker to sort than to narrow down."""
        return 4 * self.length + 16


class Leaders:
    """The best so far in each line. The last of them is the bar that later elements must pass."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._held: list[tuple[Tile, Tile]] = []
        """Keys and their positions. Equal keys are in the order of their positions."""
        self._waiting = self._seen = 0
        self.bar: Tile | None = None
        """A column of values, once there are enough leaders."""

    def add(self, block: AnyTile, start: int) -> None:
        """`start` is the position of its first column. Blocks come from left to right."""
        if is_sparse(block):
            self._add_sparse(block.tocsr(), start)
            return
        done, widest = 0, BLOCK_ELEMENTS // len(block)
        while done < block.shape[1]:
            width = max(min(max(GROWTH * self._seen, FIRST_WIDTH), widest), self.ranks.few)
            self._add_dense(block[:, done : done + width], start + done)
            done, self._seen = done + width, self._seen + min(width, block.shape[1] - done)

    def offer(self, values: Tile, positions: Tile) -> None:
        """Candidates for each line, which lie to the right of all before."""
        self._held.append((as_keys(values, self.ranks.descending), positions))
        self._waiting += values.shape[1]
        if self._waiting >= self.ranks.length:
            self.settle()

    def offer_entries(self, height: int, lines: Tile, values: Tile, positions: Tile) -> None:
        """Sorted by line, and then by position. Shorter lines are filled up with the worst value,
        so they must have enough better candidates, now or later."""
        if not len(lines):
            return
        counts = np.bincount(lines, minlength=height)
        places = lines, np.arange(len(lines)) - (counts.cumsum() - counts)[lines]
        worst = as_keys(_extreme(values.dtype, self.ranks.from_end), self.ranks.descending)
        filled = np.full((height, counts.max()), worst)
        filled_positions = np.zeros(filled.shape, np.int64)
        filled[places], filled_positions[places] = values, positions
        self.offer(filled, filled_positions)

    def settle(self) -> tuple[Tile, Tile]:
        """The leaders' values and positions."""
        length, descending, from_end = self.ranks
        keys, positions = (np.concat(each, axis=1) for each in zip(*self._held, strict=True))
        order = keys.argsort(kind="stable")
        keys, positions = in_order(
            order[:, -length:] if from_end else order[:, :length], keys, positions
        )
        self._held, self._waiting, values = [(keys, positions)], 0, as_keys(keys, descending)
        if keys.shape[1] == length:
            self.bar = values[:, [0 if from_end else -1]]
        return values, positions

    def _add_dense(self, block: Tile, start: int) -> None:
        (height, width), (length, descending, from_end) = block.shape, self.ranks
        # Of equals, the end of a stable sort has the later ones.
        passes = None if self.bar is None else self._passing(block, self.bar, from_end)
        if passes is None or np.count_nonzero(passes) > height * self.ranks.few:
            if width <= 2 * length:
                self.offer(block, np.broadcast_to(np.arange(start, start + width), block.shape))
                return
            keys, last = np.array(as_keys(block, descending), order="C"), length - 1
            keys.partition(at := ~last if from_end else last)
            passes = self._passing(block, as_keys(keys[:, [at]], descending), True)
        lines, columns = true_places(passes)
        self.offer_entries(height, lines, block[lines, columns], columns + start)

    def _passing(self, block: Tile, bar: Tile, with_ties: bool) -> Tile:
        """It may let too many pass where there is NaN, which fails every comparison."""
        if self.ranks.descending != self.ranks.from_end:
            block, bar = bar, block
        if self.ranks.from_end or np.isnan(block if self.ranks.descending else bar).any():
            return ~(block > bar if with_ties else block >= bar)
        return block <= bar if with_ties else block < bar

    def _add_sparse(self, block: AnyTile, start: int) -> None:
        """Only the zeros at one end can lead, so that end is made dense."""
        (height, width), from_end = block.shape, self.ranks.from_end
        dense_width = min(width, self.ranks.length + int(np.diff(block.indptr).max()))
        if height * dense_width > BLOCK_ELEMENTS and dense_width > self.ranks.few:
            self._add_sparse(block[:, : width // 2], start)
            self._add_sparse(block[:, width // 2 :], start + width // 2)
            return
        cut = width - dense_width if from_end else dense_width
        for part, first, is_dense in (
            (block[:, :cut], start, not from_end),
            (block[:, cut:], start + cut, from_end),
        ):
            if is_dense:
                self.add(as_dense(part), first)
            else:
                part.sort_indices()
                self.offer_entries(height, entry_rows(part), part.data, part.indices + first)


def _extreme(dtype: np.dtype[Any], is_first: bool) -> Tile:
    """What no key comes before, or after."""
    if dtype.kind == "f":
        return np.array(-np.inf if is_first else np.nan, dtype)
    lowest = np.array(np.iinfo(dtype).min if dtype.kind == "i" else 0, dtype)
    return lowest if is_first else np.asarray(~lowest)


def line_groups(lines: int, width: int) -> Iterator[slice]:
    """Lines that share one `Leaders`, for blocks of that width."""
    step = max(MIN_LINES, BLOCK_ELEMENTS // 4 // width)
    return (slice(start, min(start + step, lines)) for start in range(0, lines, step))


class LeadersOfParts(NamedTuple):
    """Joins the leaders of consecutive parts of some columns, which are held as pairs.

    A tile of the result may have only some of its rows. So each partial result has all leaders of
    its part, below two rows that say where the tile starts and stops.
    """

    ranks: Ranks

    @staticmethod
    def partial(pairs: Tile, rows: slice) -> Tile:
        ends = np.array([[rows.start], [rows.stop]], pairs.dtype)
        return np.concat([ends.repeat(pairs.shape[1], axis=1), pairs])

    def merged(self, parts: Sequence[Tile]) -> Tile:
        leaders, (start, stop) = Leaders(self.ranks), map(int, parts[0][:2, 0])
        for part in parts:
            leaders.offer(*from_pairs(part[2:].T))
        return as_pairs(*leaders.settle()).T[start:stop].copy()
