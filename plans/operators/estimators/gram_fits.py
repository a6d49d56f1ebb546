"""Ridge regression and PCA as a loop of a pass over the data and a step on one node.

The first pass gives the means, the Gram matrix and all that the checks need, and is usually the
last. Otherwise the step asks for another: with a better shift, or for the products of some
combinations of columns, which `gram_factors.py` and the refinement of a solution need. The tall
operands are X and any targets, and count as one matrix with a column of ones at its end.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Sized, entries, fill
from cumulon.plans.operators.estimators import moments
from cumulon.plans.operators.estimators.packing import Packing
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gram_factors import (
    REFINEMENTS,
    SAFE_AMPLIFICATION,
    FinishAxes,
    FinishInverse,
    SplitForAxes,
    SplitForSolving,
    squared_rounding,
    weak_combinations,
)
from cumulon.plans.operators.row_passes import RowSum, RowWork, Shaped
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.bands import Band, add_gram, add_gram_times
from cumulon.tiles.sparse import as_dense


class Stage(IntEnum):
    """What the next pass is for. Each later number is another refinement."""

    GRAM = 0
    SHIFTED_GRAM = 1
    WEAK_COLUMNS = 2
    REFINEMENT = 3


MAX_PASSES = Stage.REFINEMENT + REFINEMENTS - 1
MIN_GRAM_ROWS = 2048
"""BLAS makes its own blocks for a Gram matrix, and each call has a cost."""


def fit_state(side: int) -> Packing:
    """For so many columns in all, without the ones."""
    square = side, side
    return Packing(
        is_done=(),
        stage=(),
        shift=(side,),
        centre=(side,),
        means=(side,),
        summary=(side,),
        scatter=(),
        answer=square,
        gram=square,
        root=square,
        combinations=(side + 1, side),
    )


@dataclass(frozen=True)
class StartGramFit(Shaped, Banded):
    """The first state, from some rows of each tall operand."""

    name = "start_fit"
    operand_counts = (1, 2)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [*operands, fit_state(sum(columns for _, columns in operands)).shape]

    def apply(self, *arrays: Tile) -> Tile:
        shift = np.concat([moments.usual_shift(sample) for sample in arrays])
        return fit_state(len(shift)).pack(shift=shift)


@dataclass(frozen=True)
class GramPass(RowSum):
    """From X and a state: the products that the state asks for, and a row of magnitudes."""

    name = "gram_pass"
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        tall = [(operands[0][0], columns) for _, columns in operands[: self.tall]]
        side = sum(columns for _, columns in tall)
        return [*tall, fit_state(side).shape, (side + 2, side + 1)]

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (X, *targets), (packed,) = bands, small
        state, columns = fit_state(len(total) - 2).unpack(packed), X.columns
        X = X.minus(state.shift[:columns])
        targets = [y.minus(state.shift[columns:]) for y in targets]

        def extra(rows: slice | Tile, height: int) -> Tile:
            return np.column_stack([*(as_dense(y[rows]) for y in targets), np.ones(height)])

        if state.stage <= Stage.SHIFTED_GRAM:
            gram = np.zeros_like(total[:-1])
            for rows, strip in X.strips(len(gram) - columns, min_rows=MIN_GRAM_ROWS):
                add_gram(gram, strip, extra(rows, strip.shape[0]))
            total[:-1] += gram
            total[-1, :columns] += moments.magnitudes(X, gram.diagonal()[:columns])
        else:
            used = np.flatnonzero(state.combinations.any(axis=0))
            right, products = state.combinations[:, used], np.zeros((len(total) - 1, len(used)))
            for rows, strip in X.strips(len(products) - columns + len(used)):
                add_gram_times(products, strip, extra(rows, strip.shape[0]), right)
            total[:-1, used] += products

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        X, extra = operands[0], result.shape[1] - operands[0].shape[1]
        return entries(X) * (X.shape[1] * fill(X) + 1 + 2 * extra) + X.shape[0] * extra**2

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(2, 10 * self.tall)


@dataclass(frozen=True)
class GramPassWithTargets(GramPass):
    """From X, the targets and a state."""

    tall = 2
    operand_counts = (3,)


@dataclass(frozen=True)
class GramStep(Shaped, Banded, ABC):
    """The next state, from the last one and its pass."""

    columns: int
    """Those of X."""
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        side = max(operands[0][1], self.columns)
        return fit_state(side).shape, (side + 2, side + 1), fit_state(side).shape

    def apply(self, *arrays: Tile) -> Tile:
        (packed, found), columns = arrays, self.columns
        packing = fit_state(packed.shape[1])
        state = packing.unpack(packed)
        if state.stage > Stage.SHIFTED_GRAM:
            products = moments.centred_products(found[:-1, :-1], state.means)
            self._advance(state, products[:columns])
            return packing.pack(**vars(state))
        moments.require_finite_squares(found[:columns, :columns])
        if not np.isfinite(found[:-1, [*range(columns), -1]]).all():
            raise ValueError("y holds NaN or infinity")
        state.gram = found[:-2, :-1]
        if self._centres:
            state.gram, state.means, far = moments.centred_gram(found[:-1])
            if state.stage == Stage.GRAM and far.any():
                return packing.pack(stage=Stage.SHIFTED_GRAM, shift=state.shift + far)
        moments.require_no_underflow(found[-1, :columns], self._penalty)
        state.centre = state.shift + state.means
        self._begin(state)
        return packing.pack(**vars(state))

    @property
    def _centres(self) -> bool:
        return True

    @property
    def _penalty(self) -> float:
        return np.inf

    @abstractmethod
    def _begin(self, state: Any) -> None:
        """Goes on from the Gram matrix."""

    @abstractmethod
    def _advance(self, state: Any, products: Tile) -> None:
        """Goes on from X's products with the combinations that were asked for."""

    def _ask(self, state: Any, stage: int, combinations: Tile) -> None:
        padded = np.zeros_like(state.gram)
        padded[: combinations.shape[0], : combinations.shape[1]] = combinations
        state.stage, state.combinations = stage, moments.with_centring(padded, state.means)


@dataclass(frozen=True)
class AxesStep(GramStep):
    """Its `answer` has the principal axes as rows, and its `summary` their singular values."""

    rank: int
    name = "pca_step"

    def _begin(self, state: Any) -> None:
        split = SplitForAxes(self.rank).apply(state.gram)
        if (weak := weak_combinations(split)).any():
            self._ask(state, Stage.WEAK_COLUMNS, weak)
        else:
            self._finish(state, split, weak)

    def _advance(self, state: Any, products: Tile) -> None:
        self._finish(state, SplitForAxes(self.rank).apply(state.gram), products)

    def _finish(self, state: Any, split: Tile, products: Tile) -> None:
        axes = FinishAxes().apply(split, products, state.gram.diagonal()[None])
        state.answer, state.summary, state.scatter = axes[:-1], axes[-1], state.gram.trace()
        state.is_done = True

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 9 * result.shape[1] ** 3


@dataclass(frozen=True)
class RidgeStep(GramStep):
    """Its `answer` has each target's coefficients as a row, and its `summary` the intercepts."""

    rows: int
    penalty: float
    fit_intercept: bool
    epsilon: float
    """Of the dtype that X was stored in."""
    name = "ridge_step"

    @property
    def _centres(self) -> bool:
        return self.fit_intercept

    @property
    def _penalty(self) -> float:
        return self.penalty

    def _begin(self, state: Any) -> None:
        self._solve(state, None)

    def _advance(self, state: Any, products: Tile) -> None:
        columns, targets = self.columns, len(state.gram) - self.columns
        if state.stage == Stage.WEAK_COLUMNS:
            self._solve(state, products[:, :columns])
        else:
            weights = state.answer[:targets, :columns].T
            self._move(state, products[:, :targets] - self.penalty * weights, state.stage + 1)

    def _solve(self, state: Any, products: Tile | None) -> None:
        columns = self.columns
        gram = state.gram[:columns, :columns]
        squares = gram.diagonal()[None]
        rounding = squared_rounding(squares, state.centre[:columns], self.rows, self.epsilon)
        split = SplitForSolving(self.penalty).apply(gram, rounding)
        if products is None:
            products = weak_combinations(split)
            if products.any():
                self._ask(state, Stage.WEAK_COLUMNS, products)
                return
        root = FinishInverse(self.penalty).apply(split, products, squares, rounding)
        state.root[:columns, :columns] = root
        is_safe = (squares @ root**2).sum() <= SAFE_AMPLIFICATION
        self._move(
            state, state.gram[:columns, columns:], MAX_PASSES if is_safe else Stage.REFINEMENT
        )

    def _move(self, state: Any, descent: Tile, stage: int) -> None:
        columns, targets = descent.shape
        root, weights = state.root[:columns, :columns], state.answer[:targets, :columns].T
        weights += root @ (root.T @ descent)
        state.summary[:targets] = state.centre[columns:] - state.centre[:columns] @ weights
        state.is_done = stage == MAX_PASSES
        self._ask(state, stage, np.vstack([-weights, np.eye(targets)]))

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * result.shape[1] ** 3 / 3
