"""Where a sparse matrix's entries lie: a count for each row and for each column.

This follows the MNC sketch of SystemDS (Sommer et al., SIGMOD 2019). It differs in two ways. A long
axis keeps only its fullest lines and a sample of the others. And a product lets entries crowd into
the full rows and columns of its operands, where MNC spreads them over all that are not empty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Cuts, Grid, Shape
from cumulon.tiles.sparse import AnyTile, count_positions

Floats = NDArray[np.float64]
Positions = NDArray[np.int64]

FULLEST_RUNS, SAMPLED_RUNS = 2**13, 2**14
MAX_RUNS = 4 * FULLEST_RUNS + SAMPLED_RUNS
CLASSES_PER_DOUBLING = 2
FITTING_ROUNDS = 40


@dataclass(frozen=True, eq=False)
class Counts:
    """The entries of each line (row or column) along one axis, in runs of lines that are alike."""

    edges: Positions
    values: Floats
    is_counted: bool = False
    """Otherwise a value is only what such a line has on average."""

    @classmethod
    def even(cls, length: int, entries: float) -> "Counts":
        return cls(np.array([0, length]), np.array([entries / max(length, 1)]))

    @classmethod
    def of_runs(
        cls, length: int, starts: Positions, stops: Positions, values: Floats, is_counted: bool
    ) -> "Counts":
        """From runs in order, with empty lines between them. Too many are sampled."""
        if len(values) <= MAX_RUNS // 2:
            edges = np.unique(np.concat([[0, length], starts, stops]))
            return cls(edges, _values_at(starts, stops, values, edges[:-1]), is_counted)
        fullest = np.sort(np.argpartition(values, -FULLEST_RUNS)[-FULLEST_RUNS:])
        kept = starts[fullest], stops[fullest], values[fullest]
        # Axes of one length are sampled at the same lines, so that a product pairs them rightly.
        bands = np.unique(np.linspace(0, length, SAMPLED_RUNS + 1).astype(np.int64))
        picks = np.random.default_rng(0).integers(bands[:-1], bands[1:])
        sample = _values_at(starts, stops, values, picks) - _values_at(*kept, picks)
        edges = np.unique(np.concat([bands, *kept[:2]]))
        exact, widths = _values_at(*kept, edges[:-1]), np.diff(edges)
        others = (exact == 0) * cls(bands, sample if sample.any() else sample + 1).at(edges[:-1])
        missing = max(float(values @ (stops - starts)) - exact @ widths, 0)
        return cls(edges, exact + others * missing / (others @ widths or 1), is_counted)

    @property
    def length(self) -> int:
        return int(self.edges[-1])

    @property
    def widths(self) -> Positions:
        return np.diff(self.edges)

    @cached_property
    def total(self) -> float:
        return float(self.values @ self.widths)

    def at(self, lines: Positions) -> Floats:
        return self.values[self.edges.searchsorted(lines, "right") - 1]

    def largest_share(self, cuts: Cuts) -> float:
        """The largest share of the entries that lies between two neighbouring cuts."""
        before = np.interp(cuts, self.edges, np.concat([[0], np.cumsum(self.values * self.widths)]))
        return float(np.diff(before).max() / (self.total or 1))

    def scaled(self, ratio: float, most: int) -> "Counts":
        return Counts(self.edges, np.minimum(self.values * ratio, most))

    def taken(self, lines: range | Positions) -> "Counts":
        if not isinstance(lines, range):
            starts = np.arange(len(lines))
            return Counts.of_runs(len(lines), starts, starts + 1, self.at(lines), self.is_counted)
        # Where the range enters each run.
        near = self.edges - lines.start - (lines.step < 0)
        edges = np.unique(np.clip(-(-near // lines.step), 0, len(lines)))
        edges = np.union1d(edges, [0, len(lines)])
        return Counts(edges, self.at(lines.start + lines.step * edges[:-1]), self.is_counted)


def _values_at(starts: Positions, stops: Positions, values: Floats, lines: Positions) -> Floats:
    if not len(values):
        return np.zeros(len(lines))
    runs = starts.searchsorted(lines.astype(starts.dtype), "right") - 1
    return np.where((runs >= 0) & (lines < stops[runs]), values[runs], 0.0)


def _with_few_runs(edges: Positions, values: Floats, is_counted: bool = False) -> Counts:
    if len(values) <= MAX_RUNS:
        return Counts(edges, values, is_counted)
    return Counts.of_runs(int(edges[-1]), edges[:-1], edges[1:], values, is_counted)


def _added(axes: Sequence[Counts], most: int) -> Counts:
    if len(axes) == 1:
        return axes[0]
    edges = reduce(np.union1d, (axis.edges for axis in axes))
    return _with_few_runs(edges, np.minimum(sum(axis.at(edges[:-1]) for axis in axes), most))


class Sketch(NamedTuple):
    rows: Counts
    columns: Counts

    @classmethod
    def even(cls, shape: Shape, density: float) -> "Sketch":
        entries = density * shape[0] * shape[1]
        return cls(Counts.even(shape[0], entries), Counts.even(shape[1], entries))

    @classmethod
    def of(cls, matrix: AnyTile) -> "Sketch":
        """Count the entries of a CSR or COO array."""
        height, width = matrix.shape
        if matrix.format == "coo":
            tallies = count_positions(matrix.row, height), count_positions(matrix.col, width)
        else:
            counts = np.diff(matrix.indptr)
            tallies = (
                (np.flatnonzero(counts), counts[counts > 0]),
                count_positions(matrix.indices, width),
            )
        rows, columns = (
            Counts.of_runs(length, lines, lines + 1, found.astype(float), is_counted=True)
            for length, (lines, found) in zip(matrix.shape, tallies, strict=True)
        )
        return cls(rows, columns)

    @property
    def shape(self) -> Shape:
        return self.rows.length, self.columns.length

    @property
    def entries(self) -> float:
        return min(self.rows.total, self.columns.total)

    @property
    def density(self) -> float:
        return min(self.entries / max(self.shape[0] * self.shape[1], 1), 1.0)

    def fullest_tile_entries(self, grid: Grid) -> float:
        """Where the fullest band of rows crosses the fullest band of columns."""
        shares = (counts.largest_share(cuts) for counts, cuts in zip(self, grid, strict=True))
        return self.entries * math.prod(shares)

    def with_entries(self, entries: float) -> "Sketch":
        ratio, (height, width) = entries / (self.entries or 1), self.shape
        return Sketch(self.rows.scaled(ratio, width), self.columns.scaled(ratio, height))

    def transposed(self) -> "Sketch":
        return Sketch(self.columns, self.rows)

    def broadcast(self, shape: Shape) -> "Sketch":
        if self.shape[0] != shape[0]:
            rows = Counts.even(shape[0], self.entries * shape[0])
            return Sketch(rows, self.columns.scaled(shape[0], shape[0])).broadcast(shape)
        if self.shape[1] != shape[1]:
            return self.transposed().broadcast((shape[1], shape[0])).transposed()
        return self

    def taken(self, rows: range | Positions) -> "Sketch":
        taken = self.rows.taken(rows)
        return Sketch(taken, self.columns.scaled(taken.total / (self.entries or 1), len(rows)))


def union(sketches: Sequence[Sketch]) -> Sketch:
    """The sketch of a sum of matrices of one shape, if they share no entry."""
    (height, width), (rows, columns) = sketches[0].shape, zip(*sketches, strict=True)
    return Sketch(_added(rows, width), _added(columns, height))


def stacked(sketches: Sequence[Sketch]) -> Sketch:
    rows, columns = zip(*sketches, strict=True)
    edges = np.cumsum(np.concat([[0], *(axis.widths for axis in rows)]))
    values, is_counted = np.concat([a.values for a in rows]), all(a.is_counted for a in rows)
    return Sketch(_with_few_runs(edges, values, is_counted), _added(columns, int(edges[-1])))


class _Classes(NamedTuple):
    """Lines with about the same number of entries, which the model of a product treats alike."""

    of_run: Positions
    """-1 for empty lines."""
    sizes: Floats
    means: list[Floats]

    @classmethod
    def of(cls, widths: Positions, *counts: Floats) -> "_Classes":
        """With several counts for each run, a class is alike in all of them."""
        filled = (widths > 0) & (np.max(counts, axis=0) > 0)
        levels = np.rint(CLASSES_PER_DOUBLING * np.log2(np.maximum(counts, 2.0**-200)))
        keys = (1000.0 ** np.arange(len(counts))) @ levels
        of_run = np.full(len(widths), -1)
        of_run[filled] = labels = np.unique(keys[filled], return_inverse=True)[1]
        sizes = np.bincount(labels, widths[filled]).astype(float)
        sums = (np.bincount(labels, (each * widths)[filled]) for each in counts)
        return cls(of_run, sizes, [each / sizes for each in sums])

    def spread(self, counts: Counts, by_class: Floats) -> Counts:
        return replace(counts, values=np.append(by_class, 0)[self.of_run], is_counted=False)


def product(left: Sketch, right: Sketch, is_symmetric: bool = False) -> Sketch:
    """`is_symmetric` says that `right` is the transpose of `left`."""
    if not (left.entries and right.entries):
        return Sketch.even((left.shape[0], right.shape[1]), 0)
    edges = np.union1d(left.columns.edges, right.rows.edges)
    inner = _Classes.of(np.diff(edges), left.columns.at(edges[:-1]), right.rows.at(edges[:-1]))
    rows, columns = (_Classes.of(axis.widths, axis.values) for axis in (left.rows, right.columns))
    in_left = _entry_probabilities(rows, inner.sizes, inner.means[0])
    in_right = _entry_probabilities(columns, inner.sizes, inner.means[1])
    if is_symmetric and left.columns.is_counted:
        # A line of n entries has n (n - 1) pairs off the diagonal.
        in_right = in_right * (1 - 1 / np.maximum(inner.means[1], 1))
    meets = np.minimum(in_left[:, None] * in_right, 1 - 1e-15)
    density = -np.expm1(np.log1p(-meets) @ inner.sizes)
    by_row, by_column = density @ columns.sizes, rows.sizes @ density
    if is_symmetric:
        by_row = by_column = by_row + (1 - density.diagonal()) * np.minimum(rows.means[0], 1)
    return Sketch(rows.spread(left.rows, by_row), columns.spread(right.columns, by_column))


def _entry_probabilities(lines: _Classes, inner_sizes: Floats, inner_counts: Floats) -> Floats:
    """The probability of an entry where a line of each class crosses an inner line of each class.
    It is a product of two weights, at most 1, fitted to the counts of both."""
    (counts,) = lines.means
    weights = counts[:, None] * inner_counts / (inner_counts @ inner_sizes)
    for _ in range(FITTING_ROUNDS if weights.max() > 1 else 0):
        weights *= (counts / (weights.clip(max=1) @ inner_sizes))[:, None]
        weights *= inner_counts / np.maximum(lines.sizes @ weights.clip(max=1), 1e-300)
        weights = weights.clip(max=1e12)
    chances: Floats = weights.clip(max=1)
    return chances
