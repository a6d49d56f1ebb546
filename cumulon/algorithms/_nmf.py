"""Non-negative matrix factorisation by multiplicative updates (Lee and Seung), or GNMF."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cumulon.algorithms._arguments import amount, count, data_matrix, shaped
from cumulon.algorithms._nmf_starts import Factors, first_factors, non_negative_total
from cumulon.language.functions import where
from cumulon.language.linalg import norm
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full
from cumulon.language.ufuncs import maximum, sqrt

CHECK_EVERY = 10
"""Iterations between two looks at the error, as in scikit-learn."""


class NMFResult(NamedTuple):
    W: Matrix
    H: Matrix
    reconstruction_err: Matrix
    n_iter: Matrix
    converged: Matrix


def nmf(
    X: Any,
    n_components: int,
    *,
    mask: Any = None,
    init: str | None = None,
    W: Any = None,
    H: Any = None,
    tol: float = 1e-4,
    max_iter: int = 200,
    random_state: Any = None,
    alpha_W: float = 0.0,
    alpha_H: float | str = "same",
    l1_ratio: float = 0.0,
    expected_iter: int | None = None,
) -> NMFResult:
    """Non-negative W and H with W @ H near X, as from scikit-learn's `NMF(solver="mu")`.

    With `mask`, only the entries of X where it is not zero count.
    """
    X, dtype = data_matrix("X", X)
    rank, max_iter = count("n_components", n_components), count("max_iter", max_iter)
    if expected_iter is not None:
        expected_iter = count("expected_iter", expected_iter, 1, max_iter)
    l1_ratio, alpha_W = amount("l1_ratio", l1_ratio, 1), amount("alpha_W", alpha_W)
    is_same = isinstance(alpha_H, str) and alpha_H == "same"
    on_W, on_H = alpha_W * X.shape[1], (alpha_W if is_same else amount("alpha_H", alpha_H)) * len(X)
    observed = None if mask is None else shaped("mask", mask, X.shape) != 0
    if observed is not None:
        X = where(observed, X, 0)
    mean = non_negative_total("X", X) / (X.size if observed is None else maximum(observed.sum(), 1))
    start = first_factors(X, mean, rank, init, (W, H), observed is not None, random_state)

    def fitted(W: Matrix, H: Matrix) -> Matrix:
        return W @ H if observed is None else observed * (W @ H)

    def update(old: Factors) -> Factors:
        W, H = old
        W = _rescaled(W, X @ H.T, fitted(W, H) @ H.T, on_W, l1_ratio)
        return W, _rescaled(H, W.T @ X, W.T @ fitted(W, H), on_H, l1_ratio)

    def error(W: Matrix, H: Matrix) -> Matrix:
        if observed is not None:
            return norm(X - fitted(W, H))
        # Multiplied out, since W @ H is dense even if X is not.
        return sqrt(maximum((X**2).sum() + (H * (W.T @ W @ H - 2 * (W.T @ X))).sum(), 0))

    (W, H), n_iter, converged = _repeat(
        update, error, start, amount("tol", tol), max_iter, expected_iter
    )
    return NMFResult(W.astype(dtype), H.astype(dtype), error(W, H).astype(dtype), n_iter, converged)


def _rescaled(factor: Matrix, wanted: Matrix, got: Matrix, alpha: float, l1_ratio: float) -> Matrix:
    if alpha:
        got = got + alpha * l1_ratio + alpha * (1 - l1_ratio) * factor
    # Where `got` is 0 the numerator is too. This floor spares a second use of `got`, and so a job.
    return factor * wanted / maximum(got, 1e-300)


def _repeat(
    update: Callable[[Factors], Factors],
    error: Callable[[Matrix, Matrix], Matrix],
    start: Factors,
    tol: float,
    max_iter: int,
    expected_iter: int | None,
) -> Iterated:
    """Until a round of updates lowers the error by less than `tol` times the first error."""
    rounds, rest = divmod(max_iter, CHECK_EVERY)
    if not (tol and rounds):
        return Iterated(iterate(update, start, max_iter).state, full((), max_iter), full((), False))

    def one_round(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        W, H = iterate(update, old[:2], CHECK_EVERY).state
        return W, H, error(W, H)

    first_error = error(*start)
    (W, H, _), done, converged = iterate(
        one_round,
        (*start, first_error),
        rounds,
        lambda old, new: old[2] - new[2] <= tol * first_error,
        expected_iter and min(-(-expected_iter // CHECK_EVERY), rounds),
    )
    if rest:
        last_W, last_H = iterate(update, (W, H), rest).state
        W, H = where(converged, W, last_W), where(converged, H, last_H)
    return Iterated((W, H), where(converged, done * CHECK_EVERY, max_iter), converged)
