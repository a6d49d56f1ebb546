"""Randomised SVD by subspace iteration (Halko, Martinsson and Tropp)."""

from typing import Any

from cumulon.algorithms._common.arguments import boolean, data_matrix, generator, integer, new_seed
from cumulon.algorithms._common.fitted import Fitted, new_rows
from cumulon.algorithms._common.subspace import (
    complete_triplets,
    graded_svd,
    rayleigh_ritz,
    refine_triplets,
)
from cumulon.language.building import with_labels
from cumulon.language.functions import where
from cumulon.language.linalg import SVDResult, qr
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.random import normal

EXPECTED_ROUNDS, EXPECTED_STEPS = 2, 4
SIGN_TIE = 1e-9
"""Entries this close in size count as tied, so that rounding cannot flip a vector."""


class RSVDResult(Fitted, SVDResult):
    """The lazy result of `rsvd`, with the fields of `linalg.svd` and the methods of `TruncatedSVD`.

    Examples
    --------
    >>> U, S, Vh = cm.algorithms.rsvd(np.ones((5, 4)), 2)
    >>> U.shape, Vh.shape
    ((5, 2), (2, 4))
    """

    def transform(self, X: Any) -> Matrix:
        """The coordinates of the rows of X along the right vectors.

        Examples
        --------
        >>> cm.algorithms.rsvd([[3, 4]], 1, random_state=0).transform([[6, 8]]).compute()
        array([[10.]])
        """
        Vh = self._lazy("Vh")
        return new_rows("X", X, Vh) @ Vh.T

    def inverse_transform(self, X: Any) -> Matrix:
        """The rows that have these coordinates.

        Examples
        --------
        >>> cm.algorithms.rsvd([[3, 4]], 1, random_state=0).inverse_transform([[10]]).compute()
        array([[6., 8.]])
        """
        Vh = self._lazy("Vh")
        return new_rows("X", X, Vh, 0) @ Vh


def rsvd(
    M: Any,
    n_components: int,
    *,
    n_oversamples: int = 10,
    n_iter: int | str = "auto",
    flip_sign: bool = True,
    random_state: Any = None,
) -> RSVDResult:
    """Find the leading singular values and vectors, as scikit-learn's `randomized_svd` does.

    Parameters
    ----------
    M : array_like
        It may be lazy or sparse.
    n_components : int
        The number of singular values.
    n_oversamples : int
        The extra vectors that the iteration carries, which speed up its convergence.
    n_iter : int or "auto"
        The number of power iterations. "auto" iterates until they have converged.
    flip_sign : bool
        Whether to make the entry of largest magnitude in each column of U positive.
    random_state : int or numpy.random.Generator, optional
        The seed; by default a new one.

    Returns
    -------
    RSVDResult
        U, S and Vh, with (U * S) @ Vh near M.

    Examples
    --------
    >>> cm.algorithms.rsvd(np.diag([1, 3, 2]), 2, random_state=0).S.compute()
    array([3., 2.])
    """
    M, dtype = data_matrix("M", table := asarray(M))
    rank = integer("n_components", n_components, 1, min(M.shape))
    width, rounds = block_width(M, rank, n_oversamples), power_rounds("n_iter", n_iter)
    U, S, Vh = sketched_svd(M, rank, width, rounds, random_state)
    if boolean("flip_sign", flip_sign):
        signs = where(U.max(axis=0) + U.min(axis=0) < -SIGN_TIE, -1.0, 1.0)
        U, Vh = U * signs, Vh * signs[:, None]
    U, Vh = with_labels(U, table.labels[0], None), with_labels(Vh, None, table.labels[1])
    return RSVDResult(U.astype(dtype), S.astype(dtype), Vh.astype(dtype))


def power_rounds(name: str, given: int | str) -> int | None:
    """None stands for as many as it takes."""
    return None if isinstance(given, str) and given == "auto" else integer(name, given, 0)


def block_width(M: Matrix, rank: int, n_oversamples: int) -> int:
    return min(rank + integer("n_oversamples", n_oversamples, 0), *M.shape)


def sketched_svd(
    M: Matrix, rank: int, width: int, rounds: int | None, random_state: Any
) -> SVDResult:
    start = normal(size=(M.shape[1], width), seed=new_seed(generator(random_state)))

    def power_step(Q: Matrix) -> Matrix:
        # Without a QR after each product, rounding would drown the small singular values.
        turned: Matrix = qr(M.T @ qr(M @ Q).Q).Q
        return turned

    if rounds is not None:
        return _projected_svd(M, qr(M @ iterate(power_step, start, rounds).state).Q, rank)
    if width == M.shape[1]:
        U, S, V = complete_triplets(M, power_step(start), rank)
    elif width == len(M):
        V, S, U = complete_triplets(M.T, qr(M @ start).Q, rank)
    else:
        found = rayleigh_ritz(M, power_step(start))
        U, S, V, *_ = refine_triplets(M, found, rank, (EXPECTED_ROUNDS, EXPECTED_STEPS))
    return SVDResult(U[:, :rank], S[:rank], V[:, :rank].T)


def _projected_svd(M: Matrix, basis: Matrix, rank: int) -> SVDResult:
    """The SVD of M's projection on the span of the orthonormal columns of `basis`."""
    V, S, rotation = graded_svd(M.T @ basis)
    return SVDResult(basis @ rotation[:rank].T, S[:rank], V[:, :rank].T)
