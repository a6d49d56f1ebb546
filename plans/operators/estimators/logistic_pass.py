"""All that an iteration of logistic regression needs from the data, in one pass.

The pass goes to the end of the state's `move`. It gives the objective and the gradient there, what
the move did to the margins, and the Hessian of all rows or of a sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Sized, entries, fill
from cumulon.plans.operators.estimators import moments
from cumulon.plans.operators.estimators.packing import Packing
from cumulon.plans.operators.row_passes import RowSum, RowWork
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.bands import (
    Band,
    add_gram,
    add_gram_times,
    scaled_rows,
    squared_lengths,
    thin_product,
)
from cumulon.tiles.sparse import as_dense

SAFE_CHANGE = 0.1
"""A Newton step that moves no margin by more is sure to help, even where rounding hides that."""
LONGER_STEPS = np.array([1.3, 1.7, 2.2, 3, 4])
"""Far from the optimum, Newton's steps are too short. So the slope is measured further on too."""
REMEMBERED_MOVES = 10
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Wanted(IntEnum):
    """What a pass is for. All but the last also give the gradient."""

    HESSIAN = 0
    WEAK_PRODUCTS = 1
    GRADIENT = 2
    CHANGES = 3


def logistic_state(features: int, has_hessian: bool = True) -> Packing:
    """A point has the weights, and then the intercept of X less `shift`."""
    point, square = (features + 1,), (features, features)
    newton: dict[str, tuple[int, ...]] = {
        "varying": (),
        "total": (),
        "gram": square,
        "root": square,
        "combinations": (features + 1, features),
    }
    quasi_newton: dict[str, tuple[int, ...]] = {
        "first_error": (),
        "variances": (features,),
        "descent": point,
        "moves": (REMEMBERED_MOVES, *point),
        "falls": (REMEMBERED_MOVES, *point),
    }
    return Packing(
        is_done=(),
        converged=(),
        n_iter=(),
        intercept=(),
        point=point,
        move=point,
        shift=(features,),
        # For the next pass.
        passes=(),
        wanted=(),
        sure_curvature=(),
        looks_further=(),
        # For the next step.
        is_trial=(),
        is_whole=(),
        was_shifted=(),
        objective=(),
        slope=(),
        decrement=(),
        extension=point,
        means=(features,),
        **(newton if has_hessian else quasi_newton),
    )


def logistic_sums(features: int, has_hessian: bool = True) -> Packing:
    """Those about the move are its slopes, its `bend` or second derivative, the sum of the margins'
    squared changes, and how many of these are `unsafe` or above the tolerance."""
    return Packing(
        loss=(),
        curvature=(),
        descent=(features + 1,),
        slopes=LONGER_STEPS.shape,
        bend=(),
        changes=(),
        unsafe=(),
        unsettled=(),
        sums=(features,),
        squares=(features,),
        magnitudes=(features,),
        products=(has_hessian * (features + 1), features + 1),
    )


def packings(features: int, hessian_share: float) -> tuple[Packing, Packing]:
    return logistic_state(features, hessian_share > 0), logistic_sums(features, hessian_share > 0)


@dataclass(frozen=True)
class LogisticPass(RowSum):
    """From X, labels and a state: the `logistic_sums`. The labels are a column that marks the
    positive class, and perhaps one of weights."""

    tol: float
    hessian_share: float
    """The share of the rows that costs assume a Hessian to have; 0 if there is never one."""
    name = "logistic_pass"
    tall = 2
    operand_counts = (3,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        rows, features = operands[0]
        state, sums = packings(features, self.hessian_share)
        return operands[0], (rows, min(operands[1][1], 2)), state.shape, sums.shape

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        (X, y), (packed,) = bands, small
        packing, sums = packings(X.columns, self.hessian_share)
        if (state := packing.unpack(packed)).is_done:
            return
        X, labels = X.minus(state.shift), as_dense(y[:])
        signs, weights = 2 * labels[:, 0] - 1, labels[:, 1] if y.columns > 1 else None
        pulls = _weighted(signs, weights)
        both = np.column_stack([state.point + state.move, state.move])
        (margins, change), residuals = np.empty((2, len(X))), np.empty(len(X))
        descent, totals, squares = np.zeros((3, X.columns))
        thin, intercept, has_gradient = both[:-1], both[-1, 0], state.wanted != Wanted.CHANGES
        for rows, strip in X.strips(0):
            scores, change[rows] = thin_product(strip, thin).T
            margin = np.multiply(scores + intercept, signs[rows], out=margins[rows])
            if has_gradient:
                descent += np.divide(pulls[rows], 1 + np.exp(margin), out=residuals[rows]) @ strip
            if not state.passes:
                scaled = strip if weights is None else scaled_rows(strip, np.sqrt(weights[rows]))
                squares += squared_lengths(scaled, 0)
            if not (state.passes or self.hessian_share):
                totals += abs(pulls[rows]) @ strip
        if not state.passes:
            sums.add(total, sums=totals, squares=squares, magnitudes=moments.magnitudes(X, squares))
        # The margin of a row without weight need not settle.
        change = (signs if weights is None else np.sign(pulls)) * (change + both[-1, 1])
        sizes, limits = abs(change), self.tol * (1 + abs(margins - change))
        unsafe, unsettled = np.count_nonzero(sizes > SAFE_CHANGE), np.count_nonzero(sizes > limits)
        sums.add(total, unsafe=unsafe, unsettled=unsettled)
        if not has_gradient:
            return

        odds = np.exp(-abs(margins))
        curvatures = _weighted(odds / (1 + odds) ** 2, weights)
        sums.add(
            total,
            loss=_weighted(np.log1p(odds) - np.minimum(margins, 0), weights).sum(),
            curvature=curvatures.sum(),
            descent=np.append(descent, residuals.sum()),
            bend=curvatures @ change**2,
            changes=change @ change,
        )
        if state.looks_further:
            misses = (1 / (1 + np.exp(margins + (length - 1) * change)) for length in LONGER_STEPS)
            sums.add(total, slopes=[-(_weighted(miss, weights) @ change) for miss in misses])
        if self.hessian_share and state.wanted != Wanted.GRADIENT:
            _add_products(total[sums.places["products"]], X, curvatures, state)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        X = operands[0]
        return entries(X) * (6 + self.hessian_share * (X.shape[1] * fill(X) + 3))

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(0.5 + 4 * self.hessian_share, 50)


def _weighted(values: Tile, weights: Tile | None) -> Tile:
    return values if weights is None else values * weights


def first_weight(state: Any, sums: Any) -> float:
    """The rows' total weight, from the first pass, in which they all have one score."""
    return float(sums.curvature * (2 + 2 * np.cosh(state.point[-1])))


def _add_products(total: Tile, X: Band, curvatures: Tile, state: Any) -> None:
    """A row is sampled in proportion to its curvature, and always if that is `sure_curvature`."""
    chosen = None
    if state.sure_curvature:
        # These draws are spread evenly over rows of any period, and no tiling changes them.
        draws = np.arange(X.start, X.start + len(X)) * _GOLDEN_RATIO + state.passes * 2**0.5
        chosen = np.flatnonzero((draws - np.floor(draws)) * state.sure_curvature < curvatures)
    is_whole = state.wanted == Wanted.HESSIAN
    used = slice(None) if is_whole else np.flatnonzero(state.combinations.any(axis=0))
    products = np.zeros_like(total[:, used], order="C")
    for rows, strip in X.strips(X.columns, chosen, 2 * X.columns):
        roots = np.sqrt(np.maximum(curvatures[rows], state.sure_curvature))
        scaled = scaled_rows(strip, roots), roots[:, None]
        if is_whole:
            add_gram(products, *scaled)
        else:
            add_gram_times(products, *scaled, state.combinations[:, used])
    total[:, used] += products
