"""Exact nearest neighbours, by one product that is never stored."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import align_by_ids, choice, data_matrix, integer
from cumulon.algorithms._common.guards import require_finite
from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import where
from cumulon.language.id_matrix import ids_at
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.ufuncs import isfinite, sqrt, square
from cumulon.plans.operators.ordering.top import Nearest
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.kernels.ordering.neighbors import rounding_share


class _Fields(NamedTuple):
    distances: Matrix
    indices: Matrix


class NeighborsResult(_Fields):
    """The lazy result of `nearest_neighbors`.

    Attributes
    ----------
    distances : Matrix
        A row for each query, from its nearest neighbour on.
    indices : Matrix
        The positions of those neighbours among the rows of X.

    Examples
    --------
    >>> cm.algorithms.nearest_neighbors([[0, 0], [3, 4]], 1).distances.compute().tolist()
    [[5.0], [5.0]]
    """

    _searched: Matrix | None = None

    @property
    def ids(self) -> Any:
        """The ids of the neighbours, as `ids_at(X, indices)` gives them.

        Examples
        --------
        >>> import pandas as pd
        >>> X = pd.DataFrame({"height": [150, 180, 181]}, ["ann", "bob", "cy"])
        >>> cm.algorithms.nearest_neighbors(X, 1).ids[:, 0].compute().tolist()
        ['bob', 'cy', 'bob']
        """
        return self.indices if self._searched is None else ids_at(self._searched, self.indices)


def nearest_neighbors(
    X: Any, n_neighbors: int, queries: Any = None, metric: str = "euclidean"
) -> NeighborsResult:
    """Find the nearest rows of X, as `kneighbors` of scikit-learn's `NearestNeighbors` does.

    Parameters
    ----------
    X : array_like
        A sample in each row. It may be lazy or sparse.
    n_neighbors : int
        How many to find for each query. Of equally near rows, the earlier one is first.
    queries : array_like, optional
        A query in each row. By default they are the rows of X, and none is its own neighbour.
    metric : {"euclidean", "cosine"}
        The cosine distance is 1 less the cosine of the angle, and 1 from a row of zeros.

    Returns
    -------
    NeighborsResult

    Examples
    --------
    >>> cm.algorithms.nearest_neighbors([[0], [10], [11]], 1).indices.compute().ravel()
    array([1, 2, 1])
    """
    table = asarray(X)
    asked = table if queries is None else asarray(queries)
    dtype = np.result_type(data_matrix("X", table)[1], data_matrix("queries", asked)[1])
    if asked.shape[1] != table.shape[1]:
        raise BadValueError(
            f"{user_line()}: queries must have the {table.shape[1]} columns of X, "
            f"not {asked.shape[1]}"
        )
    is_cosine = choice("metric", metric, "euclidean", "cosine") == "cosine"
    length = integer("n_neighbors", n_neighbors, 1, len(table) - (queries is None))
    X, Q = table.drop_labels(), align_by_ids(asked, table, None, 1)

    # Any NaN or infinity reaches the mean. The bounds depend on the checks, so that they run.
    mean = require_finite(X.mean(axis=0, dtype=float), "X")
    if queries is not None:
        mean = where(require_finite(Q.sum(dtype=float), "queries"), mean, mean)
    bound = _cosine_bounds if is_cosine else _euclidean_bounds
    bounds = bound(X.astype(dtype), Q.astype(dtype), mean)
    op = Nearest("nearest", length, is_cosine=is_cosine, skips_self=queries is None)
    pairs = apply_operator(op, (2 * length, len(Q)), bounds, X, Q)
    halves, positions = pairs[::2].T, pairs[1::2].T
    fields = (halves if is_cosine else sqrt(2 * halves)).astype(dtype), positions.astype(np.intp)
    result = NeighborsResult(*(with_labels(field, asked.labels[0], None) for field in fields))
    result._searched = table.copy()
    return result


def _euclidean_bounds(X: Matrix, Q: Matrix, mean: Matrix) -> Matrix:
    """A lower bound on half the squared distance of each row and query. Centring tightens it."""
    if not (X.node.is_sparse or Q.node.is_sparse):
        X, Q = X - mean.astype(X.dtype), Q - mean.astype(X.dtype)
    kept, tiny = 1 - rounding_share(X.dtype, X.shape[1]), float(np.finfo(X.dtype).tiny)

    def lowered_halves(rows: Matrix) -> Matrix:
        halves = (kept / 2 * square(rows.astype(float)).sum(axis=1) - tiny).astype(X.dtype)
        # A length that overflows gives no bound.
        return where(isfinite(8 * halves) & isfinite(mean[0]), halves, np.nan)

    return lowered_halves(X)[:, None] - X @ Q.T + lowered_halves(Q)


def _cosine_bounds(X: Matrix, Q: Matrix, mean: Matrix) -> Matrix:
    """The same, for rows that are scaled to length 1."""

    def scaled(rows: Matrix) -> Matrix:
        squares = square(rows.astype(float)).sum(axis=1, keepdims=True)
        factors = 1 / sqrt(where((squares > 0) & isfinite(mean[0]), squares, 1))
        return (rows * factors).astype(X.dtype)

    return 1 - rounding_share(X.dtype, X.shape[1]) - scaled(X) @ scaled(Q).T
