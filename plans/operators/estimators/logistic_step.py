"""Newton's method for logistic regression, between two passes over the data.

A step judges the move that the pass has tried, and solves for the next. If it lacks something, it
asks for another pass at the same point. A sampled Hessian changes only how fast the iterations
converge, since the gradient is always exact. At the first sign that it is poor, all rows are used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Sized
from cumulon.plans.operators.estimators import moments
from cumulon.plans.operators.estimators.logistic_pass import (
    LONGER_STEPS,
    Wanted,
    first_weight,
    packings,
)
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gram_factors import (
    FinishInverse,
    Kind,
    SplitForSolving,
    squared_rounding,
    weak_combinations,
)
from cumulon.plans.operators.row_passes import Shaped
from cumulon.tiles.grid import Shape, Tile

MAX_PASSES_PER_STEP = 5
"""One tries the move. Others may be for a Hessian, all its rows, a shift, and weak columns."""
MAX_SAMPLE_ERROR = 0.5
"""In the squared length of any column, relative to the true one."""
MAX_FAR_RATIO, MAX_NEAR_RATIO = 0.6, 0.1
"""Of a step's predicted gain to the last one's. A slower fall is blamed on the sample."""
SUFFICIENT_DECREASE = 1e-4
LONG_CHANGE = 0.2
"""A move that changes a typical margin by less is about as long as it should be."""
SHORT_CHANGE = 0.005
"""After a move that changes a typical margin by less, a new sample would gain little."""
LAST_CHANGE = 0.2
"""Of the tolerance. A move that changes a typical margin by less is probably the last."""


@dataclass(frozen=True)
class StartLogistic(Shaped, Banded):
    """The first state, from some rows of X and a row with the positive class's share of the
    weight, and perhaps the mean weight."""

    fit_intercept: bool
    hessian_share: float
    name = "start_logistic"
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        means = 1, min(operands[1][1], 2)
        return operands[0], means, packings(operands[0][1], self.hessian_share)[0].shape

    def apply(self, *arrays: Tile) -> Tile:
        sample, share = arrays[0], arrays[1][0, 0] if self.fit_intercept else 0.5
        curvature = share * (1 - share) * arrays[1][0, 1:].prod()
        return packings(sample.shape[1], self.hessian_share)[0].pack(
            point=np.append(np.zeros(sample.shape[1]), np.log(share / (1 - share))),
            shift=moments.usual_shift(sample) if self.fit_intercept else 0,
            sure_curvature=curvature / self.hessian_share if 0 < self.hessian_share < 1 else 0,
            decrement=np.inf,
        )


@dataclass(frozen=True)
class LogisticStep(Shaped, Banded):
    """The next state, from the last one and its pass."""

    penalty: float
    fit_intercept: bool
    tol: float
    max_iter: int
    rows: int
    hessian_share: float
    """Of the rows, what a sample should have."""
    epsilon: float
    """Of the dtype that X was stored in."""
    name = "logistic_step"
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        state, sums = packings(operands[0][1] - 1, self.hessian_share)
        return state.shape, sums.shape, state.shape

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 2 * result.shape[1] ** 3 / 3

    def apply(self, *arrays: Tile) -> Tile:
        packing, summed = packings(arrays[0].shape[1] - 1, self.hessian_share)
        state, sums = packing.unpack(arrays[0]), summed.unpack(arrays[1])
        if state.is_done:
            return arrays[0]
        if not state.passes:
            moments.require_finite_squares(sums.squares)
            moments.require_no_underflow(sums.magnitudes, self.penalty)
        if state.wanted == Wanted.CHANGES:
            state.converged, state.wanted = self._is_last(state, sums), Wanted.HESSIAN
            if state.converged:
                state.point, state.n_iter = state.point + state.move, state.n_iter + 1
        else:
            self._advance(state, sums)
        state.is_done = state.is_done or state.converged or state.n_iter >= self.max_iter
        state.passes += 1
        state.intercept = state.point[-1] - state.shift @ state.point[:-1]
        return packing.pack(**vars(state))

    def _is_last(self, state: Any, sums: Any) -> bool:
        growth = self.penalty * (state.move[:-1] @ state.move[:-1])
        return bool(
            state.is_whole and not sums.unsettled and growth <= self.tol**2 * state.objective
        )

    def _advance(self, state: Any, sums: Any) -> None:
        weights = (state.point + state.move)[:-1]
        sums.descent[:-1] -= self.penalty * weights
        sums.descent[-1] *= self.fit_intercept
        objective = sums.loss + self.penalty * (weights @ weights) / 2
        if not state.is_trial or self._judge(state, sums, objective):
            state.objective = objective
            self._go_on(state, sums)

    def _go_on(self, state: Any, sums: Any) -> None:
        """From a point that has been accepted."""
        if not state.converged and self._factorise(state, sums):
            self._propose(state, sums)

    def _judge(self, state: Any, sums: Any, objective: float) -> bool:
        """Takes the move, or else shortens it."""
        move, gain = state.move, state.objective - objective
        slope, growth = -(sums.descent @ move), self.penalty * (move[:-1] @ move[:-1])
        state.n_iter += 1
        if sums.unsafe and not (slope <= 0 or gain >= -SUFFICIENT_DECREASE * state.slope):
            # The tangents at both ends meet near the minimum, however far the move has overshot.
            meeting, largest = (slope + gain) / (slope - state.slope), np.sqrt(sums.changes)
            # The curvature grows at most e-fold with each unit of margin, so this length helps.
            length = np.fmin(np.fmax(meeting, np.log1p(largest) / largest), 0.5)
            state.move, state.slope = length * move, length * state.slope
            state.is_whole = state.sure_curvature = state.looks_further = 0
            state.wanted = Wanted.HESSIAN
            return False
        state.converged = self._is_last(state, sums)
        if state.looks_further and slope < 0:
            slopes = sums.slopes + self.penalty * (state.point[:-1] @ move[:-1])
            slopes = np.maximum.accumulate([slope, *(slopes + LONGER_STEPS * growth)])
            best = np.interp(0, slopes, [1, *LONGER_STEPS])
            # The next Newton step goes part of that way by itself.
            state.extension = np.fmax(best - 1 + slope / (sums.bend + growth), 0) * move
        state.point, state.move = state.point + move, np.zeros_like(move)
        state.is_trial = state.was_shifted = state.looks_further = False
        return True

    def _factorise(self, state: Any, sums: Any) -> bool:
        """Finds the inverse root of the Hessian about the weighted means, where the intercept drops
        out of it. False if the state now asks for another pass."""
        wanted, state.wanted, products = state.wanted, Wanted.HESSIAN, None
        if wanted == Wanted.GRADIENT:
            return not sums.unsafe
        if wanted == Wanted.WEAK_PRODUCTS:
            products = moments.centred_products(sums.products[:, :-1], state.means)
        elif not self._take_hessian(state, sums):
            return False
        squares = state.gram.diagonal()[None]
        rounding = squared_rounding(
            squares, state.shift + state.means, sums.curvature, self.epsilon
        )
        split = SplitForSolving(self.penalty).apply(state.gram, rounding)
        varying = np.count_nonzero(squares > rounding)
        if state.sure_curvature and (Kind.WEAK in split[-1] or varying < state.varying):
            state.sure_curvature = 0
            return False
        state.varying = varying
        if products is None:
            products = weak_combinations(split)
            if products.any():
                state.wanted = Wanted.WEAK_PRODUCTS
                state.combinations = moments.with_centring(products, state.means)
                return False
        state.root = FinishInverse(self.penalty).apply(split, products, squares, rounding)
        return True

    def _take_hessian(self, state: Any, sums: Any) -> bool:
        """Whether the pass's Hessian will do."""
        state.total = sums.products[-1, -1]
        found, expected = state.total, sums.curvature
        if not state.passes:
            # All rows start with one curvature, so a sample that misses a rare feature shows.
            found = sums.products.diagonal()
            expected = np.append(sums.squares / first_weight(state, sums), 1) * sums.curvature
        if state.sure_curvature and np.any(abs(found - expected) > MAX_SAMPLE_ERROR * expected):
            state.sure_curvature = 0
            return False
        if not self.fit_intercept:
            state.gram = sums.products[:-1, :-1]
            return True
        state.gram, state.means, far = moments.centred_gram(sums.products)
        if state.was_shifted or ((shift := state.shift + far) == state.shift).all():
            return True
        state.point[-1] += (shift - state.shift) @ state.point[:-1]
        state.shift, state.was_shifted, state.extension = shift, True, 0
        return False

    def _propose(self, state: Any, sums: Any) -> None:
        descent, root = sums.descent, state.root
        weights = root @ (root.T @ (descent[:-1] - state.means * descent[-1]))
        newton = np.append(weights, descent[-1] / (state.total or np.inf) - state.means @ weights)
        decrement = descent @ newton
        is_slow = decrement > (MAX_FAR_RATIO if sums.unsafe else MAX_NEAR_RATIO) * state.decrement
        typical_change = np.sqrt(abs(decrement) / sums.curvature)
        state.is_trial = state.is_whole = True
        state.looks_further = typical_change > LONG_CHANGE
        if state.sure_curvature and is_slow:
            state.is_whole = state.sure_curvature = 0
        elif state.sure_curvature:
            state.sure_curvature = sums.curvature / (self.hessian_share * self.rows)
        if not is_slow and typical_change < min(LAST_CHANGE * self.tol, SHORT_CHANGE):
            state.wanted = Wanted.CHANGES
        elif not is_slow and typical_change < SHORT_CHANGE and self.hessian_share < 1:
            state.wanted = Wanted.GRADIENT
        state.move, state.extension = newton + state.extension, 0
        state.slope, state.decrement = -(descent @ state.move), decrement
