"""Non-negative matrix factorisation, by coordinate descent or by multiplicative updates."""

from typing import Any, NamedTuple

from cumulon.algorithms._common.arguments import (
    align_by_ids,
    choice,
    data_matrix,
    expected_iterations,
    integer,
    iteration_limit,
    non_negative,
    with_shape,
)
from cumulon.algorithms._common.fitted import Fitted, masked_rows, new_rows
from cumulon.algorithms._common.guards import require_converged, require_no_underflow
from cumulon.algorithms._factors.nmf_init import Factors, initial_factors, non_negative_total
from cumulon.algorithms._factors.nmf_iteration import run_updates
from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import where
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.semantics.tsqr import BAND_ELEMENTS
from cumulon.language.sources import eye, full
from cumulon.language.ufuncs import maximum, sqrt, square
from cumulon.plans.operators.fitting import CoordinateSweep
from cumulon.tiles.errors import BadValueError

EXPECTED_ITER, MAX_ITER = 200, 10_000


class _Fields(NamedTuple):
    W: Matrix
    H: Matrix
    reconstruction_err: Matrix
    n_iter: Matrix
    converged: Matrix


class NMFResult(Fitted, _Fields):
    """The lazy result of `nmf`.

    Attributes
    ----------
    W, H : Matrix
        The factors. H is scikit-learn's `components_`.
    reconstruction_err : Matrix
        The Frobenius norm of X - W @ H, over the entries that count.
    n_iter, converged : Matrix
        The number of iterations, and whether they met the tolerance.

    Examples
    --------
    >>> result = cm.algorithms.nmf(np.ones((5, 4)), 2)
    >>> result.W.shape, result.H.shape
    ((5, 2), (2, 4))
    """

    _has_mask = False
    _penalty = 0.0, 0.0
    """Its strength on W, and the share that is L1."""

    def transform(
        self, X: Any, *, mask: Any = None, tol: float = 1e-6, max_iter: int | None = None
    ) -> Matrix:
        """The best W for the rows of X, with this H and the fit's penalty.

        The other arguments are as in `nmf`. After a fit with a mask, X needs one too.

        Examples
        --------
        >>> result = cm.algorithms.nmf([[1, 2], [2, 4]], 1)
        >>> result.inverse_transform(result.transform([[3, 6]])).compute().round(3)
        array([[3., 6.]])
        """
        if self._has_mask and mask is None:
            raise BadValueError(
                f"{user_line()}: the fit had a mask, so say with mask= which entries of X count"
            )
        H = self._lazy("H")
        table, observed = masked_rows("X", X, mask, H)
        (X, dtype), tol = data_matrix("X", table), non_negative("tol", tol)
        limit = iteration_limit(max_iter, MAX_ITER if tol else EXPECTED_ITER, tol)
        W = _best_rows(X, observed, H.drop_labels().astype(float), self._penalty, tol, *limit)
        return with_labels(W.astype(dtype), table.labels[0], None)

    def inverse_transform(self, X: Any) -> Matrix:
        """The rows that these rows of W stand for.

        Examples
        --------
        >>> cm.algorithms.nmf(np.ones((5, 4)), 2).inverse_transform([[1, 0]]).shape
        (1, 4)
        """
        H = self._lazy("H")
        return new_rows("X", X, H, 0) @ H


def nmf(
    X: Any,
    n_components: int,
    *,
    mask: Any = None,
    init: str | None = None,
    W: Any = None,
    H: Any = None,
    solver: str = "auto",
    tol: float = 1e-4,
    max_iter: int | None = None,
    random_state: Any = None,
    alpha_W: float = 0.0,
    alpha_H: float | str = "same",
    l1_ratio: float = 0.0,
    expected_iter: int | None = None,
) -> NMFResult:
    """Find non-negative W and H with W @ H near X, as scikit-learn's `NMF` does.

    Parameters
    ----------
    X : array_like
        Non-negative. It may be lazy or sparse.
    n_components : int
        The rank of the factors.
    mask : array_like, optional
        Only the entries of X where it is not zero count.
    init : {"nndsvda", "random", "custom"}, optional
        By default "custom" with W and H, "random" with a mask or a rank above the shorter
        side, and otherwise "nndsvda".
    W, H : array_like, optional
        The factors to start from.
    solver : {"auto", "cd", "mu"}
        Coordinate descent or multiplicative updates. "auto" is "mu" with a mask or W and H.
    tol : float
        It stops when 10 iterations lower the error by less than this share.
    max_iter : int, optional
        The run warns if this many iterations do not converge. By default it fails after 10,000,
        or runs 200 if `tol` is 0.
    random_state : int or numpy.random.Generator, optional
        The seed; by default a new one.
    alpha_W, alpha_H : float
        The strengths of the penalties on W and H. "same" gives H that of W.
    l1_ratio : float
        The share of the penalty that is L1; the rest is L2.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default 200.

    Returns
    -------
    NMFResult

    Examples
    --------
    >>> result = cm.algorithms.nmf([[1, 2], [2, 4]], 1, init="random", max_iter=3, random_state=0)
    >>> (result.W @ result.H).compute().round(3).tolist()
    [[1.0, 2.0], [2.0, 4.0]]
    """
    X, dtype = data_matrix("X", table := asarray(X))
    mask = None if mask is None else align_by_ids(mask, table, 0, 1)
    W = None if W is None else align_by_ids(W, table, 0)
    H = None if H is None else align_by_ids(H, table, None, 1)
    rank, tol = integer("n_components", n_components), non_negative("tol", tol)
    max_iter, must_converge = iteration_limit(max_iter, MAX_ITER if tol else EXPECTED_ITER, tol)
    expected = expected_iterations(expected_iter, EXPECTED_ITER, max_iter)
    if choice("solver", solver, "auto", "cd", "mu") == "auto":
        solver = "cd" if mask is None and W is None else "mu"
    if solver == "cd" and mask is not None:
        raise BadValueError(f"{user_line()}: solver='cd' takes no mask")
    l1_ratio, alpha_W = non_negative("l1_ratio", l1_ratio, 1), non_negative("alpha_W", alpha_W)
    is_same = isinstance(alpha_H, str) and alpha_H == "same"
    on_W, on_H = (
        alpha_W * X.shape[1],
        (alpha_W if is_same else non_negative("alpha_H", alpha_H)) * len(X),
    )
    observed = None if mask is None else with_shape("mask", mask, X.shape) != 0
    if observed is not None:
        X = where(observed, X, 0)
    mean = non_negative_total("X", X) / (X.size if observed is None else maximum(observed.sum(), 1))
    mean = require_no_underflow(mean, mean, "X")
    W, H = initial_factors(X, mean, rank, init, (W, H), observed is not None, random_state)
    squares = (X**2).sum()

    def fitted(W: Matrix, H: Matrix) -> Matrix:
        return W @ H if observed is None else observed * (W @ H)

    def update(old: tuple[Matrix, ...]) -> Factors:
        # H is held transposed, as a sweep gives it, which spares a job.
        W, H = old[0], old[1].T
        if solver == "cd":
            W = _coordinate_step(W, X @ H.T, H @ H.T, on_W, l1_ratio)
            return W, _coordinate_step(H.T, X.T @ W, W.T @ W, on_H, l1_ratio)
        W = _multiplicative_step(W, X @ H.T, fitted(W, H) @ H.T, on_W, l1_ratio)
        return W, _multiplicative_step(H, W.T @ X, W.T @ fitted(W, H), on_H, l1_ratio).T

    def squared_error(W: Matrix, H: Matrix) -> Matrix:
        if observed is not None:
            return square(X - fitted(W, H)).sum()
        # Multiplied out, since W @ H is dense even if X is not.
        return maximum(squares + (H * (W.T @ W @ H - 2 * (W.T @ X))).sum(), 0)

    def penalised_error(W: Matrix, H_T: Matrix) -> Matrix:
        pairs = (W, on_W), (H_T, on_H)
        penalties = (_penalty(factor, alpha, l1_ratio) for factor, alpha in pairs if alpha)
        return sqrt(sum(penalties, squared_error(W, H_T.T)))

    (W, H_T), n_iter, converged = run_updates(
        update, penalised_error, (W, H.T), tol, sqrt(squares), (max_iter, expected)
    )
    if must_converge:
        W, H_T = require_converged([W, H_T], converged, "nmf")
    H = H_T.T
    final = _error_by_entries(X, W, H) if observed is None else sqrt(squared_error(W, H))
    W, H = with_labels(W, table.labels[0], None), with_labels(H, None, table.labels[1])
    result = NMFResult(W.astype(dtype), H.astype(dtype), final.astype(dtype), n_iter, converged)
    result._has_mask, result._penalty = observed is not None, (on_W, l1_ratio)
    return result


def _best_rows(
    X: Matrix,
    observed: Matrix | None,
    H: Matrix,
    penalty: tuple[float, float],
    tol: float,
    max_iter: int,
    must_converge: bool,
) -> Matrix:
    """W for a fixed H. Without a mask, the iterations never go back to X."""
    X = X if observed is None else where(observed, X, 0)
    target, gram, squares = X @ H.T, H @ H.T, (X**2).sum()

    def fitted(W: Matrix) -> Matrix:
        return W @ +gram if observed is None else (observed * (W @ H)) @ H.T

    def update(old: tuple[Matrix, ...]) -> tuple[Matrix]:
        if observed is None:
            return (_coordinate_step(old[0], target, gram, *penalty),)
        return (_multiplicative_step(old[0], target, fitted(old[0]), *penalty),)

    def error(W: Matrix) -> Matrix:
        left = squares + (W * (fitted(W) - 2 * target)).sum()
        return sqrt(maximum(left, 0) + _penalty(W, *penalty))

    # A multiplicative update forgets the size of its start, but cannot leave zero.
    start = full(target.shape, float(observed is not None)) + 0 * non_negative_total("X", X)
    limits = max_iter, min(EXPECTED_ITER, max_iter)
    found, _, converged = run_updates(update, error, (start,), tol, sqrt(squares), limits)
    W: Matrix = (require_converged(found, converged, "nmf") if must_converge else found)[0]
    return W


def _penalty(factor: Matrix, alpha: float, l1_ratio: float) -> Matrix:
    return alpha * (2 * l1_ratio * factor + (1 - l1_ratio) * factor**2).sum()


def _coordinate_step(
    factor: Matrix, target: Matrix, gram: Matrix, alpha: float, l1_ratio: float
) -> Matrix:
    if alpha:
        target, gram = target - alpha * l1_ratio, gram + alpha * (1 - l1_ratio) * eye(len(gram))
    rows, rank = factor.shape
    bands = max(rows // max(BAND_ELEMENTS // rank, rank), 1)
    return apply_operator(CoordinateSweep(bands=bands), factor.shape, factor, target, gram)


def _multiplicative_step(
    factor: Matrix, wanted: Matrix, got: Matrix, alpha: float, l1_ratio: float
) -> Matrix:
    if alpha:
        got = got + alpha * l1_ratio + alpha * (1 - l1_ratio) * factor
    # Where `got` is 0 the numerator is too. This floor spares a second use of `got`, and so a job.
    return factor * wanted / maximum(got, 1e-300)


def _error_by_entries(X: Matrix, W: Matrix, H: Matrix) -> Matrix:
    """The norm of X - W @ H, whose terms cancel only for the zeros of X."""
    at_entries = where(X, W @ H, 0)
    at_zeros = ((W.T @ W) * (H @ H.T)).sum() - (at_entries**2).sum()
    return sqrt(((X - at_entries) ** 2).sum() + where(X.all(), 0, maximum(at_zeros, 0)))
