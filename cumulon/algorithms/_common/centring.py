"""Takes the offsets out of columns, without rounding and without filling a sparse matrix."""

import math
from typing import NamedTuple

import numpy as np

from cumulon.algorithms._common.guards import require_finite, require_no_underflow
from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix
from cumulon.language.sources import zeros
from cumulon.plans.operators.estimators.moments import MIN_MAGNITUDE
from cumulon.plans.operators.fitting import Shift

EPSILON = float(np.finfo(float).eps)


class Centred(NamedTuple):
    """X minus a row, in two steps. Only a column without zeros can have a mean far above its
    spread, so those columns are shifted first. Subtracting `rest` after a product then loses few
    digits."""

    shifted: Matrix
    """Sparse if X is."""
    shift: Matrix
    rest: Matrix | None

    @property
    def matrix(self) -> Matrix:
        return self.shifted if self.rest is None else self.shifted - self.rest

    @property
    def centre(self) -> Matrix:
        return self.shift if self.rest is None else self.shift + self.rest

    def times(self, scales: Matrix) -> Matrix:
        """`matrix * scales`, in a form that the compiler can keep sparse."""
        scaled = self.shifted * scales
        return scaled if self.rest is None else scaled - self.rest * scales

    def check_underflow(self, X: Matrix, penalty: float = math.inf) -> "Centred":
        """The same, but the run fails if the squares of all of X underflow. Without a
        penalty a tiny column matters as much as any other, so each one is checked."""
        if self.rest is not None:
            # Equal to `shifted`, which the compiler would store if it had a second use.
            X = apply_operator(Shift(), X.shape, X, +self.shift)
        magnitudes = abs(X).max(axis=0)
        if penalty >= MIN_MAGNITUDE:
            magnitudes = magnitudes.max()
        if self.rest is None:
            return self._replace(shift=require_no_underflow(self.shift, magnitudes, "X"))
        return self._replace(rest=require_no_underflow(self.rest, magnitudes, "X"))


def centre_on(X: Matrix, point: Matrix) -> Centred:
    shift = where(X.all(axis=0), point, 0)
    return Centred(apply_operator(Shift(), X.shape, X, shift), shift, point - shift)


def centre_on_mean(X: Matrix, name: str) -> Centred:
    """A constant column becomes exactly zero, and the mean's own rounding is taken out too."""
    from_first = centre_on(X, X[0])
    remainder = require_finite(from_first.shifted.mean(axis=0), name)
    moved = centre_on(X, from_first.shift + remainder)
    return moved._replace(rest=remainder - (moved.shift - from_first.shift))


def uncentred(X: Matrix) -> Centred:
    return Centred(X, zeros(X.shape[1]), None)
