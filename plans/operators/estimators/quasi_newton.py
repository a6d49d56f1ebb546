"""A try at logistic regression by L-BFGS, for data whose Hessian costs many passes.

A short move proves nothing here, since the method may never have seen a flat direction. So its
answer counts only if the penalty alone, as the least curvature, bounds the error. It gives up once
that bound falls too slowly, and Newton's method then starts afresh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Sized
from cumulon.plans.operators.estimators.logistic_pass import first_weight, logistic_state
from cumulon.plans.operators.estimators.logistic_step import LogisticStep
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gram_factors import squared_rounding
from cumulon.plans.operators.row_passes import Shaped
from cumulon.tiles.grid import Shape, Tile

GRACE_STEPS = 6
"""The first steps are slow on any data."""


@dataclass(frozen=True)
class QuasiNewtonStep(LogisticStep):
    name = "lbfgs_step"

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 4 * result.shape[0] * result.shape[1]

    def _judge(self, state: Any, sums: Any, objective: float) -> bool:
        move, fall = state.move, state.descent - sums.descent
        if (is_accepted := super()._judge(state, sums, objective)) and move @ fall > 0:
            state.moves = np.vstack([move, state.moves[:-1]])
            state.falls = np.vstack([fall, state.falls[:-1]])
        return is_accepted

    def _go_on(self, state: Any, sums: Any) -> None:
        if not state.passes:
            weight = first_weight(state, sums)
            state.means = self.fit_intercept * sums.sums / weight
            variances = sums.squares / weight - state.means**2
            rounding = squared_rounding(variances, state.shift + state.means, 1, self.epsilon)
            state.variances = np.where(variances > rounding, variances, 0)
        # Bounds the error in the log-odds of a row of typical length.
        centred = (sums.descent[:-1] - state.means * sums.descent[-1])[state.variances > 0]
        error = np.linalg.norm(centred) * np.sqrt(state.variances.sum()) / self.penalty
        state.converged = state.converged and error <= self.tol
        state.first_error = state.first_error or max(error, 1)
        due = (state.n_iter - GRACE_STEPS) / max(self.max_iter - GRACE_STEPS, 1)
        is_late = due > 0 and not error <= state.first_error * (self.tol / state.first_error) ** due
        state.descent, state.move = sums.descent, self._direction(state, sums)
        state.slope, state.is_trial, state.is_whole = -(sums.descent @ state.move), True, True
        state.is_done = is_late or not state.slope <= 0

    def _direction(self, state: Any, sums: Any) -> Tile:
        """The two-loop recursion, around the Hessian that uncorrelated columns would have."""
        pairs = [(s, y, s @ y) for s, y in zip(state.moves, state.falls, strict=True) if s.any()]
        rest, shares = sums.descent.copy(), []
        for move, fall, bend in pairs:
            shares.append(move @ rest / bend)
            rest -= shares[-1] * fall
        weights = (rest[:-1] - state.means * rest[-1]) * (state.variances > 0)
        weights /= sums.curvature * state.variances + self.penalty
        direction = np.append(weights, rest[-1] / sums.curvature - state.means @ weights)
        for (move, fall, bend), share in zip(pairs[::-1], shares[::-1], strict=True):
            direction += (share - fall @ direction / bend) * move
        return direction


@dataclass(frozen=True)
class SkipIfSolved(Shaped, Banded):
    """From the first state of Newton's method and the last of L-BFGS: the former, or one that is
    done and has the latter's answer."""

    name = "skip_if_solved"
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        newton, tried = (logistic_state(operands[0][1] - 1, each).shape for each in (True, False))
        return newton, tried, newton

    def apply(self, *arrays: Tile) -> Tile:
        features = arrays[0].shape[1] - 1
        if not (tried := logistic_state(features, False).unpack(arrays[1])).converged:
            return arrays[0]
        answer = {name: getattr(tried, name) for name in ("point", "intercept", "n_iter")}
        return logistic_state(features).pack(is_done=True, converged=True, **answer)
