"""The passes of k-means. Those over X take a shift, and centres that are relative to it."""

from abc import ABC
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Sized, entries
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.row_passes import RowMap, RowPass, RowSum, RowWork, Shaped
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.bands import BATCH_ROWS, Band, SumsByLabel, squared_lengths, thin_product
from cumulon.tiles.kernels.reductions import locate_extremes, reduce_columns
from cumulon.tiles.sparse import AnyTile, as_dense, is_sparse

SUM_ROUNDING = 1e-14
SCORE_ROUNDING = 1e-12
"""Bounds the error of a distance from a product, as a share of the two squared lengths."""
MIN_DISTANCE_SHARE = 1e-3
"""Of those squared lengths. A smaller distance is measured again, by subtracting."""
FAR_SHARE = 0.25
"""A row starts a new cluster only from this share of the largest squared distance to a centre."""


def _scores(X: Band, centres: Tile) -> Iterator[tuple[slice | Tile, AnyTile, Tile]]:
    """Each strip, with its squared distances to the centres less each row's squared length."""
    across, lengths = np.ascontiguousarray(-2 * centres.T), squared_lengths(centres, 1)
    # NumPy is slow to broadcast a short row.
    joined = np.tile(lengths, BATCH_ROWS if len(centres) < BATCH_ROWS else 1)
    for rows, strip in X.strips(len(centres)):
        scores = np.ascontiguousarray(thin_product(strip, across))
        row = lengths if scores.size % len(joined) else joined
        lines = scores.reshape(-1, len(row))
        lines += row
        yield rows, strip, scores


def _labels(found: Band, clusters: int) -> Tile:
    # Another process may have sent the graph, so these could be anything.
    return as_dense(found[:])[:, 0].astype(np.intp).clip(0, clusters - 1)


@dataclass(frozen=True)
class _AgainstCentres(RowPass, ABC):
    """From X, a shift and the centres."""

    operand_counts = (3,)

    def _operand_shapes(self, X: Shape, _: Shape, centres: Shape) -> list[Shape]:
        return [X, (1, X[1]), (centres[0], X[1])]

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * entries(operands[0]) * operands[2].shape[0]

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(1.5, 10 + operands[2].shape[0])


@dataclass(frozen=True)
class ClusterSums(_AgainstCentres, RowSum):
    """For each centre, the sum of the rows that seem nearest to it, and then their number."""

    name = "cluster_sums"

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [*self._operand_shapes(*operands), (operands[2][0], operands[0][1] + 1)]

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (shift,), centres = small
        sums, labels = SumsByLabel(np.zeros(centres.shape)), np.empty(len(bands[0]), np.intp)
        for rows, strip, scores in _scores(bands[0].minus(shift), centres):
            sums.add(strip, scores.argmin(axis=1, out=labels[rows]))
        total += np.column_stack([sums.total, np.bincount(labels, minlength=len(centres))])


@dataclass(frozen=True)
class Distances(_AgainstCentres, RowMap):
    """The squared distances, rounded down so that a row far out has none to itself."""

    name = "distances"

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [*self._operand_shapes(*operands), (operands[0][0], operands[2][0])]

    def apply(self, bands: Sequence[Band], small: Sequence[Tile]) -> Tile:
        (shift,), centres = small
        found = np.empty((len(bands[0]), len(centres)))
        for rows, strip, scores in _scores(bands[0].minus(shift), centres):
            lengths = (1 - 8 * np.finfo(float).eps) * squared_lengths(strip, 1)
            found[rows] = scores + lengths.repeat(len(centres)).reshape(scores.shape)
        return np.maximum(found, 0, out=found)


@dataclass(frozen=True)
class NearestCentres(_AgainstCentres, RowMap):
    """Each row's nearest centre and its squared distance, accurate however far out the row is. Of
    centres that differ only by rounding, it takes the first."""

    name = "nearest_centres"

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [*self._operand_shapes(*operands), (operands[0][0], 2)]

    def apply(self, bands: Sequence[Band], small: Sequence[Tile]) -> Tile:
        (X,), ((shift,), centres) = bands, small
        labels, is_tied = np.empty(len(X), np.intp), np.empty(len(X), bool)
        distances, sizes = np.empty((2, len(X)))
        centre_lengths, placed = squared_lengths(centres, 1), centres + shift
        for rows, strip, scores in _scores(X.minus(shift), centres):
            lengths, every = squared_lengths(strip, 1), np.arange(len(scores))
            best, first = locate_extremes(np.minimum, scores.T)
            labels[rows], scores[every, first] = first, np.inf
            distances[rows], sizes[rows] = lengths + best, lengths + centre_lengths[first]
            gaps = reduce_columns(np.minimum, scores.T, scores.dtype) - best
            is_tied[rows] = gaps <= SCORE_ROUNDING * sizes[rows]
        is_doubtful = is_tied | (distances < MIN_DISTANCE_SHARE * sizes)
        for rows, strip in X.strips(2 * X.columns + len(centres), np.flatnonzero(is_doubtful)):
            strip = as_dense(strip)
            if (ties := is_tied[rows]).any():
                labels[np.asarray(rows)[ties]] = _nearest_by_subtracting(
                    strip[ties] - shift, centres
                )
            distances[rows] = squared_lengths(strip - placed[labels[rows]], 1)
        return np.column_stack([labels, distances])

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(1.5, 40 + 1.5 * operands[2].shape[0])


def _nearest_by_subtracting(rows: Tile, centres: Tile) -> Tile:
    from scipy.spatial.distance import cdist

    nearest, places = np.unique_inverse(cdist(rows, centres, "sqeuclidean").argmin(axis=1))
    rounding = SUM_ROUNDING**2 * squared_lengths(centres[nearest], 1)[:, None]
    firsts: Tile = (cdist(centres[nearest], centres, "sqeuclidean") <= rounding).argmax(axis=1)
    return firsts[places]


@dataclass(frozen=True)
class ResidualSums(RowSum):
    """For each cluster, the sum of its rows less its centre. The operands are X, what
    `NearestCentres` has found, a shift, the centres, and whether to do anything."""

    name = "residual_sums"
    tall = 2
    operand_counts = (5,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        (rows, columns), clusters = operands[0], operands[3][0]
        return (
            operands[0],
            (rows, 2),
            (1, columns),
            (clusters, columns),
            (1, 1),
            (clusters, columns),
        )

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (X, found), ((shift,), centres, is_needed) = bands, small
        if not is_needed.item():
            return
        labels, sums = _labels(found, len(centres)), SumsByLabel(np.zeros_like(total))
        for rows, strip in X.minus(shift).strips(X.columns):
            if is_sparse(strip):
                sums.add(strip, labels[rows])
                sums.total -= np.bincount(labels[rows], minlength=len(total))[:, None] * centres
            else:
                sums.add(strip - centres[labels[rows]], labels[rows])
        total += sums.total

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        """It is seldom needed."""
        return RowWork(0, 1)


@dataclass(frozen=True)
class RowsAt(RowSum):
    """From X, a shift and some positions: those rows, and zeros for a position of -1."""

    name = "rows_at"
    operand_counts = (3,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        columns, count = operands[0][1], operands[2][1]
        return operands[0], (1, columns), (1, count), (count, columns)

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (X,), ((shift,), (positions,)) = bands, small
        if (is_here := (positions >= X.start) & (positions < X.start + len(X))).any():
            total[is_here] = as_dense(X[positions[is_here].astype(np.intp) - X.start]) - shift

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(0, 0)


@dataclass(frozen=True)
class DrawRows(RowSum):
    """From a column of weights and some numbers below their sum: the rows at which the running sum
    passes those numbers, and in a second row the sum."""

    name = "draw_rows"
    operand_counts = (2,)

    @property
    def merge(self) -> None:
        return None

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return (operands[0][0], 1), (1, operands[1][1]), (2, operands[1][1])

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (weights,), (positions, earlier) = bands, total
        sums, left = as_dense(weights[:])[:, 0].cumsum(), small[0][0] - earlier
        if sums[-1] > 0:
            # A number that rounding puts past the end takes the last row with a weight.
            rows = np.minimum(sums.searchsorted(left, "right"), sums.searchsorted(sums[-1]))
            positions[left >= 0] = weights.start + rows[left >= 0]
        earlier += sums[-1]

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(0, 3)


@dataclass(frozen=True)
class ClusterExtents(RowSum):
    """From what `NearestCentres` has found: the clusters' sizes, their largest squared distances,
    and the first rows that have those."""

    clusters: int
    name = "cluster_extents"

    @property
    def merge(self) -> None:
        return None

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return (operands[0][0], 2), (3, max(self.clusters, 1))

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (found,), (sizes, reach, farthest) = bands, total
        labels, distances = _labels(found, len(sizes)), as_dense(found[:])[:, 1]
        sizes += np.bincount(labels, minlength=len(sizes))
        rows = np.flatnonzero(distances > reach[labels])
        rows = rows[np.argsort(-distances[rows], kind="stable")]
        clusters, firsts = np.unique(labels[rows], return_index=True)
        reach[clusters], farthest[clusters] = distances[rows[firsts]], found.start + rows[firsts]

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(0, 12)


@dataclass(frozen=True)
class Refills(Shaped, Banded):
    """From `ClusterExtents` and the centres' squared lengths: the row that each empty cluster moves
    to, or -1. Each is the farthest of another cluster, taken farthest first."""

    name = "refills"
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        clusters = operands[0][1]
        return (3, clusters), (1, clusters), (1, clusters)

    def apply(self, *arrays: Tile) -> Tile:
        (sizes, reach, farthest), (lengths,) = arrays
        reach = np.where(reach > SUM_ROUNDING**2 * lengths, reach, 0)
        givers = np.flatnonzero((reach > 0) & (reach >= FAR_SHARE * reach.max()) & (sizes > 1))
        takers = np.flatnonzero(sizes == 0)[: len(givers)]
        sources = np.full((1, len(sizes)), -1.0)
        sources[0, takers] = farthest[givers[np.argsort(-reach[givers], kind="stable")]][
            : len(takers)
        ]
        return sources
