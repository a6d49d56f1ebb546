"""The products of Newton's method with many classes, each in one pass over narrow data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import Sized, entries, fill
from cumulon.plans.operators.row_passes import RowSum, RowWork
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.bands import (
    Band,
    add_gram,
    add_gram_times,
    scaled_rows,
    thin_product,
    transposed_thin_product,
)
from cumulon.tiles.sparse import as_dense, is_sparse


@dataclass(frozen=True)
class WeightedGram(RowSum):
    """Of X, a column of weights and a centre: `A.T @ (weights * A)`, where A is X less the centre.
    With a fourth operand V, it is that times V, and A @ V comes first."""

    name = "weighted_gram"
    tall = 2
    operand_counts = (3, 4)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        rows, features = operands[0]
        right = [(features, shape[1]) for shape in operands[3:]]
        return operands[0], (rows, 1), (1, features), *right, *(right or [(features, features)])

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (X, weights), ((centre,), *right) = bands, small
        # A sparse band stays sparse: its centre comes off afterwards, through a column of ones.
        shift = 0 * centre if is_sparse(X.pieces[0]) else centre
        rest, roots = centre - shift, np.sqrt(as_dense(weights[:]))
        used = np.flatnonzero(right[0].any(axis=0)) if right else np.arange(X.columns + 1)
        if not len(used):
            return
        V = np.vstack([right[0], -rest @ right[0]])[:, used] if right else None
        products = np.zeros((X.columns + 1, len(used)))
        for rows, strip in X.minus(shift).strips(len(used), min_rows=len(used)):
            scaled = scaled_rows(strip, roots[rows, 0]), roots[rows]
            if V is None:
                add_gram(products, *scaled)
            else:
                add_gram_times(products, *scaled, V)
        products = products[:-1] - np.outer(rest, products[-1])
        if right:
            total[:, used] += products
        else:
            total += products[:, :-1] - np.outer(products[:, -1], rest)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        X = operands[0]
        return entries(X) * result.shape[1] * (4 if operands[3:] else fill(X))

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(4 if operands[3:] else 10, 5)


@dataclass(frozen=True)
class SoftmaxHessianTimes(RowSum):
    """The Hessian of the log loss, times a move. It takes X; three matrices with a column for each
    class, which are the chances, the weighted chances, and the marks of each row's own class; and
    the move. The last row of the move and of the result is for the intercepts."""

    name = "softmax_hessian_times"
    tall = 4
    operand_counts = (5,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        (rows, features), classes = operands[0], operands[1][1]
        return operands[0], *[(rows, classes)] * 3, *[(features + 1, classes)] * 2

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (X, *by_class), (move,) = bands, small
        weights, ones = np.ascontiguousarray(move[:-1]), np.ones((move.shape[1], 1))
        for rows, strip in X.strips(4 * move.shape[1]):
            chances, masses, is_own = (as_dense(each[rows]) for each in by_class)
            change = thin_product(strip, weights) + move[-1]
            # A sample that is sure of its class would otherwise lose its tiny curvature.
            change -= (is_own * change) @ ones
            change -= (chances * change) @ ones
            change *= masses
            total[:-1] += transposed_thin_product(strip, change)
            total[-1] += np.ones(len(change)) @ change

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 4 * entries(operands[0]) * result.shape[1]

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(2, 8 * operands[1].shape[1])
