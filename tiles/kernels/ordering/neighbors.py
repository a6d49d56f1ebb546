"""Finds nearest rows by their true distances, which it computes only where a bound allows a hit.

A product gives distances quickly, but loses the digits of those that are small beside the rows'
lengths. With its rounding error taken off, it is a lower bound that rules out nearly all pairs.
"""

from typing import Any

import numpy as np

from cumulon.tiles.blocks import true_places
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.ordering.leaders import Leaders, Ranks
from cumulon.tiles.kernels.products import MAX_NARROW_ADDITIONS, MAX_NARROW_INNER
from cumulon.tiles.sparse import AnyTile, as_csr, as_dense, is_sparse

PAIR_ELEMENTS = 2**15
"""Of the rows that are gathered at once: few enough to stay in the cache."""


def rounding_share(dtype: np.dtype[Any], features: int) -> float:
    """The most that |x|² + |y|² - 2 x·y can be off by, over |x|² + |y|²."""
    narrow_terms = min(features, MAX_NARROW_INNER + MAX_NARROW_ADDITIONS)
    terms = features if dtype == np.float64 else narrow_terms
    return (terms / 2 + 8) * float(np.finfo(dtype).eps)


class Neighbors:
    """The nearest rows so far of some queries. A distance is half the square of the Euclidean one.
    With `is_cosine`, rows are scaled to length 1, and a row of zeros is at right angles to all."""

    def __init__(
        self, leaders: Leaders, queries: AnyTile, is_cosine: bool, own_start: int | None
    ) -> None:
        """`own_start` is the position of the first query among the rows, if it is one of them."""
        self._leaders, self._is_cosine, self._own_start = leaders, is_cosine, own_start
        self._queries, self._height = queries, queries.shape[0]

    def add(self, bounds: Tile, rows: AnyTile, start: int) -> None:
        """`bounds` has a lower bound for each query and row."""
        leaders, few = self._leaders, self._leaders.ranks.few
        limits = np.full((self._height, 1), np.inf) if leaders.bar is None else leaders.bar.copy()
        limits[limits == 0] = -np.inf
        passes = _within(bounds, limits)
        if np.count_nonzero(passes) > self._height * few:
            passes &= _within(bounds, self._probed_limits(bounds, rows, start, slice(None)))
        lines, columns = true_places(passes)
        if len(crowded := np.flatnonzero(np.bincount(lines) > max(few, len(passes.T) // 16))):
            passes[crowded] &= self._narrowed(crowded, limits[crowded], rows, start)
            lines, columns = true_places(passes)
        distances = self._distances(lines, rows, columns, start)
        leaders.offer_entries(self._height, lines, distances, columns + start)
        if len(lines):
            leaders.settle()

    def _probed_limits(self, bounds: Tile, rows: AnyTile, start: int, lines: Any) -> Tile:
        """From the true distances of the rows with the lowest bounds. One may be the query."""
        length = self._leaders.ranks.length
        lowest = Leaders(Ranks(length + 1))
        lowest.add(bounds, 0)
        _, columns = lowest.settle()
        repeated = np.arange(self._height)[lines].repeat(length + 1)
        distances = self._distances(repeated, rows, columns.ravel(), start)
        return np.sort(distances.reshape(columns.shape))[:, [length - 1]]

    def _narrowed(self, lines: Tile, limits: Tile, rows: AnyTile, start: int) -> Tile:
        """By bounds in float64, for tight clusters far apart, and for many equal distances. A row
        that only rounding could put before the last leader is left out."""
        queries, others = self._prepared(self._queries[lines]), self._prepared(rows)
        if not (is_sparse(queries) or self._is_cosine):
            queries, others = queries - queries[0], others - queries[0]
        share = rounding_share(np.dtype(float), rows.shape[1])
        lengths = 2 if self._is_cosine else _squared(queries)[:, None] + _squared(others)
        bounds = (1 - share) / 2 * lengths - as_dense(queries @ others.T)
        probed = self._probed_limits(bounds, rows, start, lines)
        return _within(bounds, np.fmin(limits * (1 - 8 * share), probed))

    def _distances(self, lines: Tile, rows: AnyTile, columns: Tile, start: int) -> Tile:
        """For those pairs. A query and itself get NaN, which comes last."""
        filled = sum(m.size / m.shape[0] for m in (rows, self._queries)) / 2
        step = int(PAIR_ELEMENTS * (8 if is_sparse(rows) else 1) / (filled + 1)) + 1
        distances = np.empty(len(lines))
        for at in (slice(first, first + step) for first in range(0, len(lines), step)):
            left, right = (
                self._prepared(self._queries[lines[at]]),
                self._prepared(rows[columns[at]]),
            )
            distances[at] = _squared(left - right) / 2
            if self._is_cosine:
                distances[at][_squared(left) * _squared(right) == 0] = 1
        if self._own_start is not None:
            distances[lines + self._own_start == columns + start] = np.nan
        return distances

    def _prepared(self, rows: AnyTile) -> AnyTile:
        rows = rows.astype(float, copy=False)
        if not self._is_cosine:
            return rows
        lengths = np.sqrt(_squared(rows))[:, None]
        scaled = rows * (1 / np.where(lengths > 0, lengths, 1))
        return as_csr(scaled) if is_sparse(rows) else scaled


def _squared(rows: AnyTile) -> Tile:
    squares: Tile = (rows * rows).sum(axis=1) if is_sparse(rows) else np.vecdot(rows, rows)
    return squares


def _within(bounds: Tile, limits: Tile) -> Tile:
    """A bound of NaN rules out nothing, and neither does such a limit."""
    is_beyond: Tile = bounds > np.nextafter(limits.astype(bounds.dtype), bounds.dtype.type(np.inf))
    return ~is_beyond
