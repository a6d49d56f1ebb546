"""The passes of k-means over the data. Centres are relative to a point among the rows."""

from abc import ABC, abstractmethod

from cumulon.algorithms._common.centring import EPSILON, centre_on
from cumulon.algorithms._common.guards import require_finite, require_no_underflow
from cumulon.algorithms._common.passes import call, sample_rows
from cumulon.language.building import apply_operator
from cumulon.language.functions import concat, where
from cumulon.language.linalg import qr
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, zeros
from cumulon.language.ufuncs import maximum, minimum
from cumulon.plans.operators.estimators import clusters as ops
from cumulon.plans.operators.estimators.clusters import SUM_ROUNDING
from cumulon.plans.operators.estimators.moments import SAMPLE_ROWS, ColumnMoments, UsualShift
from cumulon.plans.operators.fitting import PairDistances

MAX_NARROW_COLUMNS, MAX_NARROW_ELEMENTS = 4096, 2**21
"""Of the centres, which each task of a row pass takes whole."""
MAX_OFFSET_SPREADS = 16
"""A column that is no further from zero is not worth shifting in every pass."""
_PLACES = 1 / 6, 1 / 2, 5 / 6


class Rows(ABC):
    shape: tuple[int, ...]
    origin: Matrix
    sums: Matrix
    """Of each column, from the origin."""
    squares: Matrix
    """The sum of all rows' squared distances from the origin."""

    @abstractmethod
    def at(self, positions: Matrix) -> Matrix:
        """Those rows, and zeros for a position of -1."""

    @abstractmethod
    def distances(self, centres: Matrix) -> Matrix:
        """Each row's squared distance to each centre. It is rounded down, so that a row far out has
        none to itself."""

    @abstractmethod
    def cluster_sums(self, centres: Matrix) -> tuple[Matrix, Matrix]:
        """The sum of the rows that seem nearest to each centre, and a column with their number."""

    def guesses(self, centres: Matrix) -> Matrix:
        """Labels for the first call of `nearest`, if it has a use for them."""
        return zeros(self.shape[0])

    @abstractmethod
    def nearest(self, centres: Matrix, guesses: Matrix) -> tuple[Matrix, Matrix]:
        """Two columns, with each row's nearest centre and its squared distance; and the inertia.
        They are accurate far from the origin. Of equal centres, the first is the nearest."""

    @abstractmethod
    def residual_sums(self, found: Matrix, centres: Matrix, is_needed: Matrix) -> Matrix:
        """For each cluster in what `nearest` has found, the sum of its rows less its centre."""


def rows_of(X: Matrix, clusters: int) -> Rows:
    columns = X.shape[1]
    is_narrow = columns <= MAX_NARROW_COLUMNS and clusters * columns <= MAX_NARROW_ELEMENTS
    return _NarrowRows(X) if is_narrow else _WideRows(X.astype(float))


class _NarrowRows(Rows):
    """Each pass is one operator."""

    def __init__(self, X: Matrix) -> None:
        samples = (sample_rows(X, place, SAMPLE_ROWS // 3) for place in _PLACES)
        shift = call(UsualShift(MAX_OFFSET_SPREADS), *samples)[0]
        self.sums, squares, magnitudes = call(ColumnMoments(), X, shift)
        self.squares = require_finite(squares.sum(), "X")
        self.origin = require_no_underflow(shift, magnitudes.max(), "X")
        self.shape, self._X = X.shape, X

    def at(self, positions: Matrix) -> Matrix:
        return call(ops.RowsAt(), self._X, self.origin, positions)

    def distances(self, centres: Matrix) -> Matrix:
        return call(ops.Distances(), self._X, self.origin, centres)

    def cluster_sums(self, centres: Matrix) -> tuple[Matrix, Matrix]:
        packed = call(ops.ClusterSums(), self._X, self.origin, centres)
        return packed[:, :-1], packed[:, -1:]

    def nearest(self, centres: Matrix, guesses: Matrix) -> tuple[Matrix, Matrix]:
        found = call(ops.NearestCentres(), self._X, self.origin, centres)
        return found, found.sum(axis=0)[1]

    def residual_sums(self, found: Matrix, centres: Matrix, is_needed: Matrix) -> Matrix:
        return call(ops.ResidualSums(), self._X, found, self.origin, centres, is_needed)


class _WideRows(Rows):
    """Ordinary products, whose tasks share the columns. A sparse X costs only its entries."""

    def __init__(self, X: Matrix) -> None:
        # Unlike the mean, the median of three rows stays among the rest if one row is far out.
        a, b, c = (X[int(place * len(X))] for place in _PLACES)
        data = centre_on(X, maximum(minimum(a, b), minimum(maximum(a, b), c))).check_underflow(X)
        self.shape, self.origin, self._X, self._rows = X.shape, data.centre, X, data.matrix
        self.sums = self._rows.sum(axis=0)
        self.squares = require_finite((self._rows**2).sum(axis=0).sum(), "X")
        at_zeros = (1 - (X != 0).astype(float)) @ (data.centre - data.shift) ** 2
        self._lengths = where(X, (X - data.centre) ** 2, 0).sum(axis=1) + at_zeros

    def at(self, positions: Matrix) -> Matrix:
        return one_hot(positions, self.shape[0]) @ self._rows

    def distances(self, centres: Matrix) -> Matrix:
        return maximum((1 - 8 * EPSILON) * self._lengths[:, None] + self._scores(centres), 0)

    def cluster_sums(self, centres: Matrix) -> tuple[Matrix, Matrix]:
        members = one_hot(self.guesses(centres), len(centres))
        return members.T @ self._rows, members.sum(axis=0)[:, None]

    def guesses(self, centres: Matrix) -> Matrix:
        return self._scores(centres).argmin(axis=1).astype(float)

    def nearest(self, centres: Matrix, guesses: Matrix) -> tuple[Matrix, Matrix]:
        """Measures each row from the centre that is guessed."""
        clusters, columns = centres.shape
        # The factor keeps the centres' distances, and fits on one node however long they are.
        points = qr(centres.T, "r").T if columns > clusters else centres
        between = apply_operator(PairDistances(), (clusters, clusters), points)
        is_same = between <= SUM_ROUNDING**2 * (points**2).sum(axis=1)
        is_repeat = (is_same & (arange(clusters)[:, None] < arange(clusters))).any(axis=0)
        guessed = one_hot(guesses, clusters)
        excess = guessed @ between - 2 * ((self._rows - guessed @ centres) @ centres.T)
        labels = where(is_repeat, float("inf"), excess).argmin(axis=1)
        distances, inertia = self._errors(one_hot(labels, clusters), centres + self.origin)
        return concat([labels[:, None], distances[:, None]], axis=1), inertia

    def residual_sums(self, found: Matrix, centres: Matrix, is_needed: Matrix) -> Matrix:
        members = one_hot(found[:, 0], len(centres))
        return members.T @ (self._rows - members @ centres)

    def _scores(self, centres: Matrix) -> Matrix:
        """The squared distances, less each row's own squared length."""
        return (centres**2).sum(axis=1) - 2 * (self._rows @ centres.T)

    def _errors(self, members: Matrix, placed: Matrix) -> tuple[Matrix, Matrix]:
        """Each row's squared distance to its centre, and their sum. Zeros are handled apart."""
        X, present = self._X, (self._X != 0).astype(float)
        at_entries = where(X, (X - members @ placed) ** 2, 0).sum(axis=1)
        absent = members.sum(axis=0)[:, None] - members.T @ present
        at_zeros = where(absent.sum(axis=0) > 0, placed**2, 0)
        distances = at_entries + maximum(
            (1 - SUM_ROUNDING) * (members @ at_zeros.sum(axis=1))
            - (members * (present @ at_zeros.T)).sum(axis=1),
            0,
        )
        return distances, at_entries.sum() + (absent * at_zeros).sum()


def one_hot(positions: Matrix, length: int) -> Matrix:
    return (positions[:, None] == arange(length)).astype(float)
