"""Factorises a Gram matrix X.T @ X without the loss that squaring X brings.

A Gram matrix holds each entry to a rounding of its own two columns' sizes, so units cost nothing.
What it cannot hold is a *weak* column: one that the others almost explain. So the work has two
steps. A `Split` finds, for each weak column, the combination t of columns that is its unexplained
part. The program then computes X.T @ (X @ t) from X itself, and a `Finish` completes the factor
with that. Where the Gram matrix is good enough alone, the first step has the whole answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from cumulon.plans.ir.expression import Sized
from cumulon.plans.operators.factorizations import Banded, leading_signs, pack_svd, require_finite
from cumulon.tiles.grid import Tile

WEAK_SHARE = 1e-7
"""A column is weak if less than this share of its squared length is unexplained. Dividing by so
small a residual would leave fewer than nine digits."""
ROUNDING = 16 * float(np.finfo(float).eps)
MAX_UNIT_RATIO = 1e4
"""Columns whose lengths differ by more get the slower SVD that keeps small singular values."""
SAFE_AMPLIFICATION, REFINEMENTS = 1e6, 3
"""A solution whose system magnifies rounding by more is corrected by its residual."""


class Kind(IntEnum):
    """The kind of a column in a split. The columns are sorted by it."""

    SOLVED = 0
    STRONG = 1
    WEAK = 2
    ZERO = 3


def squared_rounding(squares: Any, centre: Any, rows: Any, epsilon: float) -> Any:
    """The squared error of each centred column, from having been stored with that precision. It
    takes arrays or lazy matrices."""
    return epsilon**2 * (squares + rows * centre**2)


def weak_combinations(split: Tile) -> Tile:
    """The combinations whose products a `Finish` needs, and zeros in place of the others."""
    return np.where(split[-1] == Kind.WEAK, split[:-2], 0)


@dataclass(frozen=True)
class SplitForSolving(Banded):
    """From the Gram matrix and each column's squared rounding error: a square matrix of
    combinations, a row with the columns' order, and a row of kinds."""

    penalty: float
    name = "split_gram"
    operand_counts = (2,)
    copies = 6

    def apply(self, *arrays: Tile) -> Tile:
        gram, (rounding,) = arrays
        if self.penalty:
            varies = gram.diagonal() > rounding
            split = _split(gram + self.penalty * np.eye(len(gram)), varies)
            if Kind.WEAK not in split[-1]:
                split[-1] = Kind.SOLVED
                return split
        return _split(gram, gram.diagonal() > rounding)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * result.shape[1] ** 3 / 3


@dataclass(frozen=True)
class SplitForAxes(Banded):
    """As `SplitForSolving`; or the eigenvectors and singular values, if the leading `rank` are
    well above rounding."""

    rank: int
    name = "split_gram"
    copies = 7

    def apply(self, *arrays: Tile) -> Tile:
        (gram,) = arrays
        squares, vectors = np.linalg.eigh(gram)
        if squares[::-1][: self.rank].min() <= WEAK_SHARE * squares[-1]:
            return _split(gram, gram.diagonal() > 0)
        values = np.sqrt(np.maximum(squares[::-1], 0))
        return np.vstack([vectors.T[::-1], values, np.full(len(gram), Kind.SOLVED)])

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 9 * result.shape[1] ** 3


@dataclass(frozen=True)
class FinishInverse(Banded):
    """F, such that F @ F.T inverts X.T @ X + penalty on the span of X's rows. The operands are a
    split, the weak combinations' products, and the columns' squared lengths and rounding errors."""

    penalty: float
    name = "inverse_root"
    operand_counts = (4,)
    copies = 4

    def apply(self, *arrays: Tile) -> Tile:
        from scipy import linalg

        split, products, (squares,), (rounding,) = arrays
        if not np.isin(split[-1], (Kind.STRONG, Kind.WEAK)).any() or (
            not self.penalty and Kind.WEAK not in split[-1]
        ):
            return split[:-2]
        factor = _completed(split, products, squares, rounding)
        span, reduced = _row_span(factor)
        rank = len(reduced)
        stacked = np.vstack([reduced, np.sqrt(self.penalty) * np.eye(rank)])
        root = np.zeros_like(products)
        root[factor.order, :rank] = linalg.solve_triangular(
            np.linalg.qr(stacked, "r"), span.T, trans="T"
        ).T
        return root


@dataclass(frozen=True)
class FinishAxes(Banded):
    """X's right singular vectors as rows, and then a row of singular values. The operands are a
    split, the weak combinations' products, and the columns' squared lengths."""

    name = "gram_svd"
    operand_counts = (3,)
    copies = 5

    def apply(self, *arrays: Tile) -> Tile:
        split, products, (squares,) = arrays
        if Kind.SOLVED in split[-1]:
            vh, values = split[:-2], split[-2]
        else:
            factor = _completed(split, products, squares, np.zeros_like(squares))
            r = np.zeros_like(products)
            r[: len(factor.r), factor.order] = factor.r * factor.lengths
            _, values, vh = _graded_svd(r)
        return np.vstack([vh * leading_signs(vh)[:, None], values])


@dataclass(frozen=True)
class GradedSvd(Banded):
    """As `Svd`, and keeps the small singular values of columns whose units differ."""

    name = "svd"
    copies = 9

    def apply(self, *arrays: Tile) -> Tile:
        require_finite(arrays[0], "SVD")
        return pack_svd(*_graded_svd(arrays[0]))

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 21 * result.shape[1] ** 3


class _Factor(NamedTuple):
    """X[:, order] / lengths = Q @ r, where r is upper triangular and as high as X's rank."""

    r: Tile
    order: Tile
    lengths: Tile
    noise: Tile
    """For each column, the length of an unexplained part that would count as rounding."""


def _pivoted_cholesky(matrix: Tile, min_pivot: float) -> tuple[Tile, Tile]:
    """The factor's rows as far as pivots exceed `min_pivot`, and the order of its columns."""
    from scipy.linalg import lapack

    # LAPACK would take the first pivot however small.
    if matrix.diagonal().max(initial=0) <= min_pivot:
        return np.zeros((0, len(matrix))), np.arange(len(matrix))
    r, order, rank, _ = lapack.dpstrf(matrix, min_pivot)
    return np.triu(r[:rank]), order - 1


def _triangular_inverse(r: Tile) -> Tile:
    from scipy.linalg import lapack

    return np.triu(lapack.dtrtri(r)[0]) if r.size else r


def _split(gram: Tile, varies: Tile) -> Tile:
    """The strong combinations of X's columns are orthonormal. Each weak one is a unit column less
    what the strong ones explain of it."""
    kept = np.flatnonzero(varies)
    lengths = np.sqrt(gram.diagonal()[kept])
    r, order = _pivoted_cholesky(gram[np.ix_(kept, kept)] / lengths / lengths[:, None], WEAK_SHARE)
    strong, combinations = len(r), np.eye(len(kept))
    combinations[:strong, :strong] = inverse = _triangular_inverse(r[:, :strong])
    combinations[:strong, strong:] = -inverse @ r[:, strong:]
    split = np.zeros((len(gram) + 2, len(gram)))
    split[kept[order], : len(kept)] = combinations / lengths[order, None]
    split[-2, : len(kept)] = kept[order]
    counts = strong, len(kept) - strong, len(gram) - len(kept)
    split[-1] = np.repeat([Kind.STRONG, Kind.WEAK, Kind.ZERO], counts)
    return split


def _completed(split: Tile, products: Tile, squares: Tile, rounding: Tile) -> _Factor:
    strong, kept = (int((split[-1] <= kind).sum()) for kind in (Kind.STRONG, Kind.WEAK))
    order = split[-2, :kept].astype(int)
    lengths = np.sqrt(squares[order])
    combinations = split[order, :kept] * lengths[:, None]
    inverse, weak = combinations[:strong, :strong], combinations[:, strong:]
    images = products[order, strong:kept] / lengths[:, None]
    missed, residuals = inverse.T @ images[:strong], weak.T @ images

    # A residual is real if it exceeds the rounding of X @ t, of X.T @ that, and of the data itself.
    error = ROUNDING * abs(weak).sum(axis=0)
    in_data = (rounding[order] / squares[order]) @ weak**2
    noise = np.sqrt(error * (error + np.sqrt(abs(residuals.diagonal()))) + in_data)
    residuals = (residuals + residuals.T) / 2 - missed.T @ missed
    tail, pivots = _pivoted_cholesky(residuals / noise / noise[:, None], 1)

    head = _triangular_inverse(inverse)
    beside = (missed - head @ weak[:strong])[:, pivots]
    r = np.block([[head, beside], [np.zeros((len(tail), strong)), tail * noise[pivots]]])
    places = np.r_[:strong, strong + pivots]
    return _Factor(r, order[places], lengths[places], np.r_[np.zeros(strong), noise[pivots]])


def _row_span(factor: _Factor) -> tuple[Tile, Tile]:
    """An orthonormal basis of X's rows in X's own units, and the factor of X @ basis."""
    from scipy import linalg

    r, _, lengths, noise = factor
    rank = len(r)
    if rank == len(lengths):
        return np.eye(rank), r * lengths
    inverse = _triangular_inverse(r[:, :rank])
    mixtures = inverse @ r[:, rank:]
    # In a long column, even rounding would outweigh a short column and take its coefficient.
    # So drop what may be rounding, unless a column's mixture would then no longer make it up.
    is_doubtful = abs(mixtures) <= np.outer(np.linalg.norm(inverse, axis=1), noise[rank:])
    is_harmless = np.linalg.norm(r[:, :rank] @ (mixtures * is_doubtful), axis=0) <= noise[rank:]
    mixtures[(is_doubtful & is_harmless) | (abs(mixtures) <= ROUNDING)] = 0
    rows = np.vstack([np.eye(rank), mixtures.T]) * lengths[:, None]
    # With sorted rows and pivoted columns, a QR keeps each row to its own rounding.
    by_size = np.argsort(-abs(rows).max(axis=1), kind="stable")
    q, triangle, pivots = linalg.qr(rows[by_size], mode="economic", pivoting=True)
    return q[np.argsort(by_size)], r[:, pivots] @ triangle.T


def _graded_svd(square: Tile) -> tuple[Tile, Tile, Tile]:
    from scipy.linalg import lapack

    sizes = abs(square).max(axis=0)
    if sizes.max() <= MAX_UNIT_RATIO * sizes[sizes > 0].min(initial=np.inf):
        return np.linalg.svd(square)
    # Jacobi's method (Drmač and Veselić), set for scaled rows and columns.
    values, u, v, work, _, failure = lapack.dgejsv(square, joba=2, jobp=0)
    if failure:
        raise np.linalg.LinAlgError("SVD did not converge")
    return u, values * (work[0] / work[1]), v.T
