"""Recommenders by alternating least squares, from ratings or from implicit feedback."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import (
    align_by_ids,
    boolean,
    data_matrix,
    expected_iterations,
    generator,
    integer,
    iteration_limit,
    new_seed,
    non_negative,
    with_shape,
)
from cumulon.algorithms._common.fitted import Fitted, in_fitted_order, masked_rows, new_rows
from cumulon.algorithms._common.guards import (
    require_converged,
    require_finite,
    require_no_underflow,
)
from cumulon.algorithms._factors.als_solver import Ratings, alternate, solve_users
from cumulon.language.building import with_labels
from cumulon.language.functions import where
from cumulon.language.id_matrix import ids_at
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.random import normal
from cumulon.language.routines.sorting import topk
from cumulon.tiles.errors import BadValueError

MAX_ITER, EXPECTED_ITER = 1000, 20


class _Model(NamedTuple):
    is_implicit: bool
    regularization: float
    alpha: float

    def ratings(self, table: Matrix, mask: Any) -> tuple[Ratings, Matrix]:
        """And the loss of zero factors, which fails the run if the values are bad."""
        R = seen = table.drop_labels().astype(float)
        if self.is_implicit:
            if mask is not None:
                raise BadValueError(f"{user_line()}: implicit feedback takes no mask")
            weights, targets = self.alpha * abs(R), where(R > 0, 1 + self.alpha * R, 0)
            constant = require_finite(targets.sum() + 0 * weights.sum(), "R")
        else:
            if mask is not None:
                seen = with_shape("mask", align_by_ids(mask, table, 0, 1), R.shape) != 0
                R = where(seen, R, 0)
            weights, targets = seen != 0, R
            constant = require_finite((R**2).sum(), "R")
            constant = require_no_underflow(constant, abs(R).max(), "R")
        return Ratings(seen, weights, targets, self.is_implicit, self.regularization), constant


class _Best(NamedTuple):
    scores: Matrix
    indices: Matrix


class Recommendations(_Best):
    """The lazy result of `ALSResult.recommend`, with a row for each user.

    Attributes
    ----------
    scores, indices : Matrix
        The best items' scores and columns. If too few items are left, the rest are -inf and -1.

    Examples
    --------
    >>> cm.algorithms.als(np.eye(5), 2).recommend(3).scores.shape
    (5, 3)
    """

    _items: Matrix | None = None

    @property
    def ids(self) -> Any:
        """The ids of the items, as `ids_at(R, indices, axis=1)` gives them.

        Examples
        --------
        >>> import pandas as pd
        >>> R = pd.DataFrame({"tea": [5, 0], "milk": [4, 4]})
        >>> cm.algorithms.als(R, 1).recommend(1).ids[:, 0].compute().tolist()
        [None, 'tea']
        """
        return self.indices if self._items is None else ids_at(self._items, self.indices)


class _Fields(NamedTuple):
    user_factors: Matrix
    item_factors: Matrix
    n_iter: Matrix
    converged: Matrix


class ALSResult(Fitted, _Fields):
    """The lazy result of `als`.

    Attributes
    ----------
    user_factors, item_factors : Matrix
        A row for each user and for each item. The product of two rows is a score.
    n_iter, converged : Matrix
        The number of iterations, and whether they met the tolerance.

    Examples
    --------
    >>> result = cm.algorithms.als(np.ones((5, 4)), 2)
    >>> result.user_factors.shape, result.item_factors.shape
    ((5, 2), (4, 2))
    """

    _model: _Model | None = None
    _seen: Matrix | None = None

    def recommend(self, k: int, R: Any = None, *, mask: Any = None) -> Recommendations:
        """Each user's `k` best items among those that they do not have, best first.

        With `R`, and any `mask`, it is for the new users in its rows, as in `transform`.

        Examples
        --------
        >>> R = [[5, 5, 0, 0], [5, 5, 5, 1], [1, 1, 1, 0]]
        >>> cm.algorithms.als(R, 1, random_state=0).recommend(1).indices.compute().ravel()
        array([ 2, -1,  3])
        """
        items = self._lazy("item_factors")
        k = integer("k", k, 1, len(items))
        if R is not None:
            users, seen = self._fold_in(R, mask)
        elif mask is not None or self._seen is None:
            raise BadValueError(f"{user_line()}: recommend needs R, to know the users' items")
        else:
            users, seen = self._lazy("user_factors"), self._seen
        scores, indices = topk(where(seen, -np.inf, users @ items.drop_labels().T), k)
        best = Recommendations(scores, where(scores > -np.inf, indices, -1))
        best._items = items
        return best

    def predict(self, pairs: Any) -> Matrix:
        """The scores where a matrix of users by items is not zero. It is sparse if `pairs` is.

        Examples
        --------
        >>> result = cm.algorithms.als([[1, 2], [2, 0]], 1, regularization=1e-4, random_state=0)
        >>> result.predict([[0, 0], [0, 1]]).compute().round(1)
        array([[0., 0.],
               [0., 4.]])
        """
        users, items = self._lazy("user_factors"), self._lazy("item_factors")
        pairs = new_rows("pairs", with_shape("pairs", pairs, (len(users), len(items))), items, 0)
        return where(in_fitted_order(pairs, 0, users.labels[0]), users @ items.T, 0)

    def transform(self, R: Any, *, mask: Any = None) -> Matrix:
        """The factors of new users, from their rows of ratings or feedback.

        Examples
        --------
        >>> cm.algorithms.als(np.ones((5, 4)), 2).transform([[1, 0, 0, 1]]).shape
        (1, 2)
        """
        return self._fold_in(R, mask)[0]

    def inverse_transform(self, X: Any) -> Matrix:
        """The scores of all items, for the users with these rows of factors.

        Examples
        --------
        >>> result = cm.algorithms.als(np.ones((5, 4)), 2)
        >>> result.inverse_transform(result.user_factors[:3]).shape
        (3, 4)
        """
        items = self._lazy("item_factors")
        return new_rows("X", X, items) @ items.T

    def _fold_in(self, R: Any, mask: Any) -> tuple[Matrix, Matrix]:
        """The factors of new users, and the items that they have."""
        if self._model is None:
            raise BadValueError(f"{user_line()}: this result was not made by als")
        items = self._lazy("item_factors")
        table, mask = masked_rows("R", R, mask, items, 0)
        ratings, constant = self._model.ratings(table, mask)
        # A check runs only if the result depends on it.
        users = solve_users(ratings, items.drop_labels().astype(float) + 0 * constant)
        return with_labels(users.astype(items.dtype), table.labels[0], None), ratings.seen


def als(
    R: Any,
    n_components: int,
    implicit: bool = False,
    *,
    regularization: float = 0.1,
    alpha: float = 1.0,
    mask: Any = None,
    tol: float = 1e-4,
    max_iter: int | None = None,
    random_state: Any = None,
    expected_iter: int | None = None,
) -> ALSResult:
    """Find factors of users and items, whose products predict ratings or preferences.

    Parameters
    ----------
    R : array_like
        A row for each user and a column for each item, with 0 for no entry. It is usually sparse.
    n_components : int
        The number of factors.
    implicit : bool
        If false, only the entries count, as ratings. If true, all pairs count, as by Hu, Koren and
        Volinsky: the preference is 1 where R is positive and 0 elsewhere.
    regularization : float
        The penalty on the squared factors. For ratings, it is multiplied by the number that each
        user or item has, as in Spark.
    alpha : float
        With `implicit`, a pair's weight is 1 + alpha * abs(R).
    mask : array_like, optional
        The ratings are where it is not zero, so that a rating can be 0 and a missing one NaN.
    tol : float
        It stops when an iteration gains less than this share of the loss, and of the gain so far.
    max_iter : int, optional
        The run warns if this many iterations do not converge. By default it fails after 1,000, or
        runs 20 if `tol` is 0.
    random_state : int or numpy.random.Generator, optional
        The seed; by default a new one.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default 20.

    Returns
    -------
    ALSResult

    Examples
    --------
    >>> result = cm.algorithms.als([[1, 2], [2, 0]], 1, regularization=1e-4, random_state=0)
    >>> (result.user_factors @ result.item_factors.T).compute().round(1)
    array([[1., 2.],
           [2., 4.]])
    """
    R, dtype = data_matrix("R", table := asarray(R))
    rank, tol = integer("n_components", n_components), non_negative("tol", tol)
    if not non_negative("regularization", regularization):
        raise BadValueError(f"{user_line()}: regularization must be above 0")
    model = _Model(
        boolean("implicit", implicit), float(regularization), non_negative("alpha", alpha)
    )
    max_iter, must_converge = iteration_limit(max_iter, MAX_ITER if tol else EXPECTED_ITER, tol)
    limits = max_iter, expected_iterations(expected_iter, EXPECTED_ITER, max_iter)
    ratings, constant = model.ratings(table, mask)

    start = _first_items(ratings, constant, rank, random_state)
    (users, items), n_iter, converged = alternate(ratings, start, constant, tol, limits)
    if must_converge:
        users, items = require_converged([users, items], converged, "als")
    result = ALSResult(
        with_labels(solve_users(ratings, items, users).astype(dtype), table.labels[0], None),
        with_labels(items.astype(dtype), table.labels[1], None),
        n_iter,
        converged,
    )
    result._model, result._seen = model, ratings.seen
    return result


def _first_items(ratings: Ratings, constant: Matrix, rank: int, random_state: Any) -> Matrix:
    """Positive, since most ratings share one large component. An item without a target has zeros,
    which are its answer."""
    is_used = ratings.targets.any(axis=0)[:, None]
    draws = abs(normal(size=(len(is_used), rank), seed=new_seed(generator(random_state))))
    square = 1 + 0 * constant if ratings.is_implicit else constant / ratings.totals(1).sum()
    return where(is_used, draws * (square**0.25 / rank**0.5), 0)
