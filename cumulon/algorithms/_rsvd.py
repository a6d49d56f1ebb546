"""Randomised SVD by subspace iteration (Halko, Martinsson and Tropp)."""

from typing import Any

from cumulon.algorithms._arguments import count, data_matrix, flag, generator, new_seed
from cumulon.language.functions import where
from cumulon.language.linalg import SVDResult, qr, svd
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.random import normal

SIGN_TIE = 1e-9
"""Entries this close in size count as tied, so that rounding cannot flip a vector."""


def rsvd(
    M: Any,
    n_components: int,
    *,
    n_oversamples: int = 10,
    n_iter: int | str = "auto",
    flip_sign: bool = True,
    random_state: Any = None,
) -> SVDResult:
    """The leading singular triplets (U, S, Vh), as from scikit-learn's `randomized_svd`.

    With `flip_sign`, the entry of largest magnitude in each column of U is positive.
    """
    M, dtype = data_matrix("M", M)
    rank = count("n_components", n_components, 1, min(M.shape))
    rounds = power_rounds("n_iter", n_iter, M, rank)
    U, S, Vh = sketched_svd(M, rank, n_oversamples, rounds, random_state)
    if flag("flip_sign", flip_sign):
        signs = where(U.max(axis=0) + U.min(axis=0) < -SIGN_TIE, -1.0, 1.0)
        U, Vh = U * signs, Vh * signs[:, None]
    return SVDResult(U.astype(dtype), S.astype(dtype), Vh.astype(dtype))


def power_rounds(name: str, given: int | str, M: Matrix, rank: int) -> int:
    if isinstance(given, str) and given == "auto":
        return 7 if rank < 0.1 * min(M.shape) else 4
    return count(name, given, 0)


def sketched_svd(
    M: Matrix, rank: int, n_oversamples: int, rounds: int, random_state: Any
) -> SVDResult:
    width = min(rank + count("n_oversamples", n_oversamples, 0), *M.shape)
    start = normal(size=(M.shape[1], width), seed=new_seed(generator(random_state)))
    # Without a QR after each product, rounding would drown the small singular values.
    right = iterate(lambda Q: qr(M.T @ qr(M @ Q).Q).Q, start, rounds).state
    return projected_svd(M, qr(M @ right).Q, rank)


def projected_svd(M: Matrix, basis: Matrix, rank: int) -> SVDResult:
    """Of M's part in the span of the orthonormal columns of `basis`."""
    U, S, Vh = svd(basis.T @ M, full_matrices=False)
    return SVDResult(basis @ U[:, :rank], S[:rank], Vh[:rank])
